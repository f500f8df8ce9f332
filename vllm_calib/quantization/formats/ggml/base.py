"""What llama.cpp's types have in common.

A row is stored in blocks, and a block is made of groups. A weight is its level times its group's
scale, less its group's offset. Those two are small multiples of two float16 units of the block.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from vllm_calib.kernels.solver.groups import LARGEST_HALF, Choice, Groups
from vllm_calib.quantization.formats.base import WeightFormat


class RoundedBlocks(NamedTuple):
    """Weights in one of llama.cpp's types."""

    levels: Tensor
    """[matrix, input, output], as int8."""
    multiples: Tensor
    """[matrix, group, 2, output]: each group's scale and offset, over their units."""
    units: Tensor
    """[matrix, block, 2, output]"""

    def dequantize(self) -> Tensor:
        """Give the weights as [matrix, input, output]. Float32 holds each product exactly."""
        by_block = self.multiples.unflatten(1, (self.units.shape[1], -1)) * self.units[:, :, None]
        scales, offsets = by_block.flatten(1, 2).split(1, 2)
        levels = self.levels.unflatten(1, (scales.shape[1], -1))
        return (levels * scales).sub_(offsets).flatten(1, 2)


class Block(NamedTuple):
    """The numbers that blocks store, each as [matrix, output, block, number]."""

    levels: Tensor
    scales: Tensor
    offsets: Tensor
    unit: Tensor
    offset_unit: Tensor


@dataclass(frozen=True)
class GgmlFormat(WeightFormat[RoundedBlocks]):
    """One of llama.cpp's types."""

    ggml_type: ClassVar[GGMLQuantizationType]
    group_size: ClassVar[int]
    """The inputs that share a scale."""
    vector_size: ClassVar[int] = 1
    """The inputs that are rounded together."""
    stored_units: ClassVar[int] = 1
    """A block's float16 holds so many units."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "ggml_type"):
            cls.description = f"{cls.ggml_type.name} weights"

    @property
    def name(self) -> str:
        return self.ggml_type.name.lower()

    @property
    def block_weights(self) -> int:
        return GGML_QUANT_SIZES[self.ggml_type][0]

    @property
    def block_bytes(self) -> int:
        return GGML_QUANT_SIZES[self.ggml_type][1]

    @property
    def bits(self) -> float:
        """Count the bits for each weight, with its share of the scales."""
        return 8 * self.block_bytes / self.block_weights

    @abstractmethod
    def choose_units(self, weights: Tensor) -> Tensor:
        """Choose the units of each block, as [matrix, block, 2, output]."""

    @abstractmethod
    def round_groups(self, groups: Groups, search: bool) -> Choice:
        """Choose scales and levels. Without `search`, a scale follows from the group's range."""

    @abstractmethod
    def fields(self, block: Block) -> list[Tensor]:
        """Make the bytes of a block's fields, in the order of the file."""

    def enlarged(self, rounded: RoundedBlocks, factors: Tensor) -> RoundedBlocks:
        """Multiply each output's weights by its factor, as nearly as its float16 numbers can."""
        stored = rounded.units * (self.stored_units * factors[:, :, None])
        return rounded._replace(units=round_to_half(stored) / self.stored_units)

    def takes(self, outputs: int, inputs: int) -> bool:
        return inputs % self.block_weights == 0

    def tensor_sizes(self, outputs: int, inputs: int) -> dict[str, int]:
        return {"blocks": outputs * (inputs // self.block_weights) * self.block_bytes}

    def pack(self, rounded: RoundedBlocks) -> dict[str, Tensor]:
        numbers = rounded.levels, *rounded.multiples.unbind(2), *rounded.units.unbind(2)
        blocks = rounded.units.shape[1]
        block = Block(*(x.mT.contiguous().unflatten(2, (blocks, -1)) for x in numbers))
        return {"blocks": torch.cat(self.fields(block), 3).flatten(2)}


def round_to_half(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_HALF, LARGEST_HALF).half().float()


def round_up_to_half(x: Tensor) -> Tensor:
    """Round up to a float16. The smallest ones lie far apart, and a lower one would clip."""
    nearest = x.clamp(max=LARGEST_HALF).half()
    above = (nearest.view(torch.int16) + 1).view(torch.float16)
    return torch.where(nearest < x, above, nearest).float().clamp_(max=LARGEST_HALF)
