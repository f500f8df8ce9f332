"""The batched solver against the textbook's loop: on the GPU if there is one."""

import numpy as np
import pytest
import torch

from helpers.kernel_cases.kernel_inputs import DEVICE, exact
from helpers.oracles.rounding import gptq
from vllm_calib.quantization.batches import Batch
from vllm_calib.quantization.formats import format_class
from vllm_calib.quantization.gptq import factor, solve
from vllm_calib.quantization.layer import quantize_layer
from vllm_calib.quantization.matrices import FusedMatrix

GRIDS = [
    format_class(scheme)(size, torch.bfloat16)
    for scheme, size in [("w4a16", 32), ("w8a16", 32), ("nvfp4", 16), ("fp8", None)]
]
grids = pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.number_format)
WIDTH, OUTPUTS = 160, 40


def problem(*tokens):
    torch.manual_seed(0)
    mixing = torch.randn(WIDTH, WIDTH) * torch.logspace(0, -2, WIDTH)[:, None]
    inputs = [torch.randn(count, WIDTH) @ mixing * (torch.rand(WIDTH) + 0.2) for count in tokens]
    weights, covariances = torch.randn(len(tokens), WIDTH, OUTPUTS) / 50, [x.T @ x for x in inputs]
    return weights.to(DEVICE), torch.stack(covariances).to(DEVICE), torch.tensor(tokens).to(DEVICE)


def row_losses(weights, rounded, covariances):
    errors = exact(weights) - exact(rounded.dequantize())
    return (exact(covariances) @ errors * errors).sum(1)


@pytest.fixture(autouse=True, params=[WIDTH + 1, WIDTH], ids=["together", "alone"])
def factored(request, monkeypatch):
    monkeypatch.setattr("vllm_calib.quantization.gptq.FACTORED_ALONE", request.param)


@grids
def test_it_rounds_as_the_textbook_does(grid):
    weights, covariances, tokens = problem(20_000, 3000)
    factors = factor(covariances, tokens)
    solved = solve(weights, covariances, factors, grid)
    found, steps = solved.rounded.dequantize(), solved.rounded.scales / solved.rounded.global_scales
    assert not (solved.nearest_rows.any() or factors.is_singular.any())
    for index in range(2):
        scales = exact(steps[index]).repeat(WIDTH // steps.shape[1], 0).T
        given = exact(weights[index]).T, exact(covariances[index]), int(tokens[index])
        expected = gptq(*given, scales, grid.number_format)
        assert np.isclose(exact(found[index]).T, expected, rtol=1e-5, atol=1e-9).mean() > 0.995
    losses = row_losses(weights, solved.rounded, covariances).sum(1)
    np.testing.assert_allclose(exact(solved.losses[:, 0]), losses, rtol=1e-3)
    assert (solved.losses[:, 0] < 0.5 * solved.losses[:, 1]).all()


@grids
def test_no_row_is_worse_than_plain_rounding_whatever_the_data(grid):
    weights, covariances, tokens = problem(0, 1, 7, 500, 500, 500)
    covariances[3, 5], covariances[3, :, 5], weights[3, :32], weights[3, :, 7] = 0, 0, 0, 0
    covariances[4, 0, 1] = covariances[4, 1, 0] = 1e3 * covariances[4].max()  # it has no factor
    weights[5] = 0
    factors = factor(covariances, tokens)
    solved = solve(weights, covariances, factors, grid)
    ours, plain = (
        row_losses(weights, r, covariances)
        for r in (solved.rounded, grid.round_to_nearest(weights))
    )
    assert (ours <= plain + 1e-4 * abs(plain)).all()
    assert factors.is_singular.tolist() == [False] * 4 + [True, False]
    errors = (weights - solved.rounded.dequantize()).norm(dim=(1, 2))
    assert (errors <= 0.2 * weights.norm(dim=(1, 2))).all()
    assert solved.rounded.scales.abs().min() >= (2**-6 if grid.number_format == "e2m1" else 1e-30)
    assert grid.number_format != "e2m1" or solved.rounded.scales.max() <= 448


def test_results_that_want_one_format_share_one_solution():
    class Taker:
        def __init__(self, format):
            self.allocation, self.format_of = self, lambda matrix: format

        def add_quantized(self, batch, format, rounded):
            self.rounded = rounded

    def solved(*schemes):
        takers = [Taker(format_class(scheme)(32, torch.bfloat16)) for scheme in schemes]
        results = quantize_layer([batch], takers, "gptq")
        return [taker.rounded for taker in takers], results

    weights, hessians, tokens = problem(3000)
    halves = hessians.diagonal(dim1=1, dim2=2) / 2, tokens // 2
    batch = Batch(FusedMatrix(0, ("o_proj",), WIDTH), [0], weights.mT, hessians, tokens, *halves)
    (first, wide, last), results = solved("w4a16", "w8a16", "w4a16")
    assert first is last and results[0] == results[2] != results[1]
    for scheme, rounded in ("w4a16", first), ("w8a16", wide):
        assert torch.equal(solved(scheme)[0][0].dequantize(), rounded.dequantize())
