"""Add the squares of a matrix's real rows to a sum per column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# On an H200 this tile takes a quarter less time than 16 x 256, in prefill and in decode.
TILE_ROWS = 32
TILE_COLUMNS = 128


@triton.jit(do_not_specialize=["rows"])
def _square_sum_kernel(  # type: ignore[no-untyped-def]
    x,
    row_mask,
    sums,
    counts,
    rows,
    width,
    row_stride,
    column_stride,
    TILES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    squares = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    seen = tl.zeros((TILE_ROWS,), tl.int32)
    for tile in tl.static_range(TILES):
        row = (tl.program_id(0) * TILES + tile) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        real = tl.load(row_mask + row, mask=row < rows, other=0) != 0
        # Padding may hold NaN, so it is never loaded.
        values = tl.load(
            x + row[:, None].to(tl.int64) * row_stride + columns[None, :] * column_stride,
            mask=real[:, None] & (columns < width)[None, :],
            other=0.0,
        ).to(tl.float32)
        squares += values * values
        seen += real.to(tl.int32)
    # float32 spans one program's rows only. The long sum is in float64.
    total = tl.sum(squares, 0).to(tl.float64)
    tl.atomic_add(sums + columns, total, mask=columns < width, sem="relaxed")
    if tl.program_id(1) == 0:
        tl.atomic_add(counts, tl.sum(seen, 0).to(tl.int64), sem="relaxed")


def square_sum_triton(x: Tensor, row_mask: Tensor, sums: Tensor, counts: Tensor) -> None:
    rows, width = x.shape
    tiles = 2 if rows <= 1024 else 8  # small batches need many programs, large ones few atomics
    grid = (triton.cdiv(rows, tiles * TILE_ROWS), triton.cdiv(width, TILE_COLUMNS))
    _square_sum_kernel[grid](
        x, row_mask, sums, counts, rows, width, *x.stride(), tiles, TILE_ROWS, TILE_COLUMNS
    )


def square_sum_torch(x: Tensor, row_mask: Tensor, sums: Tensor, counts: Tensor) -> None:
    real = row_mask[: len(x)]
    sums += torch.where(real[:, None], x, 0).double().square_().sum(0)
    counts += real.sum()


# An opaque op: torch.compile keeps the call in its graph, and CUDA graphs replay the kernel.
_library = torch.library.Library("vllm_calib", "FRAGMENT")
_library.define("square_sum(Tensor x, Tensor row_mask, Tensor(a!) sums, Tensor(b!) counts) -> ()")
_library.impl("square_sum", square_sum_triton, "CUDA")
_library.impl("square_sum", square_sum_torch, "CPU")
torch.library.register_fake("vllm_calib::square_sum", lambda *_: None, lib=_library)


def square_sum(x: Tensor, row_mask: Tensor, sums: Tensor, counts: Tensor) -> None:
    """Update sums [1, width] and counts [1] from the rows of x that row_mask marks."""
    torch.ops.vllm_calib.square_sum(x, row_mask, sums, counts)
