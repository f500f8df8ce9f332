"""The experts' two GEMMs in 16 bits or block FP8, with the bits of vLLM's kernel and our epilogues.

It is faster on Hopper, since weights come through the copy engine, in tiles that suit the load,
and nothing in the loop is masked that need not be. Other cards keep vLLM's kernel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_calib.kernels.early_launch import await_inputs, early_launch, is_hopper
from vllm_calib.kernels.expert_epilogue import Epilogue, expert_epilogue
from vllm_calib.kernels.fp8_product import SCALED, fp8_product
from vllm_calib.kernels.gated_epilogue import GatedEpilogue, gate_beside_up, gated_epilogue
from vllm_calib.kernels.grids import tiles_in


class Tile(NamedTuple):
    columns: int
    depth: int
    num_warps: int
    num_stages: int


TILES = {
    16: Tile(64, 256, 4, 3),
    32: Tile(128, 128, 4, 2),
    64: Tile(128, 64, 4, 4),
    128: Tile(256, 64, 8, 4),
}
"""By the rows of a block. All but those for 64 are the fastest of a search on an H200."""
FP8_TILE, LEAST_FP8_LOAD = Tile(256, SCALED.value, 8, 3), 256
"""The fastest on an H200, with 128 rows. At half that load, vLLM's kernel is as fast."""
CACHED_BYTES = 16 << 20
"""A larger matrix would leave the L2 cache between its blocks, so they take each tile together."""
BLOCKS_TOGETHER = 8


