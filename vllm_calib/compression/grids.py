"""The values that a scheme's weights can take, and their tensors in compressed-tensors' format.

Weights here are float32, as [matrix, input, output].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_calib.kernels.levels import LARGEST, levels_torch

INT4_REACH = [7.5 + step / 4 for step in range(16)]
E2M1_REACH = [6, 6.4, 6.8, 7.2, 5.6, 5.2, 4.8, 4.5, 4.2, 3.95, 3.7]
"""Where a group's largest weight may fall among the levels. The first is plain rounding's."""
SMALLEST_E4M3_SCALE = 2.0**-6
"""Marlin takes a smaller one for 0."""


class Rounded(NamedTuple):
    """A weight is level times scale, over its matrix's global scale."""

    levels: Tensor
    scales: Tensor
    """[matrix, group, output]"""
    global_scales: Tensor
    """[matrix, 1, 1]"""

    def weights(self) -> Tensor:
        steps = (self.scales / self.global_scales)[:, :, None]
        return (self.levels.unflatten(1, (steps.shape[1], -1)) * steps).flatten(1, 2)


@dataclass(frozen=True)
class Grid:
    number_format: str
    group_size: int | None
    """None is a whole row."""
    dtype: torch.dtype
    """The model's. vLLM keeps INT4's scales in it."""

    def grouped(self, weights: Tensor) -> Tensor:
        return weights.unflatten(1, (-1, self.group_size or weights.shape[1]))

    def global_scales(self, weights: Tensor) -> Tensor:
        """NVFP4's leave room for the largest scale that is tried."""
        largest = weights.abs().amax((1, 2), keepdim=True)
        if self.number_format != "e2m1":
            return torch.ones_like(largest)
        return torch.where(largest > 1e-30, LARGEST["e4m3"] * min(E2M1_REACH) / largest, 1)

    def scales(self, weights: Tensor, searched: bool) -> Tensor:
        """Those to try for weights that hold their global scale: [matrix, group, scale, output].

        INT4 has one level more below 0 than above, so a scale's sign puts the largest weight there.
        """
        groups = self.grouped(weights)
        lowest, highest = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        largest = torch.maximum(highest, -lowest)
        if self.number_format == "e4m3":
            return self._stored(largest / LARGEST["e4m3"])
        reaches = INT4_REACH if self.number_format == "int4" else E2M1_REACH
        tried = largest / weights.new_tensor(reaches if searched else reaches[:1])[:, None]
        if self.number_format == "e2m1":
            return levels_torch(tried, "e4m3").clamp_(min=SMALLEST_E4M3_SCALE)
        tried = self._stored(tried)
        return tried * torch.where(highest > -lowest, -1, 1) if searched else tried

    def nearest(self, weights: Tensor) -> Rounded:
        global_scales = self.global_scales(weights)
        scaled = weights * global_scales
        scales = self.scales(scaled, searched=False)
        levels = levels_torch(self.grouped(scaled).div_(scales), self.number_format)
        return Rounded(levels.flatten(1, 2), scales[:, :, 0], global_scales)

    def packed(self, rounded: Rounded) -> dict[str, Tensor]:
        """By the ending of their names, each as [matrix, output, ...]."""
        levels, scales = rounded.levels.mT, rounded.scales.mT
        if self.number_format == "e4m3":
            return {"weight": levels.to(torch.float8_e4m3fn), "weight_scale": scales.to(self.dtype)}
        if self.number_format == "int4":
            words = _nibbles((levels + 8).to(torch.uint8)).view(torch.int32)
            return {"weight_packed": words, "weight_scale": scales.to(self.dtype)}
        size = levels.abs()  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6 count from 0 to 7
        codes = torch.minimum(2 * size, size + 2).clamp_(max=7) + 8 * (levels < 0)
        return {
            "weight_packed": _nibbles(codes.to(torch.uint8)),
            "weight_scale": scales.to(torch.float8_e4m3fn),
        }

    def _stored(self, scales: Tensor) -> Tensor:
        """Never 0, which a group of zeros would get."""
        least = 2.0**-24 if self.dtype == torch.float16 else 2.0**-60
        return scales.clamp(min=least).to(self.dtype).float()


def _nibbles(codes: Tensor) -> Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
