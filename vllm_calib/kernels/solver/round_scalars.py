"""Search each group's scale and offset, and then round its weights one input at a time.

`trials` is [trial, 2]. Without offsets, a trial's first number is the level at which the group's
largest weight falls. With them, it is how many steps the group's range spans, and the second is
the level at the middle of that range. Each trial is rounded to what the block can store. The
first one with the least weighted squared error wins.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels.grids import tiles_in
from vllm_calib.kernels.solver.groups import (
    LARGEST_HALF,
    Choice,
    Groups,
    choice_of,
    empty_choice,
    feedback_or_zeros,
    reciprocal_kernel,
    reciprocal_torch,
)

OUTPUTS = 32
"""A warp takes a tile, and each of its threads holds one output's group."""


class ScalarGrid(NamedTuple):
    """The values that a group's weights can take."""

    lowest: int
    highest: int
    multiples: tuple[int, int] | None
    """The least and the most units in a scale or an offset. None allows any float16."""
    has_offsets: bool = False
    table: tuple[int, ...] = ()
    """The levels in rising order, if they are not all the integers from lowest to highest."""


@triton.jit
def _round_kernel(x, LOWEST: tl.constexpr, HIGHEST: tl.constexpr):  # type: ignore[no-untyped-def]
    # A float32 of this size has no bits below 1.
    return (tl.clamp(x, LOWEST * 1.0, HIGHEST * 1.0) + 12582912.0) - 12582912.0


@triton.jit
def _nearest_kernel(  # type: ignore[no-untyped-def]
    x, table, LOWEST: tl.constexpr, HIGHEST: tl.constexpr
):
    if table is None:
        level = _round_kernel(x, LOWEST, HIGHEST)
    else:
        level = tl.full(x.shape, LOWEST, tl.float32)
        for place in tl.static_range(1, 16):
            below, above = tl.load(table + place - 1), tl.load(table + place)
            level = tl.where(x >= (below + above) * 0.5, above, level)
    return level


@triton.jit
def _storable_kernel(  # type: ignore[no-untyped-def]
    x, per_unit, LEAST: tl.constexpr, MOST: tl.constexpr
):
    if MOST is None:
        multiple = tl.clamp(x, -65504.0, 65504.0).to(tl.float16).to(tl.float32)
    else:
        multiple = _round_kernel(x * per_unit, LEAST, MOST)
    return multiple


