"""Both MoE kernels with our epilogues, and the twins. test_kernels.py runs this file."""

from itertools import product

import numpy as np
import pytest
import torch
import triton.language as tl
from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

from conftest import HAS_GPU
from helpers.kernel_cases.kernel_inputs import (
    DEVICE,
    DTYPES,
    assert_totals,
    choices,
    exact,
    grouped,
    real_pairs,
    row_mask,
)
from vllm_calib.kernels.expert_epilogue import Epilogue, expert_epilogue_torch
from vllm_calib.kernels.expert_gemm import FP8_TILE, TILES, expert_gemm
from vllm_calib.kernels.gated_epilogue import GatedEpilogue, gated_epilogue_torch

INNER, TILE = 48, 32
UNQUANTIZED = dict.fromkeys(
    ["use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"],
    False,
)
ON_HOPPER = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)


def cases(theirs, ours):
    """Ours takes no float32, and its tiles fit Hopper's shared memory."""
    found = []
    for gemm, dtypes, shapes, marks in [
        (invoke_fused_moe_triton_kernel, DTYPES, theirs, []),
        (expert_gemm, DTYPES[1:], ours, [ON_HOPPER]),
    ]:
        for dtype, shape in product(dtypes, shapes):
            (dtype,), own = getattr(dtype, "values", [dtype]), getattr(dtype, "marks", [])
            found.append(pytest.param(gemm, dtype, *shape, marks=[*marks, *own]))
    return pytest.mark.parametrize("gemm,dtype,tokens,top_k,experts,width,block_size", found)


