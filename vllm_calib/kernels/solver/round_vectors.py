"""Search each group's scale, and then round its weights to a codebook, 8 inputs at a time.

A codeword has the magnitudes of 4 or 8 weights, and signs are stored beside it. Where 8 signs must
have an even number of minuses, the weight that loses least gets the wrong sign.

A scale is an odd number of units, up to 31. `tries` such numbers around a first guess are tried,
and the first one with the least weighted squared error wins.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels.grids import tiles_in
from vllm_calib.kernels.solver.groups import (
    Choice,
    Groups,
    choice_of,
    empty_choice,
    feedback_or_zeros,
    reciprocal_kernel,
    reciprocal_torch,
)

VECTOR = 8
MOST_UNITS = 31
COST_RANGE = 4096.0
"""No input's cost counts as more than so many times the least of its group. Otherwise rounding
errors in its distance would hide those of the other inputs."""
OUTPUTS, WORDS = 64, 128


class Codebook(NamedTuple):
    words: Tensor
    """[word, 4 or 8]"""
    has_parity: bool
    typical: float
    """A first guess at the scale gives a group's levels this `typical_size`."""


def typical_size(x: Tensor, dim: int) -> Tensor:
    """Measure weights by their fourth powers, which suit a scale better than squares or maxima."""
    return x.square().square_().mean(dim).sqrt_().sqrt_()


@triton.jit
def _signs_kernel(x, cost, lane, HAS_PARITY: tl.constexpr):  # type: ignore[no-untyped-def]
    is_negative = x < 0
    if HAS_PARITY:
        is_odd = tl.sum(tl.where(is_negative & (lane < 8)[None, :], 1, 0), 1) % 2 == 1
        cheapest = tl.argmin(tl.abs(x) * cost[None, :], 1) % 8
        is_negative ^= is_odd[:, None] & (lane[None, :] % 8 == cheapest[:, None])
    return tl.where(is_negative, -1.0, 1.0)


