"""Append a step's real rows, and their experts, to a buffer that can move under a CUDA graph.

x has a row per token, or per pair. `place` holds where the buffer starts in `values` and in
`experts`, or -1 twice for nowhere. `filled` holds the tokens that it has already. Without
topk_ids, each token goes to expert 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels.grids import tiles_in

ALIGNMENT = 16
"""A buffer starts at a multiple of this many values, so that stores are vectorized."""

TILE_ROWS = 8
TILE_COLUMNS = 512


@triton.jit(do_not_specialize=["rows"])
def _buffer_rows_kernel(  # type: ignore[no-untyped-def]
    x,
    topk_ids,
    row_mask,
    place,
    filled,
    values,
    experts,
    rows,
    width,
    row_stride,
    column_stride,
    ROWS_PER_TOKEN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    start = tl.load(place)
    if start < 0:
        return
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    real = tl.load(row_mask + row // ROWS_PER_TOKEN, mask=row < rows, other=0) != 0
    target = tl.load(filled) * ROWS_PER_TOKEN + row
    values += start // ALIGNMENT * ALIGNMENT
    for first in range(0, width, TILE_COLUMNS):
        columns = (first + tl.arange(0, TILE_COLUMNS))[None, :]
        wanted = real[:, None] & (columns < width)
        tile = tl.load(x + row[:, None] * row_stride + columns * column_stride, mask=wanted)
        tl.store(values + target[:, None] * width + columns, tile, mask=wanted)
    experts += tl.load(place + 1)
    for choice in tl.static_range(PAIRS_PER_ROW):
        if topk_ids is None:
            expert = tl.zeros((TILE_ROWS,), tl.int32)
        else:
            expert = tl.load(topk_ids + row * PAIRS_PER_ROW + choice, mask=real)
        tl.store(experts + target * PAIRS_PER_ROW + choice, expert, mask=real)


def buffer_rows_triton(
    x: Tensor,
    topk_ids: Tensor | None,
    row_mask: Tensor,
    place: Tensor,
    filled: Tensor,
    values: Tensor,
    experts: Tensor,
) -> None:
    tokens, top_k = (len(x), 1) if topk_ids is None else topk_ids.shape
    _buffer_rows_kernel[(tiles_in(len(x), TILE_ROWS),)](
        x,
        topk_ids,
        row_mask,
        place,
        filled,
        values,
        experts,
        *x.shape,
        *x.stride(),
        ROWS_PER_TOKEN=len(x) // tokens,
        PAIRS_PER_ROW=tokens * top_k // len(x),
        ALIGNMENT=ALIGNMENT,
        TILE_ROWS=TILE_ROWS,
        TILE_COLUMNS=TILE_COLUMNS,
    )


def buffer_rows_torch(
    x: Tensor,
    topk_ids: Tensor | None,
    row_mask: Tensor,
    place: Tensor,
    filled: Tensor,
    values: Tensor,
    experts: Tensor,
) -> None:
    if place[0] < 0:
        return
    if topk_ids is None:
        topk_ids = torch.zeros(len(x), 1, device=x.device)
    real = row_mask[: len(topk_ids)].nonzero().flatten()
    for source, pool, start in zip((x, topk_ids), (values, experts), place.tolist(), strict=True):
        by_token = source.reshape(len(topk_ids), -1)
        size = by_token.shape[1]
        room = (len(pool) - start) // size
        buffer = pool[start : start + room * size].view(room, size)
        buffer[filled + real] = by_token[real].to(pool.dtype)
