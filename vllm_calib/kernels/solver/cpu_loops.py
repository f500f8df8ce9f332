"""The loops of round_scalars.py and round_vectors.py for a CPU, which Numba compiles.

Each works on a tile of one group's outputs at a time. The innermost loops run along the tile, in
arrays of a fixed shape, since only those become vector instructions.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

TILE = 128
MOST_INPUTS, VECTOR, MOST_TRIES = 32, 8, 7
ZERO, ONE, INFINITY = float32(0), float32(1), float32("inf")

compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
inlined = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})


def run_on_tiles(loop: Callable[..., None], targets: Tensor, *others: Any) -> None:
    """Deal the tiles of [group, input, output] `targets` out to torch's number of threads."""
    given = [x.contiguous().numpy() if isinstance(x, Tensor) else x for x in (targets, *others)]
    tiles = np.mgrid[: len(targets), : targets.shape[2] : TILE].reshape(2, -1).T.copy()
    first, *rest = np.array_split(tiles, torch.get_num_threads())
    with ThreadPoolExecutor(thread_name_prefix="calib-rounding") as pool:
        running = [pool.submit(loop, some, *given) for some in rest]
        loop(first, *given)
        for each in running:
            each.result()


@inlined
def _load(tile: ndarray, rows: ndarray, start: int) -> int:
    """Copy a tile out of some rows, and count its real outputs."""
    count = min(TILE, rows.shape[1] - start)
    for k in range(len(rows)):
        tile[k, count:] = 0
        for o in range(count):
            tile[k, o] = rows[k, start + o]
    return count


@inlined
def _reciprocal(x: float32) -> float32:
    return ZERO if x == 0 else ONE / x


@inlined
def _round(levels: ndarray, x: ndarray, lowest: float32, highest: float32, table: ndarray) -> None:
    if not len(table):
        for o in range(TILE):
            levels[o] = np.rint(lowest if x[o] < lowest else highest if x[o] > highest else x[o])
        return
    for o in range(TILE):
        levels[o] = lowest
    for place in range(1, len(table)):
        above, middle = table[place], (table[place - 1] + table[place]) * float32(0.5)
        for o in range(TILE):
            levels[o] = above if x[o] >= middle else levels[o]


@inlined
def _add_feedback(aim: ndarray, own: ndarray, shares: ndarray, errors: ndarray) -> None:
    for o in range(TILE):
        aim[o] = own[o]
    for earlier, share in enumerate(shares):
        for o in range(TILE):
            aim[o] += share * errors[earlier, o]


@compiled
def round_scalars(
    tiles: ndarray,
    targets: ndarray,
    costs: ndarray,
    feedback: ndarray,
    all_steps: ndarray,
    all_shifts: ndarray,
    lowest: float32,
    highest: float32,
    table: ndarray,
    all_levels: ndarray,
    best_trials: ndarray,
) -> None:
    """Fill the last two. Steps and shifts are [group, trial, output]."""
    inputs, trials = targets.shape[1], all_steps.shape[1]
    x, errors = np.empty((MOST_INPUTS, TILE), float32), np.empty((MOST_INPUTS, TILE), float32)
    steps, shifts = np.empty((trials, TILE), float32), np.empty((trials, TILE), float32)
    step, shift = np.empty(TILE, float32), np.empty(TILE, float32)
    inverse, aim = np.empty(TILE, float32), np.empty(TILE, float32)
    loss, least = np.empty(TILE, float32), np.empty(TILE, float32)
    levels, best = np.empty(TILE, float32), np.empty(TILE, np.int32)
    for group, start in tiles:
        count = _load(x, targets[group], start)
        _load(steps, all_steps[group], start)
        _load(shifts, all_shifts[group], start)
        least[:], best[:] = INFINITY, 0
        for trial in range(trials):
            for o in range(TILE):
                inverse[o], loss[o] = _reciprocal(steps[trial, o]), 0
            for k, cost in enumerate(costs[group]):
                for o in range(TILE):
                    aim[o] = (x[k, o] + shifts[trial, o]) * inverse[o]
                _round(levels, aim, lowest, highest, table)
                for o in range(TILE):
                    error = x[k, o] + shifts[trial, o] - levels[o] * steps[trial, o]
                    loss[o] += error * error * cost
            for o in range(TILE):
                if loss[o] < least[o]:
                    least[o], best[o] = loss[o], trial

        for o in range(TILE):
            step[o], shift[o] = steps[best[o], o], shifts[best[o], o]
            inverse[o] = _reciprocal(step[o])
        for k in range(inputs):
            _add_feedback(aim, x[k], feedback[group, k, :k], errors)
            for o in range(TILE):
                aim[o] = (aim[o] + shift[o]) * inverse[o]
            _round(levels, aim, lowest, highest, table)
            for o in range(TILE):
                errors[k, o] = x[k, o] + shift[o] - levels[o] * step[o]
            for o in range(count):
                all_levels[group, k, start + o] = levels[o]
        best_trials[group, 0, start : start + count] = best[:count]


