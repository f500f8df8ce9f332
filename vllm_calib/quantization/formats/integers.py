"""Symmetric integers with a scale for each group, packed into 32-bit words."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_calib.quantization.formats.base import Format, Rounded, pack_nibbles


class Integers(Format):
    group_sizes = (128, 64, 32)
    packing = "pack-quantized"
    bits: ClassVar[int]

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes = (rounded.levels.mT + 2 ** (self.bits - 1)).to(torch.uint8)
        scales = rounded.scales.mT.to(self.dtype)
        return {"weight_packed": self._bytes_of(codes).view(torch.int32), "weight_scale": scales}

    def _bytes_of(self, codes: Tensor) -> Tensor:
        """Join the codes' bits without gaps, from the lowest up."""
        if self.bits >= 4:
            return pack_nibbles(codes) if self.bits == 4 else codes.contiguous()
        shifts = torch.arange(0, 8 * self.bits, self.bits, dtype=torch.int32, device=codes.device)
        eights = (codes.unflatten(-1, (-1, 8)) << shifts).sum(-1, keepdim=True, dtype=torch.int32)
        return eights.contiguous().view(torch.uint8)[..., : self.bits].flatten(-2).contiguous()

    def matrix_tensors(
        self, outputs: int, inputs: int, global_scale: Tensor, largest_input: float
    ) -> dict[str, Tensor]:
        return {"weight_shape": torch.tensor([outputs, inputs])}

    def tensor_sizes(self, outputs: int, inputs: int) -> dict[str, int]:
        scales = outputs * inputs // (self.group_size or inputs)
        return {
            "weight_packed": outputs * inputs * self.bits // 8,
            "weight_scale": scales * self.dtype.itemsize,
            "weight_shape": 16,
        }

    def config(self) -> dict[str, Any]:
        weights = {"num_bits": self.bits, "type": "int", "symmetric": True, "dynamic": False}
        # vLLM would not shard the scales of experts whose actorder had any value.
        weights |= {"group_size": self.group_size, "actorder": None, "strategy": "group"}
        return {"weights": weights, "input_activations": None}


class SmallIntegers(Integers):
    """With so few levels, it pays to search the scales, and to give them a sign."""

    has_negative_scales = True

    def candidate_scales(self, weights: Tensor, search: bool) -> Tensor:
        """INT4 has a level of -8 and none of 8, so a scale's sign puts the largest weight there.

        A reach is the level at which that weight falls, before it is clipped.
        """
        largest, is_positive = self._extremes(weights)
        steps = torch.arange(16 if search else 1, device=weights.device)
        reaches = 2 ** (self.bits - 1) - 0.5 + steps / 4
        scales = self._in_model_dtype(largest / reaches[:, None])
        return scales * torch.where(is_positive, -1, 1) if search else scales


class Int4(SmallIntegers):
    description = "INT4 weights"
    number_format = "int4"
    bits = 4


class Int3(SmallIntegers):
    """Only the current vLLM's Humming kernels serve it, and they are tested on whole tiles."""

    description = "INT3 weights"
    number_format = "int3"
    bits = 3

    def takes(self, outputs: int, inputs: int) -> bool:
        return outputs % 128 == inputs % 128 == 0

    def takes_experts(self, hidden: int, width: int) -> bool:
        return self.takes(hidden, width)


class Int2(Int3):
    description = "INT2 weights"
    number_format = "int2"
    bits = 2


class Int8(Integers):
    description = "INT8 weights"
    number_format = "int8"
    bits = 8

    def candidate_scales(self, weights: Tensor, search: bool) -> Tensor:
        return self._in_model_dtype(self._extremes(weights)[0] / 127)


BY_BITS: dict[int, type[Integers]] = {kind.bits: kind for kind in (Int2, Int3, Int4, Int8)}
