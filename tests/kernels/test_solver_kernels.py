"""The solver's kernels and their twins against NumPy."""

import numpy as np
import pytest
import torch

from helpers.kernel_cases.kernel_inputs import DEVICE, exact
from helpers.oracles.rounding import nearest_level
from vllm_calib.kernels.solver import round_block, round_scalars, round_vectors, scale_search
from vllm_calib.kernels.solver.groups import Groups
from vllm_calib.quantization.formats.ggml import GGML_FORMATS

pytestmark = pytest.mark.compiles
formats = pytest.mark.parametrize("number_format", ["int2", "int3", "int4", "e2m1", "e4m3"])


def each_twin(module):
    name = module.__name__.rpartition(".")[2]
    kinds = ["triton", "torch"] + ["numba"] * (DEVICE == "cpu")
    twins = [getattr(module, f"{name}_{kind}", None) for kind in kinds]
    return pytest.mark.parametrize("kernel", list(filter(None, twins)))


@each_twin(round_block)
@formats
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 32), (5, 45)])
def test_round_block(kernel, number_format, inputs, outputs):
    """The numbers have few bits, so that sums are exact, and many fall between two levels."""
    torch.manual_seed(0)
    shape = 2, inputs + 3, outputs
    bases = torch.randint(-40, 41, shape, device=DEVICE) / 4
    bases *= 4.0 ** torch.randint(-3, 4, shape, device=DEVICE) if number_format == "e4m3" else 1
    scales = torch.tensor([1, -0.5, 2], device=DEVICE)[torch.randint(3, shape)]
    feedback = torch.randint(-1, 2, (2, inputs + 3, inputs + 3), device=DEVICE).float()
    feedback *= torch.rand_like(feedback) < 0.1
    levels, errors = torch.full((2, *shape), 99.0, device=DEVICE)
    some = slice(2, 2 + inputs)
    targets = bases[:, some] + 0.25

    values, expected = exact(targets), np.full((2, *shape), 99.0)
    for k in range(2, 2 + inputs):
        expected[0, :, k] = nearest_level(values[:, k - 2] / exact(scales[:, k]), number_format)
        expected[1, :, k] = exact(bases[:, k]) - expected[0, :, k] * exact(scales[:, k])
        values += exact(feedback[:, k, some, None]) * expected[1, :, k, None]
    given = targets, bases[:, some], scales[:, some], feedback[:, some, some]
    kernel(*given, levels[:, some], errors[:, some], number_format)
    np.testing.assert_array_equal([exact(levels), exact(errors)], expected)


@each_twin(scale_search)
@pytest.mark.parametrize(("number_format", "inputs"), [("int4", 128), ("int4", 32), ("e2m1", 16)])
def test_scale_search(kernel, number_format, inputs):
    torch.manual_seed(0)
    weights, importance = (
        torch.randn(3, inputs, 150, device=DEVICE),
        torch.rand(3, inputs, device=DEVICE),
    )
    tried = torch.rand(3, 5, 150, device=DEVICE) + 0.1
    w, s = exact(weights)[:, None], exact(tried)[:, :, None]
    errors = (w - nearest_level(w / s, number_format) * s) ** 2
    best = (errors * exact(importance)[:, None, :, None]).sum(2).argmin(1)
    expected = np.take_along_axis(exact(tried), best[:, None], 1)[:, 0]
    np.testing.assert_array_equal(
        exact(kernel(weights, importance, tried, number_format)), expected
    )


def drawn_groups(inputs, outputs, units, has_feedback):
    """Two groups. Output 0 is all zeros, with units of 0, and input 3 costs far the most."""
    torch.manual_seed(0)
    targets, costs = torch.randn(2, inputs, outputs), torch.rand(2, inputs) + 0.2
    units = (torch.tensor(units)[:, None] * (1 + torch.rand(2, 2, outputs) / 4)).half().float()
    targets[:, :, 0], units[:, :, 0], costs[1, 3] = 0, 0, 50
    feedback = (torch.randn(2, inputs, inputs) / 8).tril(-1).to(DEVICE) if has_feedback else None
    return Groups(targets.to(DEVICE), costs.to(DEVICE), feedback, units.to(DEVICE))


def over(x, divisor):
    return x / np.where(divisor == 0, np.inf, divisor)


