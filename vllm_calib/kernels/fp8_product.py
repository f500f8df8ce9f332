"""Multiply one tile of the experts' GEMM in block FP8, for `expert_gemm`.

Each block of weights has a scale, so its product needs registers of its own before it is added.
A tile is taken in two halves, which leaves room for one twice as large as otherwise.
"""

import triton
import triton.language as tl

from vllm_calib.kernels.gated_epilogue import INTERPRETED

SCALED = tl.constexpr(128)
"""A scale serves so many inputs of a row, or so many inputs and outputs of a matrix."""


@triton.jit
def fp8_product(  # type: ignore[no-untyped-def]
    given,
    x_scales,
    row,
    matrices,
    matrix_scales,
    expert,
    first,
    second,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """Give [row, column, half]. The halves begin at the outputs `first` and `second`.

    `given` points to each row's first block of inputs. A half past the last output is 0.
    """
    COLUMNS: tl.constexpr = matrices.block_shape[1]
    BLOCKS: tl.constexpr = INPUTS // SCALED
    row_scales = x_scales + row * BLOCKS
    own = matrix_scales + expert * (OUTPUTS // SCALED * BLOCKS)
    first_scales = own + first // SCALED * BLOCKS
    second_scales = own + tl.minimum(second, OUTPUTS - 1) // SCALED * BLOCKS
    firsts = tl.zeros((given.shape[0], COLUMNS), tl.float32)
    seconds = tl.zeros_like(firsts)
    for block in range(BLOCKS):
        rows, row_scale = tl.load(given + block * SCALED), tl.load(row_scales + block)[:, None]
        first_scale, second_scale = tl.load(first_scales + block), tl.load(second_scales + block)
        weights = matrices.load([expert, first, block * SCALED]).reshape(COLUMNS, SCALED)
        firsts += tl.dot(rows, weights.T) * row_scale * first_scale
        if not INTERPRETED:  # or the compiler may put that sum off, and hold both products at once
            firsts = tl.inline_asm_elementwise("", "=f,0", [firsts], tl.float32, False, 1)
        weights = matrices.load([expert, second, block * SCALED]).reshape(COLUMNS, SCALED)
        seconds += tl.dot(rows, weights.T) * row_scale * second_scale
    return tl.join(firsts, seconds)