@inlined
def _choose_signs(signs: ndarray, aims: ndarray, costs: ndarray, has_parity: bool) -> None:
    for k in range(VECTOR):
        for o in range(TILE):
            signs[k, o] = -ONE if aims[k, o] < 0 else ONE
    for o in range(TILE if has_parity else 0):
        product, least, cheapest = ONE, INFINITY, 0
        for k in range(VECTOR):
            product *= signs[k, o]
            loss = abs(aims[k, o]) * costs[k]
            cheapest, least = (k, loss) if loss < least else (cheapest, least)
        signs[cheapest, o] *= product


@inlined
def _weigh(pulls: ndarray, aims: ndarray, signs: ndarray, costs: ndarray) -> None:
    """Make what a codeword is multiplied by. Rows beyond its width get 0."""
    pulls[len(costs) :] = 0
    for k, cost in enumerate(costs):
        for o in range(TILE):
            pulls[k, o] = float32(-2) * cost * aims[k, o] * signs[k, o]


@inlined
def _weigh_words(squares: ndarray, words: ndarray, costs: ndarray) -> None:
    squares[:] = 0
    for k, cost in enumerate(costs):
        for place in range(len(words)):
            squares[place] += cost * words[place, k] * words[place, k]


@inlined
def _product(pulls: ndarray, o: int, words: ndarray, place: int) -> float32:
    total = ZERO
    for k in range(VECTOR):
        total += pulls[k, o] * words[place, k]
    return total


@inlined
def _least(a: float32, b: float32) -> float32:
    return a if a < b else b


@inlined
def _keep_least(
    least: ndarray, steps: ndarray, pulls: ndarray, words: ndarray, squares: ndarray, at: int
) -> None:
    """Take four codewords at a time, so that the tile is read less often."""
    for o in range(TILE):
        a, b = _product(pulls, o, words, at), _product(pulls, o, words, at + 1)
        c, d = _product(pulls, o, words, at + 2), _product(pulls, o, words, at + 3)
        for trial in range(MOST_TRIES):
            step = steps[trial, o]
            first = _least(step * squares[at] + a, step * squares[at + 1] + b)
            second = _least(step * squares[at + 2] + c, step * squares[at + 3] + d)
            least[trial, o] = _least(_least(first, second), least[trial, o])


@compiled
def round_vectors(
    tiles: ndarray,
    targets: ndarray,
    costs: ndarray,
    feedback: ndarray,
    all_steps: ndarray,
    all_words: ndarray,
    width: int,
    has_parity: bool,
    all_levels: ndarray,
    best_trials: ndarray,
) -> None:
    """Fill the last two. Codewords of this `width` are padded to VECTOR.

    A codeword's distance at the step s, less that of 0, is s (s * its square + its product).
    """
    inputs, tries = targets.shape[1], all_steps.shape[1]
    words, squares = np.empty((len(all_words), VECTOR), float32), np.empty(len(all_words), float32)
    words[:] = all_words
    searched = inputs if tries > 1 else 0
    assert inputs <= MOST_INPUTS and tries <= MOST_TRIES
    x, errors = np.empty((MOST_INPUTS, TILE), float32), np.empty((MOST_INPUTS, TILE), float32)
    steps, nearest = np.zeros((MOST_TRIES, TILE), float32), np.empty((MOST_TRIES, TILE), float32)
    aims, signs = np.empty((VECTOR, TILE), float32), np.empty((VECTOR, TILE), float32)
    losses, pulls = np.empty((MOST_TRIES, TILE), float32), np.empty((VECTOR, TILE), float32)
    step, least, index = np.empty(TILE, float32), np.empty(TILE, float32), np.empty(TILE, np.int32)
    for group, start in tiles:
        count = _load(x, targets[group], start)
        _load(steps, all_steps[group], start)
        losses[:] = 0
        for first in range(0, searched, width):
            part = first % VECTOR
            if part == 0:
                _choose_signs(signs, x[first:], costs[group, first:], has_parity)
            own_costs = costs[group, first : first + width]
            _weigh(pulls, x[first:], signs[part:], own_costs)
            nearest[:] = INFINITY
            _weigh_words(squares, words, own_costs)
            for place in range(0, len(words), 4):
                _keep_least(nearest, steps, pulls, words, squares, place)
            for trial in range(MOST_TRIES):
                for o in range(TILE):
                    losses[trial, o] += nearest[trial, o] * steps[trial, o]
        step[:] = 0
        for o in range(count):
            best_trials[group, 0, start + o] = best = losses[:tries, o].argmin()
            step[o] = steps[best, o]

        for first in range(0, inputs, width):
            part = first % VECTOR
            if part == 0:
                for k in range(VECTOR):
                    _add_feedback(aims[k], x[first + k], feedback[group, first + k, :first], errors)
                _choose_signs(signs, aims, costs[group, first:], has_parity)
            own_costs = costs[group, first : first + width]
            _weigh(pulls, aims[part:], signs[part:], own_costs)
            least[:], index[:] = INFINITY, 0
            _weigh_words(squares, words, own_costs)
            for place in range(len(words)):
                for o in range(TILE):
                    score = step[o] * squares[place] + _product(pulls, o, words, place)
                    index[o] = place if score < least[o] else index[o]
                    least[o] = score if score < least[o] else least[o]
            errors[first : first + width, count:] = 0
            for k in range(width):
                for o in range(count):
                    level = words[index[o], k] * signs[part + k, o]
                    all_levels[group, first + k, start + o] = level
                    errors[first + k, o] = x[first + k, o] - level * step[o]
