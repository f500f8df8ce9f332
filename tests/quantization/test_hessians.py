"""Sums in bands equal the whole products in float64, on the GPU if there is one."""

import pytest
import torch

from helpers.kernel_cases.kernel_inputs import DEVICE
from vllm_calib.quantization import hessians

widths = pytest.mark.parametrize("width", [100, 2048, 3100])


def assert_close(found, expected):
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


@widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_mirrored_sum_is_the_whole_hessian(width, dtype):
    torch.manual_seed(0)
    x, marked = torch.randn(70, width + 8).to(DEVICE, dtype)[:, :width], torch.rand(70) < 0.5
    totals, squares = torch.zeros(2, width, width).to(DEVICE), x.new_zeros(width).double()
    for rows in slice(0, 50), slice(50, 50), slice(50, 70):
        hessians.add_to_hessian(totals[1], x[rows])
    hessians.add_squares(squares, x, marked.to(DEVICE))
    assert_close(hessians.mirrored(totals)[1], x.double().T @ x.double())
    assert not totals[0].any()
    assert_close(squares, x[marked].double().square().sum(0))


@widths
def test_the_outputs_squares(width):
    torch.manual_seed(0)
    x, weights = torch.randn(2, 30, width).to(DEVICE), torch.randn(2, width, 5).to(DEVICE)
    expected = (x.double() @ weights.double()).square().sum(1)
    assert_close(hessians.output_squares(weights, x.mT @ x), expected)
