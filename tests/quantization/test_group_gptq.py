"""The solver for llama.cpp's types against least squares in float64, and within a layer."""

import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers.kernel_cases.kernel_inputs import DEVICE, exact
from vllm_calib.errors import CalibError
from vllm_calib.quantization import group_gptq
from vllm_calib.quantization.batches import Batch
from vllm_calib.quantization.formats import format_class
from vllm_calib.quantization.formats.ggml import GGML_FORMATS
from vllm_calib.quantization.layer import quantize_layer
from vllm_calib.quantization.matrices import FusedMatrix

WIDTH, OUTPUTS = 256, 24
some_formats = pytest.mark.parametrize(
    "format", [GGML_FORMATS[name] for name in ("q4_k", "q3_k", "iq3_xxs")], ids=lambda f: f.name
)


def problem(*tokens, width=WIDTH):
    torch.manual_seed(0)
    mixing = torch.randn(width, width) * torch.logspace(0, -3, width)[:, None]
    inputs = [torch.randn(count, width) @ mixing * (torch.rand(width) + 0.2) for count in tokens]
    weights, hessians = torch.randn(len(tokens), width, OUTPUTS) / 50, [x.T @ x for x in inputs]
    return weights.to(DEVICE), torch.stack(hessians).to(DEVICE), torch.tensor(tokens).to(DEVICE)


def solve(weights, hessians, tokens, format):
    factors = group_gptq.factor(hessians, tokens, format.group_size, format.vector_size)
    return factors, group_gptq.solve(weights, hessians, factors, format)


def row_losses(weights, rounded, hessians):
    errors = exact(weights) - exact(rounded.dequantize())
    return (exact(hessians) @ errors * errors).sum(1)


def best_move(hessian, own, free):
    """Give the F that moves `own` by F times the errors of the inputs that are neither `own` nor
    `free`, and the Hessian that is then left for `own`."""
    moving, count = [*own, *free], len(own)
    inverse = np.linalg.inv(hessian[np.ix_(moving, moving)])
    shares = (inverse @ hessian[moving])[:count]
    shares[:, moving] = 0
    return shares, np.linalg.inv(inverse[:count, :count])


@pytest.mark.parametrize(("name", "width"), [("q3_k", 256), ("iq3_xxs", 256), ("q4_0", 160)])
def test_each_group_aims_at_the_least_squares_solution(name, width, monkeypatch):
    format, (weights, hessians, tokens) = GGML_FORMATS[name], problem(3000, 500, width=width)
    calls, round_groups = [], type(format).round_groups

    def record(self, groups, search):
        calls.append((groups, round_groups(self, groups, search)))
        return calls[-1][1]

    monkeypatch.setattr(type(format), "round_groups", record)
    factors = group_gptq.factor(hessians, tokens, format.group_size, format.vector_size)
    rounded = group_gptq.round_with_feedback(weights, format.choose_units(weights), factors, format)

    weight, hessian, size = exact(weights[1]), exact(hessians[1]), format.group_size
    variances = hessian.diagonal()
    typical = max(statistics.median_low(variances), variances.mean() / 10)
    damped = (0.6 * hessian + 0.4 * np.diag(variances)) / typical
    damped += (0.31 + width / 500) * np.eye(width)
    groups = sorted(np.arange(width).reshape(-1, size).tolist(), key=lambda g: -variances[g].sum())
    if format.vector_size == 1:
        groups = [sorted(group, key=lambda k: -variances[k]) for group in groups]
    errors = np.zeros_like(weight)
    for turn, (own, (given, choice)) in enumerate(zip(groups * 2, calls, strict=True)):
        shares, left = best_move(damped, own, [k for group in groups[turn + 1 :] for k in group])
        aims = weight[own] + shares @ errors
        np.testing.assert_allclose(exact(given.targets[1]), aims, atol=1e-6)
        errors[own] = weight[own] - exact(choice.values[1])
        for vector in np.arange(size).reshape(-1, format.vector_size):
            shares, costs = best_move(left, vector, range(vector[-1] + 1, size))
            np.testing.assert_allclose(exact(given.feedback[1])[vector], shares, atol=1e-5)
            np.testing.assert_allclose(exact(given.costs[1])[vector], costs.diagonal(), rtol=1e-4)
    np.testing.assert_allclose(exact(rounded.dequantize()[1]), weight - errors, atol=1e-12)


