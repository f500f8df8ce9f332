"""Keep, for each expert, the tokens with the smallest keys.

Updates keys [experts, capacity] and counts [experts]. Returns, for each pair, the flat index of
the slot that it has won, or -1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.config.defaults import EMPTY_KEY
from vllm_calib.kernels.grids import power_of_2

TILE_PAIRS = 2048


@triton.jit(do_not_specialize=["pairs"])
def _draw_samples_kernel(  # type: ignore[no-untyped-def]
    topk_ids,
    row_mask,
    row_keys,
    keys,
    counts,
    won,
    pairs,
    capacity,
    EMPTY: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
):
    expert = tl.program_id(0)
    slot = tl.arange(0, SLOTS)
    held = tl.load(keys + expert * capacity + slot, mask=slot < capacity, other=-1)
    holders = tl.full((SLOTS,), -1, tl.int32)
    worst = tl.max(held, 0)
    seen = tl.zeros((TILE_PAIRS,), tl.int32)
    for start in range(0, pairs, TILE_PAIRS):
        pair = start + tl.arange(0, TILE_PAIRS)
        mine = (pair < pairs) & (tl.load(topk_ids + pair, mask=pair < pairs, other=0) == expert)
        mine &= tl.load(row_mask + pair // TOP_K, mask=mine, other=0) != 0
        seen += mine.to(tl.int32)
        offered = tl.load(row_keys + pair // TOP_K, mask=mine, other=EMPTY)
        best = tl.min(offered, 0)
        while best < worst:
            winner = tl.min(tl.where(offered == best, pair, pairs), 0)
            evicted = slot == tl.min(tl.where(held == worst, slot, SLOTS), 0)
            held = tl.where(evicted, best, held)
            holders = tl.where(evicted, winner, holders)
            offered = tl.where(pair == winner, EMPTY, offered)
            best, worst = tl.min(offered, 0), tl.max(held, 0)
    tl.store(keys + expert * capacity + slot, held, mask=holders >= 0)
    tl.store(won + holders, expert * capacity + slot, mask=holders >= 0)
    tl.atomic_add(counts + expert, tl.sum(seen, 0).to(tl.int64), sem="relaxed")


def draw_samples_triton(
    topk_ids: Tensor, row_mask: Tensor, row_keys: Tensor, keys: Tensor, counts: Tensor
) -> Tensor:
    experts, capacity = keys.shape
    won = topk_ids.new_full((topk_ids.numel(),), -1, dtype=torch.int32)
    _draw_samples_kernel[(experts,)](
        topk_ids,
        row_mask,
        row_keys,
        keys,
        counts,
        won,
        len(won),
        capacity,
        EMPTY=EMPTY_KEY,
        TOP_K=topk_ids.shape[1],
        SLOTS=power_of_2(capacity),
        TILE_PAIRS=TILE_PAIRS,
        num_warps=8,
    )
    return won


def draw_samples_torch(
    topk_ids: Tensor, row_mask: Tensor, row_keys: Tensor, keys: Tensor, counts: Tensor
) -> Tensor:
    (tokens, top_k), capacity = topk_ids.shape, keys.shape[1]
    experts = torch.where(row_mask[:tokens, None], topk_ids, -1).flatten()
    won = torch.full_like(experts, -1, dtype=torch.int32)
    for expert in experts[experts >= 0].unique().tolist():
        pairs = (experts == expert).nonzero().flatten()
        offered = row_keys[pairs // top_k]
        losers = torch.cat([keys[expert], offered]).argsort(stable=True)[capacity:]
        winners = torch.ones_like(pairs, dtype=torch.bool)
        winners[losers[losers >= capacity] - capacity] = False
        slots = losers[losers < capacity]
        keys[expert, slots] = offered[winners]
        won[pairs[winners]] = (expert * capacity + slots).int()
        counts[expert] += len(pairs)
    return won