@cases(
    [(1, 2, 16, 20, None), (23, 3, 5, 97, 16), (70, 2, 3, 64, 64)],
    [(1, 2, 16, 20, None), (23, 3, 5, 129, 32), (70, 2, 3, 256, 128)],
)
def test_the_epilogue(gemm, dtype, tokens, top_k, experts, width, block_size, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    torch.manual_seed(0)
    weights, ids = choices(torch.ones(tokens, dtype=torch.bool, device=DEVICE), top_k, experts)
    routing, pairs = grouped(weights, ids, block_size), ids.numel()
    x, matrices, bias = (
        torch.randn(shape).to(DEVICE, dtype)
        for shape in [(pairs, INNER), (experts, width, INNER), (experts, width)]
    )
    config = {"BLOCK_SIZE_M": routing.block_size, "BLOCK_SIZE_N": TILE, "BLOCK_SIZE_K": 32}

    tile = TILES[routing.block_size].columns if gemm is expert_gemm else TILE

    def multiplied(epilogue):
        result = x.new_zeros(tokens, top_k, width)
        gemm(
            *(x, matrices, result, None, None, weights, *routing[2:5], True, 1),
            config | {"GROUP_SIZE_M": 2},
            compute_type=getattr(tl, str(dtype).removeprefix("torch.")),
            B_bias=bias,
            calib_epilogue=epilogue,
            **UNQUANTIZED,
        )
        return result

    chosen = ids.flatten().long()
    outputs = np.einsum("pi,poi->po", exact(x), exact(matrices[chosen])) + exact(bias[chosen])
    sample_rows = torch.full((pairs,), -1, dtype=torch.int32, device=DEVICE)
    sample_rows[0], sample_rows[-1] = 2, 0
    parts = np.split(outputs, range(tile, width, tile), axis=1)
    expected = {
        "partial_squares": np.stack([(part**2).sum(1) for part in parts]),
        "partial_maxima": np.stack([abs(part).max(1) for part in parts]),
        "outputs": outputs.reshape(tokens, top_k, width),
        "samples": np.stack([outputs[-1], 0 * outputs[0], outputs[0]]),
    }

    stock = multiplied(None)
    for names in [expected, *([name] for name in expected)]:
        found, twin = (
            {
                name: x.new_zeros(
                    expected[name].shape, dtype=torch.float32 if "_" in name else None
                )
                for name in names
            }
            for _ in range(2)
        )
        assert torch.equal(multiplied(Epilogue(**found, sample_rows=sample_rows)), stock)
        values = torch.from_numpy(outputs).to(DEVICE)
        expert_epilogue_torch(Epilogue(**twin, sample_rows=sample_rows), values, tile)
        for name, tensor in [*found.items(), *twin.items()]:
            rounding = max(torch.finfo(tensor.dtype).eps, 1e-5)
            arrays = exact(tensor), expected[name]
            if name == "partial_maxima":
                arrays = (array.max(0) for array in arrays)
            np.testing.assert_allclose(*arrays, rounding, 2e-5, err_msg=name)


@cases(
    [(1, 2, 16, 5, None), (23, 3, 5, 49, 16), (70, 2, 3, 32, 64)],
    [(1, 2, 16, 5, None), (23, 3, 5, 49, 16), (70, 2, 3, 144, 128)],
)
def test_the_gated_epilogue(gemm, dtype, tokens, top_k, experts, width, block_size, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    mask = row_mask(tokens)
    real = mask[:tokens]
    weights, ids = choices(real, top_k, experts, stray=0)
    routing, chosen = grouped(weights, ids, block_size), ids.flatten().long()
    x, matrices, bias = (  # small integers, so that the product is exact in any type
        torch.randint(-1, 2, shape).to(DEVICE, dtype)
        for shape in [(tokens, INNER), (experts, 2 * width, INNER), (experts, 2 * width)]
    )
    x[~real] = torch.nan
    config = {"BLOCK_SIZE_M": routing.block_size, "BLOCK_SIZE_N": TILE, "BLOCK_SIZE_K": 32}
    values = np.einsum("pi,poi->po", exact(x).repeat(top_k, 0), exact(matrices[chosen]))
    values += exact(bias[chosen])
    gate, up = np.split(values, 2, 1)
    result = x.new_empty(ids.numel(), width)

    def kernel(**totals):
        gemm(
            *(x, matrices, x.new_empty(tokens, top_k, 2 * width), None, None, None),
            *(*routing[2:5], False, top_k, config | {"GROUP_SIZE_M": 2}),
            compute_type=getattr(tl, str(dtype).removeprefix("torch.")),
            B_bias=bias,
            calib_epilogue=GatedEpilogue(result, mask, **totals),
            **UNQUANTIZED,
        )

    def twin(**totals):
        given = torch.from_numpy(values).to(result)
        gated_epilogue_torch(GatedEpilogue(result, mask, **totals), given, ids)

    for update in kernel, twin:
        result.zero_()
        update()
        limits = torch.finfo(dtype)
        rounding = max(2 * limits.eps, 3e-6), 20 * limits.tiny * limits.eps
        np.testing.assert_allclose(exact(result), gate / (1 + np.exp(-gate)) * up, *rounding)
        counts, (squares, maxima) = np.zeros(experts), np.zeros((2, experts, width))
        for token, choice, expert in real_pairs(real, ids):
            row = exact(result[token * top_k + choice])
            counts[expert] += 1
            squares[expert] += row**2
            maxima[expert] = np.maximum(maxima[expert], abs(row))
        assert_totals(update, {"counts": counts, "squares": squares, "maxima": maxima})


@ON_HOPPER
@pytest.mark.parametrize(("outputs", "is_gated"), [(384, False), (768, True)])
def test_block_fp8(outputs, is_gated):
    """Small integers and powers of two, so that only the last rounding is inexact."""
    torch.manual_seed(0)
    tokens, top_k, experts, inputs = 70, 2, 3, 384
    mask = torch.ones(tokens, dtype=torch.bool, device=DEVICE)
    routing = grouped(*choices(mask, top_k, experts), 128)
    x, matrices = (
        torch.randint(-2, 3, shape).to(DEVICE, torch.float8_e4m3fn)
        for shape in [(tokens, inputs), (experts, outputs, inputs)]
    )
    x_scales, scales = (
        2.0 ** torch.randint(-4, 0, shape).to(DEVICE)
        for shape in [(tokens, 3), (experts, outputs // 128, 3)]
    )
    whole = exact(matrices) * exact(scales).repeat(128, 1).repeat(128, 2)
    given = (exact(x) * exact(x_scales).repeat(128, 1)).repeat(top_k, 0)
    expected = np.einsum("pi,poi->po", given, whole[routing.topk_ids.flatten().tolist()])

    found = x_scales.new_zeros(tokens * top_k, outputs // (1 + is_gated), dtype=torch.float16)
    squares = x_scales.new_zeros(-(-outputs // FP8_TILE.columns), len(found))
    expert_gemm(
        *(x, matrices, found, x_scales, scales, None, *routing[2:5], False, top_k),
        {"BLOCK_SIZE_M": 128},
        compute_type=tl.float16,
        calib_epilogue=GatedEpilogue(found, mask) if is_gated else Epilogue(squares),
    )
    if is_gated:
        gate, up = np.split(expected.astype(np.float16).astype(float), 2, 1)
        expected = gate / (1 + np.exp(-gate)) * up
    else:
        np.testing.assert_allclose(exact(squares).sum(0), (expected**2).sum(1), 1e-5)
    np.testing.assert_allclose(exact(found), expected, 2**-9, 1e-5)
