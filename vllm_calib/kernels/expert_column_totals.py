"""Per expert and column, sums of squares and the largest magnitude of the expert's real rows.

x has a row per token, or per pair. Updates counts [experts], and those of squares,
weighted_squares and maxima [experts, width] that are given. The weight is the routing weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels.columns import add_to, magnitudes, raise_to
from vllm_calib.kernels.routing import Routing, load_pairs, real_pairs


@triton.jit(do_not_specialize=["pairs"])
def _expert_column_totals_kernel(  # type: ignore[no-untyped-def]
    x,
    topk_weights,
    sorted_pairs,
    block_experts,
    padded_pairs,
    row_mask,
    counts,
    squares,
    weighted_squares,
    maxima,
    pairs,
    width,
    row_stride,
    column_stride,
    TOP_K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    block = tl.program_id(0)
    if block * BLOCK_SIZE >= tl.load(padded_pairs):
        return
    expert = tl.load(block_experts + block).to(tl.int64)
    if expert < 0:
        return
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    inside = columns < width
    total = tl.zeros((TILE_COLUMNS,), tl.float32)
    weighted = tl.zeros((TILE_COLUMNS,), tl.float32)
    largest = tl.zeros((TILE_COLUMNS,), tl.int32)
    seen = tl.zeros((TILE_ROWS,), tl.int32)
    for start in range(0, BLOCK_SIZE, TILE_ROWS):
        slot = start + tl.arange(0, TILE_ROWS)
        pair, real = load_pairs(sorted_pairs, row_mask, block, slot, pairs, TOP_K, BLOCK_SIZE)
        row = (pair // PAIRS_PER_ROW).to(tl.int64)
        values = tl.load(
            x + row[:, None] * row_stride + columns[None, :] * column_stride,
            mask=real[:, None] & inside[None, :],
            other=0.0,
        ).to(tl.float32)
        total += tl.sum(values * values, 0)
        if weighted_squares is not None:
            weight = tl.load(topk_weights + pair, mask=real, other=0.0).to(tl.float32)
            weighted += tl.sum(values * values * (weight * weight)[:, None], 0)
        largest = tl.maximum(largest, tl.max(magnitudes(values), 0))
        seen += real.to(tl.int32)
    count = tl.sum(seen, 0)
    if count > 0:  # a padding row of NaN may be routed to an expert that does not exist
        places = expert * width + columns
        if squares is not None:
            add_to(squares + places, total, inside)
        if weighted_squares is not None:
            add_to(weighted_squares + places, weighted, inside)
        if maxima is not None:
            raise_to(maxima + places, largest, inside)
        if tl.program_id(1) == 0:
            tl.atomic_add(counts + expert, count.to(tl.int64), sem="relaxed")


def expert_column_totals_triton(
    x: Tensor,
    routing: Routing,
    row_mask: Tensor,
    counts: Tensor,
    squares: Tensor | None = None,
    weighted_squares: Tensor | None = None,
    maxima: Tensor | None = None,
) -> None:
    pairs, width = routing.topk_ids.numel(), x.shape[1]
    # One warp a tile: on an H200, summing a tile's rows across warps takes four times as long.
    tile_rows, tile_columns = (routing.block_size, 128) if routing.block_size <= 32 else (4, 256)
    # Blocks vary fastest, so the top-k reads of one slab of columns meet in the L2 cache.
    grid = (len(routing.block_experts), triton.cdiv(width, tile_columns))
    _expert_column_totals_kernel[grid](
        x,
        routing.topk_weights,
        routing.sorted_pairs,
        routing.block_experts,
        routing.padded_pairs,
        row_mask,
        counts,
        squares,
        weighted_squares,
        maxima,
        pairs,
        width,
        *x.stride(),
        TOP_K=routing.topk_ids.shape[1],
        PAIRS_PER_ROW=pairs // len(x),
        BLOCK_SIZE=routing.block_size,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        num_warps=1,
    )


def expert_column_totals_torch(
    x: Tensor,
    routing: Routing,
    row_mask: Tensor,
    counts: Tensor,
    squares: Tensor | None = None,
    weighted_squares: Tensor | None = None,
    maxima: Tensor | None = None,
) -> None:
    tokens, top_k = routing.topk_ids.shape
    real, ids = real_pairs(routing.topk_ids, row_mask)
    inputs = x.reshape(tokens, -1, x.shape[1]).expand(-1, top_k, -1)
    weights = torch.where(real, routing.topk_weights, 0).double().square_()
    for choice, experts in enumerate(ids.T):
        sizes = torch.where(real[:, choice, None], inputs[:, choice], 0).float().abs_()
        squared = sizes.double().square_()
        counts.index_add_(0, experts, real[:, choice].long())
        if squares is not None:
            squares.index_add_(0, experts, squared)
        if weighted_squares is not None:
            weighted_squares.index_add_(0, experts, squared * weights[:, choice, None])
        if maxima is not None:
            maxima.scatter_reduce_(0, experts[:, None].expand_as(sizes), sizes, "amax")