@triton.jit(do_not_specialize=["pairs", "blocks"])
def _expert_gemm_kernel(  # type: ignore[no-untyped-def]
    x,
    matrices,
    x_scales,
    matrix_scales,
    bias,
    products,
    topk_weights,
    sorted_pairs,
    block_experts,
    padded_pairs,
    pairs,
    blocks,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    TOGETHER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROUNDED: tl.constexpr,
    EARLY: tl.constexpr,
    calib_partial_squares=None,
    calib_partial_maxima=None,
    calib_outputs=None,
    calib_samples=None,
    calib_sample_rows=None,
    calib_activations=None,
    calib_row_mask=None,
    calib_counts=None,
    calib_squares=None,
    calib_maxima=None,
):
    await_inputs(EARLY)
    PROGRAMS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS * TOGETHER
    group, within = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    block, tile = group * TOGETHER + within % TOGETHER, within // TOGETHER
    slot = tl.arange(0, ROWS)
    if block >= blocks:
        return
    if sorted_pairs is None:
        pair = tl.where(slot == 0, block, pairs)
    else:
        if block * ROWS >= tl.load(padded_pairs):
            return
        pair = tl.load(sorted_pairs + block * ROWS + slot)
    is_pair, expert = pair < pairs, tl.load(block_experts + block)
    row = (tl.minimum(pair, pairs - 1) // PAIRS_PER_ROW).to(tl.int64)
    pair, columns = pair.to(tl.int64), tile * COLUMNS + tl.arange(0, COLUMNS)
    inside, depth = columns < OUTPUTS, tl.arange(0, DEPTH)[None, :]
    values = tl.zeros((ROWS, COLUMNS), tl.float32)
    if expert < 0:  # another worker's
        written = products + pair[:, None] * OUTPUTS + columns[None, :]
        tl.store(written, values, mask=is_pair[:, None] & inside[None, :])
        return

    IS_GATED: tl.constexpr = calib_activations is not None
    given = x + row[:, None] * INPUTS + depth
    if x_scales is not None:
        # The tile's halves are gates and their ups, or simply lie side by side.
        first = tile * (COLUMNS // 2 if IS_GATED else COLUMNS)
        second = first + (OUTPUTS if IS_GATED else COLUMNS) // 2
        halves = fp8_product(
            given, x_scales, row, matrices, matrix_scales, expert, first, second, OUTPUTS, INPUTS
        )
        values = (halves if IS_GATED else halves.permute(0, 2, 1)).reshape(ROWS, COLUMNS)
    else:
        for start in range(0, INPUTS, DEPTH):
            if INPUTS % DEPTH:
                is_there = is_pair[:, None] & (start + depth < INPUTS)
                rows = tl.load(given + start, is_there, other=0.0)
            elif ROWS <= 32:  # most of such a block is filler
                rows = tl.load(given + start, is_pair[:, None], other=0.0)
            else:
                rows = tl.load(given + start)
            if IS_GATED:
                weights = matrices.load([2 * expert, tile * (COLUMNS // 2), start])
            else:
                weights = matrices.load([expert, tile * COLUMNS, start])
            values = tl.dot(rows, weights.reshape(COLUMNS, DEPTH).T, values)
        if IS_GATED:
            values = values.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).reshape(ROWS, COLUMNS)

    if IS_GATED:
        columns = gate_beside_up(columns, OUTPUTS)
    if bias is not None:
        values += tl.load(bias + expert * OUTPUTS + columns, mask=inside, other=0.0)[None, :]
    if IS_GATED:
        gated_epilogue(
            calib_activations,
            calib_row_mask,
            calib_counts,
            calib_squares,
            calib_maxima,
            values.to(ROUNDED),
            pair,
            is_pair,
            expert,
            tile,
            OUTPUTS,
            PAIRS_PER_ROW,
        )
    else:
        expert_epilogue(
            calib_partial_squares,
            calib_partial_maxima,
            calib_outputs,
            calib_samples,
            calib_sample_rows,
            values,
            pair,
            is_pair,
            pairs,
            tile,
            OUTPUTS,
            COLUMNS,
        )
        if topk_weights is not None:
            values *= tl.load(topk_weights + pair, mask=is_pair, other=0)[:, None]
        written = products + pair[:, None] * OUTPUTS + columns[None, :]
        tl.store(written, values.to(ROUNDED), mask=is_pair[:, None] & inside[None, :])


def takes(matrices: Tensor, block_shape: list[int] | None = None) -> bool:
    """Tell whether the kernel takes these matrices, which are [expert, output, input].

    `block_shape` is that of their scales, if the inputs are in FP8 too. The copy engine needs rows
    that start at multiples of 16 bytes.
    """
    if not (matrices.is_cuda and is_hopper(matrices.device) and matrices.is_contiguous()):
        return False
    if matrices.dtype == torch.float8_e4m3fn:
        is_whole = not any(size % SCALED.value for size in matrices.shape[1:])
        return is_whole and list(block_shape or ()) == [SCALED.value] * 2
    return matrices.is_floating_point() and matrices.itemsize == 2 and not matrices.shape[2] % 8


def config_for(matrices: Tensor, load: float) -> dict[str, int] | None:
    """Choose the tiles for an expert's mean load, or None if vLLM's kernel is better for it.

    Where it can, a block holds twice that load, so that few experts need a second one.
    """
    if matrices.itemsize == 1:
        config = {"BLOCK_SIZE_M": max(TILES), "BLOCK_SIZE_N": FP8_TILE.columns}
        return config if load >= LEAST_FP8_LOAD else None
    rows = next((rows for rows in TILES if rows >= 2 * load), max(TILES))
    return {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": TILES[rows].columns}


def expert_gemm(
    x: Tensor,
    matrices: Tensor,
    products: Tensor,
    x_scales: Tensor | None,
    matrix_scales: Tensor | None,
    topk_weights: Tensor | None,
    sorted_pairs: Tensor | None,
    block_experts: Tensor,
    padded_pairs: Tensor,
    weighted: bool,
    pairs_per_row: int,
    config: dict[str, int],
    *,
    compute_type: tl.dtype,
    B_bias: Tensor | None = None,
    calib_epilogue: Epilogue | GatedEpilogue | None = None,
    **_: Any,
) -> None:
    """Multiply rows by their experts' matrices, as vLLM's invoke_fused_moe_triton_kernel does.

    It takes the same arguments.
    """
    is_fp8, plain = matrices.itemsize == 1, (x, products, x_scales, matrix_scales, B_bias)
    assert x.dtype == matrices.dtype
    assert is_fp8 == (x_scales is not None) == (matrix_scales is not None)
    assert all(given is None or given.is_contiguous() for given in plain)
    (experts, outputs, inputs), rows = matrices.shape, config["BLOCK_SIZE_M"]
    tile = FP8_TILE if is_fp8 else TILES[rows]
    parts = 2 if isinstance(calib_epilogue, GatedEpilogue) and not is_fp8 else 1
    shape = [parts * experts, outputs // parts, inputs]
    copied = [parts, tile.columns // (2 if is_fp8 else parts), tile.depth]
    blocks = min(len(block_experts), pairs := len(x) * pairs_per_row)
    together = BLOCKS_TOGETHER if rows > 32 and matrices.nbytes > experts * CACHED_BYTES else 1
    programs = tiles_in(blocks, together) * together * tiles_in(outputs, tile.columns)
    _expert_gemm_kernel[(programs,)](
        x,
        TensorDescriptor(matrices, shape, [shape[1] * inputs, inputs, 1], copied),
        *(x_scales, matrix_scales, B_bias, products, topk_weights if weighted else None),
        *(sorted_pairs, block_experts, padded_pairs, pairs, blocks),
        *(outputs, inputs, pairs_per_row, together, rows, tile.columns, tile.depth, compute_type),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **early_launch(x),
        **(calib_epilogue.arguments() if calib_epilogue else {}),
    )
