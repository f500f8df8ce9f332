"""Awkward inputs for the kernels: on the GPU if there is one, or else for the interpreter."""

from importlib import import_module

import numpy as np
import pytest
import torch

from conftest import HAS_GPU
from vllm_calib.kernels.routing import Routing

DEVICE = "cuda" if HAS_GPU else "cpu"
# Triton's interpreter gets bfloat16 wrong without a word.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
DOMAINS = 3


def both(name):
    module = import_module(f"vllm_calib.kernels.{name}")
    twins = [getattr(module, f"{name}_{kind}") for kind in ("triton", "torch")]
    return pytest.mark.parametrize("kernel", twins)


def row_mask(rows):
    torch.manual_seed(rows)
    mask = torch.rand(rows + 5) < 0.7
    mask[0] = mask[rows:] = True  # what lies past the batch must not be read
    return mask.to(DEVICE)


def activations(real, width, dtype, scale=300):
    """A strided matrix with NaN in its padding, whose squares overflow float16."""
    x = (scale * torch.randn(len(real), width + 3)).to(DEVICE, dtype)[:, :width]
    x[~real] = torch.nan
    return x


def labels(real, values):
    """Small numbers on the real rows, and stale ones on the others."""
    drawn = torch.randint(values, (len(real),), dtype=torch.int32).to(DEVICE)
    return torch.where(real, drawn, 1 << 20)


def choices(real, top_k, experts, stray=1 << 20, elsewhere=False):
    """Weights and ids. A router given NaN may choose anything. Expert 1 may be elsewhere."""
    weights, ids = torch.rand(len(real), experts).topk(top_k)
    weights, ids = weights.to(DEVICE), ids.to(DEVICE, torch.int32)
    weights[0, 0] = 0  # so that dividing by the weight cannot pass
    if elsewhere:
        ids[1:][ids[1:] == 1] = -1
    weights[~real], ids[~real] = torch.nan, stray
    return weights, ids


def grouped(weights, ids, block_size):
    chosen, pairs = ids.flatten().tolist(), ids.numel()
    if block_size is None:
        used = torch.tensor([pairs * 16], dtype=torch.int32, device=DEVICE)
        return Routing(weights, ids, None, ids.flatten(), used, 16)
    order, owners = [], []
    for expert in sorted(set(chosen)):
        order += [pair for pair, choice in enumerate(chosen) if choice == expert]
        order += [pairs] * (-len(order) % block_size)
        owners += [expert] * (len(order) // block_size - len(owners))
    stale = [*order, *[0] * block_size], [*owners, 0], [len(order)]
    tensors = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in stale)
    return Routing(weights, ids, *tensors, block_size)


def real_pairs(real, ids):
    """(token, choice, expert) for each."""
    tokens = real.nonzero().flatten().tolist()
    return [(t, choice, e) for t in tokens for choice, e in enumerate(ids[t].tolist()) if e >= 0]


def exact(tensor):
    return tensor.double().cpu().numpy()


def assert_totals(update, expected, rtol=1e-6):
    """Call update with all totals twice, to show that it adds, and then with each one alone."""
    types = {"counts": torch.int64, "maxima": torch.float32}
    for names, times in [(expected, 2), *(({"counts", name}, 1) for name in expected)]:
        state = {
            name: torch.zeros(expected[name].shape, dtype=types.get(name, torch.float64)).to(DEVICE)
            for name in names
        }
        for _ in range(times):
            update(**state)
        for name, found in state.items():
            wanted = expected[name] * (1 if name == "maxima" else times)
            tolerance = 0 if name == "counts" else rtol
            np.testing.assert_allclose(exact(found), wanted, tolerance, err_msg=name)
