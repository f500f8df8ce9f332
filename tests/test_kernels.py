"""Each kernel and its twin against NumPy: on the GPU if there is one, or else interpreted."""

import numpy as np
import pytest
import torch

from conftest import HAS_GPU
from vllm_calib.kernels.expert_square_sum import expert_square_sum_torch, expert_square_sum_triton
from vllm_calib.kernels.routing import Routing
from vllm_calib.kernels.square_sum import square_sum_torch, square_sum_triton

DEVICE = "cuda" if HAS_GPU else "cpu"
# Triton's interpreter gets bfloat16 wrong without a word.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def activations(real, width, dtype):
    """A strided matrix with NaN in its padding, whose squares overflow float16."""
    x = (300 * torch.randn(len(real), width + 3)).to(DEVICE, dtype)[:, :width]
    x[~real] = torch.nan
    return x


def row_mask(rows):
    torch.manual_seed(rows)
    mask = torch.rand(rows + 5) < 0.7
    mask[0] = mask[rows:] = True  # what lies past the batch must not be read
    return mask.to(DEVICE)


def grouped(topk_ids, block_size):
    choices, pairs = topk_ids.flatten().tolist(), topk_ids.numel()
    if block_size is None:
        used = torch.tensor([pairs * 16], dtype=torch.int32, device=DEVICE)
        return Routing(topk_ids, None, topk_ids.flatten(), used, 16)
    order, owners = [], []
    for expert in sorted(set(choices)):
        order += [pair for pair, choice in enumerate(choices) if choice == expert]
        order += [pairs] * (-len(order) % block_size)
        owners += [expert] * (len(order) // block_size - len(owners))
    stale = [*order, *[0] * block_size], [*owners, 0], [len(order)]
    tensors = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in stale)
    return Routing(topk_ids, *tensors, block_size)


def assert_adds(update, sums, counts):
    """Twice, to show that it adds to its state."""
    state = [torch.zeros_like(torch.from_numpy(array), device=DEVICE) for array in (sums, counts)]
    update(*state)
    update(*state)
    np.testing.assert_allclose(state[0].cpu(), 2 * sums, rtol=1e-6)
    np.testing.assert_array_equal(state[1].cpu(), 2 * counts)


@pytest.mark.parametrize("implementation", [square_sum_triton, square_sum_torch])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 257), (33, 96), (1100, 300)])
def test_square_sum(implementation, dtype, rows, width):
    mask = row_mask(rows)
    x = activations(mask[:rows], width, dtype)
    real = x[mask[:rows]].double().cpu().numpy()
    assert_adds(
        lambda *state: implementation(x, mask, *state),
        (real**2).sum(0, keepdims=True),
        np.array([len(real)]),
    )


@pytest.mark.parametrize("implementation", [expert_square_sum_triton, expert_square_sum_torch])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_per_pair", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "width", "block_size"),
    [(1, 2, 16, 40, None), (3, 1, 16, 600, None), (37, 3, 7, 513, 16), (150, 2, 3, 33, 64)],
)
def test_expert_square_sum(
    implementation, dtype, row_per_pair, tokens, top_k, experts, width, block_size
):
    mask = row_mask(tokens)
    real = mask[:tokens]
    topk_ids = torch.rand(tokens, experts).topk(top_k).indices.to(DEVICE, torch.int32)
    topk_ids[~real] = 1 << 20  # a router given NaN may choose anything
    x = activations(real.repeat_interleave(top_k) if row_per_pair else real, width, dtype)
    sums, counts = np.zeros((experts, width)), np.zeros(experts, dtype=np.int64)
    values = x.double().cpu().numpy()
    for token in real.nonzero().flatten().tolist():
        for choice, expert in enumerate(topk_ids[token].tolist()):
            sums[expert] += values[token * top_k + choice if row_per_pair else token] ** 2
            counts[expert] += 1
    routing = grouped(topk_ids, block_size)
    assert_adds(lambda *state: implementation(x, routing, mask, *state), sums, counts)


@pytest.mark.parametrize("implementation", [square_sum_triton, square_sum_torch])
def test_a_long_sum_still_takes_small_terms(implementation):
    sums = torch.full((1, 4), 2.0**45, dtype=torch.float64, device=DEVICE)
    counts = torch.full((1,), 2**45, device=DEVICE)
    ones = torch.ones(3, 4, device=DEVICE)
    implementation(ones, ones[:, 0].bool(), sums, counts)
    assert sums.tolist() == [[2.0**45 + 3] * 4]
    assert counts.tolist() == [2**45 + 3]