@some_formats
def test_feedback_beats_the_same_search_without_it(format):
    weights, hessians, tokens = problem(20_000, 3000)
    factors, solved = solve(weights, hessians, tokens, format)
    assert not (solved.nearest_rows.any() or factors.is_singular.any())
    losses = row_losses(weights, solved.rounded, hessians).sum(1)
    np.testing.assert_allclose(exact(solved.losses[:, 0]), losses, rtol=1e-3)
    variances = hessians.diagonal(dim1=1, dim2=2)
    searched = group_gptq.round_without_feedback(weights, variances, format)
    assert (losses < 0.5 * row_losses(weights, searched, hessians).sum(1)).all()


@pytest.mark.parametrize("name", ["q2_k", "iq2_xs", "q4_0"])
def test_an_experts_rows_grow_back_by_half_of_what_they_shrank(name):
    format, (weights, hessians, tokens) = GGML_FORMATS[name], problem(20_000)
    factors, plain = solve(weights, hessians, tokens, format)
    grown = group_gptq.solve(weights, hessians, factors, format, are_experts=True)
    before, after = (
        (exact(weights) * exact(x.rounded.dequantize())).sum(1) / (exact(weights) ** 2).sum(1)
        for x in (plain, grown)
    )
    assert before.mean() < 0.999 and torch.equal(plain.rounded.levels, grown.rounded.levels)
    np.testing.assert_allclose(after, before**0.5, atol=1e-3)


@some_formats
def test_no_row_is_worse_than_plain_rounding_whatever_the_data(format):
    weights, hessians, tokens = problem(0, 1, 7, 500, 500, 500, 500)
    hessians[3, 5], hessians[3, :, 5], weights[3, :32], weights[3, :, 7] = 0, 0, 0, 0
    hessians[4, 0, 1] = hessians[4, 1, 0] = 1e3 * hessians[4].max()  # it has no factor
    weights[5] = 0
    hessians[6, 9] *= 1e4
    hessians[6, :, 9] *= 1e4
    factors, solved = solve(weights, hessians, tokens, format)
    nearest = group_gptq.round_without_feedback(weights, None, format)
    ours, plain = (row_losses(weights, r, hessians) for r in (solved.rounded, nearest))
    assert (ours <= plain + 1e-4 * abs(plain)).all()
    assert factors.is_singular.tolist() == [False] * 4 + [True, False, False]
    errors = (weights - solved.rounded.dequantize()).norm(dim=(1, 2))
    assert (errors <= 3 * 2**-format.bits * weights.norm(dim=(1, 2))).all()


class Writer:
    def __init__(self, format, columns=None):
        self.allocation = SimpleNamespace(format_of=lambda matrix: format)
        self.column_order = lambda matrix: columns

    def add_quantized(self, batch, format, rounded):
        self.tensors = format.pack(rounded)


def written(writers, weights, hessians, tokens, method="gptq"):
    squares = hessians.diagonal(dim1=1, dim2=2) / 2
    matrix, weighted = FusedMatrix(3, ("o_proj",), WIDTH), hessians + hessians.flip(0)
    batch = Batch(matrix, [0, 1], weights.mT, hessians, tokens, squares, tokens // 2, weighted)
    results = quantize_layer([batch], writers, method)
    return [
        ({name: x.tolist() for name, x in writer.tensors.items()}, result.losses)
        for writer, result in zip(writers, results, strict=True)
    ]


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_each_result_equals_that_of_its_own_job(method):
    given = problem(3000, 500)
    q4_k, q5_k, q3_k, iq3_xxs = (GGML_FORMATS[name] for name in ("q4_k", "q5_k", "q3_k", "iq3_xxs"))
    orders = torch.arange(WIDTH).flip(0), torch.randperm(WIDTH)
    writers = [
        *map(Writer, [q4_k, q5_k, iq3_xxs, format_class("w4a16")(32, torch.float16), q3_k]),
        *(Writer(q3_k, order) for order in (*orders, None)),
    ]
    alone = [written([writer], *given, method)[0] for writer in writers]
    assert written(writers, *given, method) == alone


def test_columns_are_ordered_before_they_are_solved():
    (weights, hessians, tokens), order = problem(3000, 500), torch.randperm(WIDTH)
    format, moved = GGML_FORMATS["q4_k"], (weights[:, order], hessians[:, order][:, :, order])
    found = written([Writer(format, order)], weights, hessians, tokens)
    assert found == written([Writer(format)], *moved, tokens)


def test_a_weight_beyond_float16_is_refused():
    weights, hessians, tokens = problem(3000, 500)
    weights[1, 2, 3] = 7e4
    with pytest.raises(CalibError, match=r"o_proj of layer 3 has a weight of size 7e\+04"):
        written([Writer(GGML_FORMATS["q8_0"])], weights, hessians, tokens)