# If Triton knew that rows are aligned, it would spread each output over several threads.
@triton.jit(do_not_specialize=["trial_count", "outputs"])
def _round_scalars_kernel(  # type: ignore[no-untyped-def]
    targets,
    costs,
    feedback,
    units,
    levels,
    multiples,
    values,
    trials,
    table,
    trial_count,
    outputs,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    tiles = tl.cdiv(outputs, OUTPUTS)
    group = (tl.program_id(0) // tiles).to(tl.int64)
    output, each = tl.program_id(0) % tiles * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
    is_real, row, pair = output < outputs, group * INPUTS + each, 2 * group * outputs + output
    tile = row[:, None] * outputs + output[None, :]
    x, cost = tl.load(targets + tile, mask=is_real[None, :], other=0.0), tl.load(costs + row)
    unit = tl.load(units + pair, mask=is_real, other=0.0)
    offset_unit = tl.load(units + pair + outputs, mask=is_real, other=0.0)
    per_unit, per_offset_unit = reciprocal_kernel(unit), reciprocal_kernel(offset_unit)
    low, high = tl.minimum(tl.min(x, 0), 0.0), tl.max(x, 0)
    extent = high - low if HAS_OFFSETS else tl.where(high > -low, high, low)

    best_scale, best_offset = tl.zeros_like(unit), tl.zeros_like(unit)
    least = tl.full((OUTPUTS,), float("inf"), tl.float32)
    for trial in range(trial_count):
        scale = tl.div_rn(extent, tl.load(trials + 2 * trial))
        scale, offset = _storable_kernel(scale, per_unit, LEAST, MOST), tl.zeros_like(unit)
        step, moved = scale * unit, x
        if HAS_OFFSETS:
            offset = step * tl.load(trials + 2 * trial + 1) - (high + low) * 0.5
            offset = _storable_kernel(offset, per_offset_unit, LEAST, MOST)
            moved = x + (offset * offset_unit)[None, :]
        level = _nearest_kernel(moved * reciprocal_kernel(step)[None, :], table, LOWEST, HIGHEST)
        error = moved - level * step[None, :]
        loss = tl.sum(error * error * cost[:, None], 0)
        best_scale = tl.where(loss < least, scale, best_scale)
        best_offset = tl.where(loss < least, offset, best_offset)
        least = tl.minimum(loss, least)

    step, shift = (best_scale * unit)[None, :], (best_offset * offset_unit)[None, :]
    inverse, moved = reciprocal_kernel(step), x + shift
    aims = moved
    if feedback is not None:
        for k in range(INPUTS - 1):
            is_own = each[:, None] == k
            aim = tl.sum(tl.where(is_own, aims, 0.0), 0, keep_dims=True)
            own = tl.sum(tl.where(is_own, moved, 0.0), 0, keep_dims=True)
            passed = own - _nearest_kernel(aim * inverse, table, LOWEST, HIGHEST) * step
            aims += tl.load(feedback + row * INPUTS + k, mask=each > k, other=0.0)[:, None] * passed
    chosen = _nearest_kernel(aims * inverse, table, LOWEST, HIGHEST)
    tl.store(levels + tile, chosen.to(tl.int8), mask=is_real[None, :])
    tl.store(values + tile, chosen * step - shift, mask=is_real[None, :])
    tl.store(multiples + pair, best_scale, mask=is_real)
    tl.store(multiples + pair + outputs, best_offset, mask=is_real)


def round_scalars_triton(groups: Groups, grid: ScalarGrid, trials: Tensor) -> Choice:
    (count, inputs, outputs), choice = groups.targets.shape, empty_choice(groups)
    least, most = grid.multiples or (None, None)
    table = _table_on(trials.device, grid.table) if grid.table else None
    _round_scalars_kernel[(count * tiles_in(outputs, OUTPUTS),)](
        *(*groups, *choice, trials, table, len(trials), outputs),
        LOWEST=grid.lowest,
        HIGHEST=grid.highest,
        LEAST=least,
        MOST=most,
        HAS_OFFSETS=grid.has_offsets,
        INPUTS=inputs,
        OUTPUTS=OUTPUTS,
        num_warps=1,
    )
    return choice


@cache
def _table_on(device: torch.device, table: tuple[int, ...]) -> Tensor:
    assert len(table) == 16
    return torch.tensor(table, dtype=torch.float32, device=device)


def round_scalars_numba(groups: Groups, grid: ScalarGrid, trials: Tensor) -> Choice:
    from vllm_calib.kernels.solver import cpu_loops  # Numba is slow to import

    scales, offsets = _multiples_to_try(groups, grid, trials)
    levels, best = (
        torch.empty_like(groups.targets),
        torch.empty_like(scales[:, :1], dtype=torch.long),
    )
    cpu_loops.run_on_tiles(
        cpu_loops.round_scalars,
        *(groups.targets, groups.costs, feedback_or_zeros(groups)),
        *(scales * groups.units[:, :1], offsets * groups.units[:, 1:]),
        *(np.float32(grid.lowest), np.float32(grid.highest), np.array(grid.table, np.float32)),
        *(levels, best),
    )
    return choice_of(
        groups, levels, torch.cat([scales.gather(1, best), offsets.gather(1, best)], 1)
    )


def round_scalars_torch(groups: Groups, grid: ScalarGrid, trials: Tensor) -> Choice:
    """The reference for the other two, which holds every trial of every weight at once."""
    scales, offsets = _multiples_to_try(groups, grid, trials)
    steps = (scales * groups.units[:, :1])[:, :, None]
    moved = groups.targets[:, None] + (offsets * groups.units[:, 1:])[:, :, None]
    errors = moved - _nearest(moved * reciprocal_torch(steps), grid) * steps
    best = (errors.square() * groups.costs[:, None, :, None]).sum(2).argmin(1, keepdim=True)
    multiples = torch.cat([scales.gather(1, best), offsets.gather(1, best)], 1)

    step, shift = (multiples * groups.units).split(1, 1)
    moved, feedback = groups.targets + shift, feedback_or_zeros(groups)
    levels = torch.empty_like(moved)
    for k, own in enumerate(moved.split(1, 1)):
        aim = own + feedback[:, k, None, :k] @ (moved[:, :k] - levels[:, :k] * step)
        levels[:, k, None] = _nearest(aim * reciprocal_torch(step), grid)
    return choice_of(groups, levels, multiples)


def _multiples_to_try(groups: Groups, grid: ScalarGrid, trials: Tensor) -> tuple[Tensor, Tensor]:
    """Give the scales and the offsets over their units, each as [group, trial, output]."""
    x, (unit, offset_unit) = groups.targets, groups.units.split(1, 1)
    low, high = x.amin(1, keepdim=True).clamp_(max=0), x.amax(1, keepdim=True)
    extent = high - low if grid.has_offsets else torch.where(high > -low, high, low)
    scales = _storable(extent / trials[:, :1], unit, grid)
    if not grid.has_offsets:
        return scales, torch.zeros_like(scales)
    offsets = (scales * unit).mul_(trials[:, 1:]).sub_((high + low) / 2)
    return scales, _storable(offsets, offset_unit, grid)


def _storable(x: Tensor, unit: Tensor, grid: ScalarGrid) -> Tensor:
    if grid.multiples is None:
        return x.clamp_(-LARGEST_HALF, LARGEST_HALF).half().float()
    return x.mul_(reciprocal_torch(unit)).clamp_(*grid.multiples).round_()


def _nearest(x: Tensor, grid: ScalarGrid) -> Tensor:
    if not grid.table:
        return x.clamp(grid.lowest, grid.highest).round()
    table = _table_on(x.device, grid.table)
    return table[torch.bucketize(x, (table[:-1] + table[1:]) / 2, right=True)]
