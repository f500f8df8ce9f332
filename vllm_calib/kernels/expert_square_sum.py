"""Add the squares of each expert's real rows to a sum per expert and column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels.routing import Routing

# On an H200, 512 columns take a third less time than 256 in decode, and a sixth less in prefill.
TILE_ROWS = 16
TILE_COLUMNS = 512


@triton.jit(do_not_specialize=["pairs"])
def _expert_square_sum_kernel(  # type: ignore[no-untyped-def]
    x,
    sorted_pairs,
    block_experts,
    padded_pairs,
    row_mask,
    sums,
    counts,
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
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    squares = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    seen = tl.zeros((TILE_ROWS,), tl.int32)
    for start in tl.static_range(0, BLOCK_SIZE, TILE_ROWS):
        slot = start + tl.arange(0, TILE_ROWS)
        if sorted_pairs is None:
            pair = tl.where(slot == 0, block, pairs)
        else:
            pair = tl.load(
                sorted_pairs + block * BLOCK_SIZE + slot, mask=slot < BLOCK_SIZE, other=pairs
            )
        real = tl.load(row_mask + pair // TOP_K, mask=pair < pairs, other=0) != 0
        row = (pair // PAIRS_PER_ROW).to(tl.int64)
        values = tl.load(
            x + row[:, None] * row_stride + columns[None, :] * column_stride,
            mask=real[:, None] & (columns < width)[None, :],
            other=0.0,
        ).to(tl.float32)
        squares += values * values
        seen += real.to(tl.int32)
    count = tl.sum(seen, 0)
    if count > 0:  # a padding row of NaN may be routed to an expert that does not exist
        expert = tl.load(block_experts + block).to(tl.int64)
        total = tl.sum(squares, 0).to(tl.float64)
        tl.atomic_add(sums + expert * width + columns, total, mask=columns < width, sem="relaxed")
        if tl.program_id(1) == 0:
            tl.atomic_add(counts + expert, count.to(tl.int64), sem="relaxed")


def expert_square_sum_triton(
    x: Tensor, routing: Routing, row_mask: Tensor, sums: Tensor, counts: Tensor
) -> None:
    pairs, width = routing.topk_ids.numel(), x.shape[1]
    # Blocks vary fastest, so the top-k reads of one slab of columns meet in the L2 cache.
    grid = (len(routing.block_experts), triton.cdiv(width, TILE_COLUMNS))
    _expert_square_sum_kernel[grid](
        x,
        routing.sorted_pairs,
        routing.block_experts,
        routing.padded_pairs,
        row_mask,
        sums,
        counts,
        pairs,
        width,
        *x.stride(),
        TOP_K=routing.topk_ids.shape[1],
        PAIRS_PER_ROW=pairs // len(x),
        BLOCK_SIZE=routing.block_size,
        TILE_ROWS=TILE_ROWS,
        TILE_COLUMNS=TILE_COLUMNS,
    )


def expert_square_sum_torch(
    x: Tensor, routing: Routing, row_mask: Tensor, sums: Tensor, counts: Tensor
) -> None:
    tokens, top_k = routing.topk_ids.shape
    real = row_mask[:tokens]
    squares = torch.where(real[:, None, None], x.reshape(tokens, -1, x.shape[1]), 0)
    squares = squares.double().square_().expand(-1, top_k, -1)
    for choice in range(top_k):
        experts = torch.where(real, routing.topk_ids[:, choice], 0).long()
        sums.index_add_(0, experts, squares[:, choice])
        counts.index_add_(0, experts, real.long())


def expert_square_sum(
    x: Tensor, routing: Routing, row_mask: Tensor, sums: Tensor, counts: Tensor
) -> None:
    """Update sums [experts, width] and counts [experts]. x has a row per token, or per pair.

    It runs inside vLLM's opaque MoE op, so it needs no op of its own.
    """
    implementation = expert_square_sum_triton if x.is_cuda else expert_square_sum_torch
    implementation(x, routing, row_mask, sums, counts)