@each_twin(round_scalars)
@pytest.mark.parametrize(
    ("name", "units", "has_feedback"),
    [
        ("q4_k", (0.005, 0.04), True),
        ("q2_k", (0.09, 0.13), False),
        ("q3_k", (0.02, 0), True),
        ("iq4_xs", (0.0007, 0), True),
        ("q8_0", (1, 0), False),
    ],
)
def test_round_scalars(kernel, name, units, has_feedback):
    format = GGML_FORMATS[name]
    grid, trials = format.grid, torch.tensor(format.trials[::3], device=DEVICE)
    groups = drawn_groups(format.group_size, 141, units, has_feedback)
    if grid.multiples is None:
        groups.units.fill_(1)
    levels, multiples, values = map(exact, kernel(groups, grid, trials))
    x, costs, units = exact(groups.targets), exact(groups.costs)[:, :, None], exact(groups.units)
    allowed = np.array(grid.table or range(grid.lowest, grid.highest + 1))

    def storable(number, unit):
        if grid.multiples is None:
            return number.astype(np.float16).astype(float)
        return np.clip(np.round(over(number, unit)), *grid.multiples) * unit

    def distances(aims, step, shift):
        return abs((aims + shift)[..., None] - allowed * step[..., None]).min(-1)

    low, high, losses = x.min(1, keepdims=True).clip(max=0), x.max(1, keepdims=True), []
    for reach, middle in exact(trials):
        extent = high - low if grid.has_offsets else np.where(high > -low, high, low)
        step = storable(extent / reach, units[:, :1])
        shift = storable(step * middle - (high + low) / 2, units[:, 1:]) * grid.has_offsets
        losses.append((distances(x, step, shift) ** 2 * costs).sum(1))
    step, shift = np.split(multiples * units, 2, 1)
    loss = (distances(x, step, shift) ** 2 * costs).sum(1)
    np.testing.assert_allclose(loss, np.min(losses, 0), rtol=1e-4)

    assert np.isin(levels, allowed).all()
    np.testing.assert_array_equal(values, (levels * step - shift).astype(np.float32))
    aims = x + exact(groups.feedback) @ (x - values) if has_feedback else x
    np.testing.assert_allclose(abs(aims - values), distances(aims, step, shift), atol=2e-6)


def least_distances(aims, costs, step, words, has_parity):
    """[group, vector, output]: try every codeword, and turn the cheapest sign of an odd vector."""
    count, _, outputs = aims.shape
    aims, costs = aims.reshape(count, -1, 8, outputs), costs.reshape(count, -1, 8, 1)
    sizes = abs(aims)
    is_cheapest = np.arange(8)[:, None] == (sizes * costs).argmin(2)[:, :, None]
    is_odd = (aims < 0).sum(2, keepdims=True) % 2 == 1
    sizes = np.where(is_cheapest & is_odd & has_parity, -sizes, sizes)
    filled = np.tile(words, 8 // words.shape[1]).T[:, None]
    squares = (sizes[..., None] - filled * step[:, :, None, :, None]) ** 2 * costs[..., None]
    parts = np.split(squares, 8 // words.shape[1], 2)
    return sum(part.sum(2).min(-1) for part in parts)


@each_twin(round_vectors)
@pytest.mark.parametrize(
    ("name", "unit", "tries", "has_feedback"),
    [("iq2_s", 0.0018, 7, True), ("iq3_xxs", 0.0015, 3, True), ("iq2_xxs", 0.0018, 1, False)],
)
def test_round_vectors(kernel, name, unit, tries, has_feedback):
    format = GGML_FORMATS[name]
    codebook = format.codebook(torch.device(DEVICE))
    groups = drawn_groups(format.group_size, 134, (unit, 0), has_feedback)
    vector = torch.arange(format.group_size, device=DEVICE) // 8
    if has_feedback:
        groups.feedback.mul_(vector[:, None] > vector)
    levels, multiples, values = map(exact, kernel(groups, codebook, tries))
    x, costs, unit = exact(groups.targets), exact(groups.costs), exact(groups.units)[:, :1]
    words, step = exact(codebook.words), multiples[:, :1] * unit

    def distances(aims, step):
        return least_distances(aims, costs, step, words, codebook.has_parity)

    assert np.isin(multiples[:, 0], range(1, 32, 2)).all() and not multiples[:, 1].any()
    guess = over((x**4).mean(1, keepdims=True) ** 0.25, unit * codebook.typical) // 2
    lowest = np.clip(guess - tries // 2, 0, 16 - tries)
    least = np.min([distances(x, (2 * (lowest + t) + 1) * unit).sum(1) for t in range(tries)], 0)
    np.testing.assert_allclose(distances(x, step).sum(1), least, rtol=1e-3)

    found = abs(levels).transpose(0, 2, 1).reshape(-1, words.shape[1])
    assert set(map(tuple, found)) <= set(map(tuple, words))
    is_odd = (levels < 0).reshape(2, -1, 8, 134).sum(2) % 2
    assert not (codebook.has_parity and is_odd.any())
    np.testing.assert_array_equal(values, levels * step)
    aims = x + exact(groups.feedback) @ (x - values) if has_feedback else x
    errors = ((aims - values) ** 2 * costs[:, :, None]).reshape(2, -1, 8, 134).sum(2)
    np.testing.assert_allclose(errors, distances(aims, step), rtol=1e-3)
