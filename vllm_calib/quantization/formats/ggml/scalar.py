"""The types that store a level for each weight, and the scales that they try."""

from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from vllm_calib.kernels.solver.groups import Choice, Groups
from vllm_calib.kernels.solver.round_scalars import (
    ScalarGrid,
    round_scalars_numba,
    round_scalars_triton,
)
from vllm_calib.quantization.formats.ggml.base import (
    GgmlFormat,
    RoundedBlocks,
    round_to_half,
    round_up_to_half,
)

Trials = tuple[tuple[float, float], ...]
GOLDEN_RATIO = (1 + 5**0.5) / 2


class ScalarFormat(GgmlFormat):
    """A type whose weights are rounded one at a time."""

    grid: ClassVar[ScalarGrid]
    trials: ClassVar[Trials]
    """The scales and offsets to try, as kernels/solver/round_scalars.py reads them."""
    headroom: ClassVar[float] = 1.08
    """The largest scale that a block can store, over the one that just spans its widest group."""

    def choose_units(self, weights: Tensor) -> Tensor:
        grid, groups = self.grid, weights.unflatten(1, (-1, self.group_size))
        if grid.multiples is None:
            return weights.new_ones(*groups.shape[:2], 2, weights.shape[2])
        below, above = groups.amin(2).clamp_(max=0).abs_(), groups.amax(2)
        if grid.has_offsets:
            scales, offsets = (above + below) / grid.highest, below
        else:
            scales, offsets = torch.maximum(above, below) / -grid.lowest, torch.zeros_like(below)
        needed = torch.stack([scales, offsets], 2).abs_()
        largest = needed.unflatten(1, (-1, self.block_weights // self.group_size)).amax(2)
        return round_up_to_half(largest * (self.headroom / grid.multiples[1]))

    def enlarged(self, rounded: RoundedBlocks, factors: Tensor) -> RoundedBlocks:
        if self.grid.multiples is not None:
            return super().enlarged(rounded, factors)
        return rounded._replace(multiples=round_to_half(rounded.multiples * factors[:, :, None]))

    def round_groups(self, groups: Groups, search: bool) -> Choice:
        trials = _trials_on(groups.targets.device, self)
        round_scalars = round_scalars_triton if trials.is_cuda else round_scalars_numba
        return round_scalars(groups, self.grid, trials if search else trials[:1])


@cache
def _trials_on(device: torch.device, format: ScalarFormat) -> Tensor:
    """List a format's trials after that of round-to-nearest, which just spans a group."""
    grid = format.grid
    plain = (grid.highest, grid.highest / 2) if grid.has_offsets else (grid.lowest, 0)
    return torch.tensor([plain, *format.trials], dtype=torch.float32, device=device)


def reaches(first: float, last: float, count: int) -> Trials:
    """Space evenly the levels at which a group's largest weight may fall, before it is clipped."""
    return tuple((first + (last - first) * step / (count - 1), 0) for step in range(count))


def spans(least: float, most: float, centre: float, shift: float, count: int) -> Trials:
    """Scatter evenly how many steps a group's range spans, and the level at its middle."""
    return tuple(
        (span, centre + shift * (2 * (step * GOLDEN_RATIO % 1) - 1))
        for step, (span, _) in enumerate(reaches(least, most, count))
    )