@triton.jit
def _nearest_word_kernel(  # type: ignore[no-untyped-def]
    sizes,
    cost,
    lane,
    words,
    part,
    WANTS_INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    WORDS: tl.constexpr,
):
    """Find the least weighted distance to a codeword, less that to 0, and the codeword's index.

    It is one product: the first 8 lanes meet -2 times a codeword, and the last 8 its squares.
    Float16 holds those exactly, and two of them hold each of the other factors.
    """
    left = tl.where(lane[None, :] < 8, tl.clamp(sizes, -1024.0, 1024.0), 1.0) * cost[None, :]
    left = tl.where((lane % 8 // WIDTH == part)[None, :], left, 0.0)
    high = left.to(tl.float16)
    low = (left - high.to(tl.float32)).to(tl.float16)
    least = tl.full((sizes.shape[0],), float("inf"), tl.float32)
    index = tl.zeros((sizes.shape[0],), tl.int32)
    for first in range(0, COUNT, WORDS):
        right = tl.load(words + (first + tl.arange(0, WORDS))[None, :] * 16 + lane[:, None])
        scores = tl.dot(high, right, tl.dot(low, right))
        if WANTS_INDEX:
            score, place = tl.min(scores, 1, return_indices=True)
            index = tl.where(score < least, first + place, index)
        else:
            score = tl.min(scores, 1)
        least = tl.minimum(score, least)
    return least, index


@triton.jit(do_not_specialize=["tries", "outputs"])
def _round_vectors_kernel(  # type: ignore[no-untyped-def]
    targets,
    costs,
    feedback,
    units,
    levels,
    multiples,
    values,
    words,
    typical,
    tries,
    outputs,
    HAS_PARITY: tl.constexpr,
    COST_RANGE: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    WORDS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """A tile is [output, lane]. Its 16 lanes hold a vector twice."""
    tiles = tl.cdiv(outputs, OUTPUTS)
    group = (tl.program_id(0) // tiles).to(tl.int64)
    output, lane = tl.program_id(0) % tiles * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, 16)
    is_real, each, pair = output < outputs, tl.arange(0, INPUTS), 2 * group * outputs + output
    at, mask = group * INPUTS * outputs + output, is_real[:, None]
    unit = tl.load(units + pair, mask=is_real, other=0.0)
    all_costs = tl.load(costs + group * INPUTS + each)
    most_cost = tl.minimum(tl.max(all_costs), tl.min(all_costs) * COST_RANGE)
    per_cost = 32 * reciprocal_kernel(most_cost)

    whole = tl.load(targets + at[:, None] + each[None, :] * outputs, mask=mask, other=0.0)
    size = tl.sqrt(tl.sqrt(tl.sum((whole * whole) * (whole * whole), 1) / INPUTS))
    guess = tl.floor(size * reciprocal_kernel(unit * typical) * 0.5)
    lowest = tl.clamp(guess - tries // 2, 0.0, 16.0 - tries)
    best, least = 2 * lowest + 1, tl.full((OUTPUTS,), float("inf"), tl.float32)
    for attempt in range(tl.where(tries > 1, tries, 0)):
        multiple, loss = 2 * (lowest + attempt) + 1, tl.zeros_like(unit)
        inverse = reciprocal_kernel(multiple * unit)[:, None]
        for start in range(0, INPUTS, 8):
            own = start + lane % 8
            x = tl.load(targets + at[:, None] + own[None, :] * outputs, mask=mask, other=0.0)
            cost = tl.minimum(tl.load(costs + group * INPUTS + own), most_cost) * per_cost
            sizes = x * _signs_kernel(x, cost, lane, HAS_PARITY) * inverse
            for part in range(8 // WIDTH):
                loss += _nearest_word_kernel(
                    sizes, cost, lane, words, part, False, WIDTH, COUNT, WORDS
                )[0]
        loss *= multiple * multiple
        best, least = tl.where(loss < least, multiple, best), tl.minimum(loss, least)
    tl.store(multiples + pair, best, mask=is_real)
    tl.store(multiples + pair + outputs, tl.zeros_like(best), mask=is_real)

    step = (best * unit)[:, None]
    for start in range(0, INPUTS, 8):
        own = start + lane % 8
        tile = at[:, None] + own[None, :] * outputs
        x = tl.load(targets + tile, mask=mask, other=0.0)
        if feedback is not None:
            tl.debug_barrier()  # other threads have stored the earlier values
            for k in range(start):
                error = tl.load(targets + at + k * outputs, mask=is_real, other=0.0)
                error -= tl.load(values + at + k * outputs, mask=is_real, other=0.0)
                shares = tl.load(feedback + (group * INPUTS + own) * INPUTS + k)
                x += error[:, None] * shares[None, :]
        cost = tl.minimum(tl.load(costs + group * INPUTS + own), most_cost) * per_cost
        signs = _signs_kernel(x, cost, lane, HAS_PARITY)
        sizes, chosen = x * signs * reciprocal_kernel(step), tl.zeros((OUTPUTS, 16), tl.int32)
        for part in range(8 // WIDTH):
            _, index = _nearest_word_kernel(
                sizes, cost, lane, words, part, True, WIDTH, COUNT, WORDS
            )
            chosen = tl.where((lane % 8 // WIDTH == part)[None, :], index[:, None], chosen)
        level = tl.load(words + chosen * 16 + lane[None, :] % 8).to(tl.float32) * -0.5 * signs
        tl.store(levels + tile, level.to(tl.int8), mask=mask & (lane < 8)[None, :])
        tl.store(values + tile, level * step, mask=mask & (lane < 8)[None, :])


def round_vectors_triton(groups: Groups, codebook: Codebook, tries: int) -> Choice:
    (count, inputs, outputs), choice = groups.targets.shape, empty_choice(groups)
    words, width = codebook.words.shape
    _round_vectors_kernel[(count * tiles_in(outputs, OUTPUTS),)](
        *(*groups, *choice, _lanes_of(codebook.words), codebook.typical, tries, outputs),
        HAS_PARITY=codebook.has_parity,
        COST_RANGE=COST_RANGE,
        WIDTH=width,
        COUNT=words,
        WORDS=WORDS,
        INPUTS=inputs,
        OUTPUTS=OUTPUTS,
    )
    return choice


@cache
def _lanes_of(words: Tensor) -> Tensor:
    filled = words.repeat(1, VECTOR // words.shape[1])
    return torch.cat([-2 * filled, filled.square()], 1).half()


def round_vectors_numba(groups: Groups, codebook: Codebook, tries: int) -> Choice:
    from vllm_calib.kernels.solver import cpu_loops  # Numba is slow to import

    scales, width = _multiples_to_try(groups, codebook, tries), codebook.words.shape[1]
    levels, best = (
        torch.empty_like(groups.targets),
        torch.empty_like(scales[:, :1], dtype=torch.long),
    )
    cpu_loops.run_on_tiles(
        cpu_loops.round_vectors,
        *(groups.targets, _limited(groups.costs), feedback_or_zeros(groups)),
        scales * groups.units[:, :1],
        *(torch.nn.functional.pad(codebook.words, (0, VECTOR - width)), width, codebook.has_parity),
        *(levels, best),
    )
    return choice_of(groups, levels, _without_offset(scales.gather(1, best)))


def round_vectors_torch(groups: Groups, codebook: Codebook, tries: int) -> Choice:
    """The reference for the other two, which holds every codeword's distance at once."""
    x, costs, unit = groups.targets, _limited(groups.costs), groups.units[:, :1]
    scales, losses = _multiples_to_try(groups, codebook, tries), []
    for step in (scales * unit).split(1, 1):
        errors = x - _nearest_words(x, costs, step, codebook) * step
        losses.append(costs[:, None] @ errors.square())
    scale = scales.gather(1, torch.cat(losses, 1).argmin(1, keepdim=True))

    step, feedback, levels = scale * unit, feedback_or_zeros(groups), torch.empty_like(x)
    for start in range(0, x.shape[1], VECTOR):
        own = slice(start, start + VECTOR)
        aims = x[:, own] + feedback[:, own, :start] @ (x[:, :start] - levels[:, :start] * step)
        levels[:, own] = _nearest_words(aims, costs[:, own], step, codebook)
    return choice_of(groups, levels, _without_offset(scale))


def _multiples_to_try(groups: Groups, codebook: Codebook, tries: int) -> Tensor:
    """Give the scales over their unit, as [group, trial, output]."""
    sizes, unit = typical_size(groups.targets, 1)[:, None], groups.units[:, :1]
    guess = (sizes * reciprocal_torch(unit * codebook.typical) / 2).floor_()
    lowest = (guess - tries // 2).clamp_(0, 16 - tries)
    return 2 * (lowest + torch.arange(tries, device=unit.device)[:, None]) + 1


def _limited(costs: Tensor) -> Tensor:
    return costs.clamp(max=costs.amin(1, keepdim=True) * COST_RANGE)


def _without_offset(scale: Tensor) -> Tensor:
    return torch.cat([scale, torch.zeros_like(scale)], 1)


def _signs(x: Tensor, costs: Tensor, has_parity: bool) -> Tensor:
    vectors = x.unflatten(1, (-1, VECTOR))
    signs = torch.where(vectors < 0, -1.0, 1.0)
    if has_parity:
        cheapest = (x.abs() * costs[:, :, None]).view_as(vectors).min(2, keepdim=True).indices
        signs.scatter_(2, cheapest, signs.gather(2, cheapest) * signs.prod(2, keepdim=True))
    return signs.view_as(x)


def _nearest_words(aims: Tensor, costs: Tensor, step: Tensor, codebook: Codebook) -> Tensor:
    """Give the signed levels that are nearest to [group, input, output] `aims`."""
    words, signs = codebook.words, _signs(aims, costs, codebook.has_parity)
    by_word = -1, words.shape[1]
    sizes = (aims * signs * reciprocal_torch(step)).unflatten(1, by_word)
    squares = (sizes[..., None] - words.T[:, None]).square()
    distances = (squares * costs.unflatten(1, by_word)[..., None, None]).sum(2)
    return words[distances.argmin(-1)].mT.flatten(1, 2) * signs
