"""Per domain and pair of experts, count shared tokens and add up their saliencies' products.

Its programs run within `output_totals`. An expert's pair with itself counts too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels.routing import Routing, real_pairs

TOKENS = 4
"""Of each program."""


class PairTotals(NamedTuple):
    sums: Tensor
    counts: Tensor
    """Both are [domain, own expert, any expert]."""
    addresses: Tensor
    """Theirs, on the device, so that they can move under a CUDA graph."""


class Pairs(NamedTuple):
    totals: PairTotals
    squares: Tensor
    """[tile, pair]: parts of each output's squared norm, for other workers' experts too."""
    partners: Tensor
    """As topk_ids, but with every expert's number in the model."""


@triton.jit
def pair_totals_kernel(  # type: ignore[no-untyped-def]
    program,
    addresses,
    squares,
    partners,
    topk_ids,
    topk_weights,
    row_mask,
    domains,
    pairs,
    tiles,
    experts,
    all_experts,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    TILES: tl.constexpr,
    TOKENS: tl.constexpr,
):
    token, choice = program * TOKENS + tl.arange(0, TOKENS), tl.arange(0, CHOICES)[None, :]
    is_real = tl.load(row_mask + token, mask=token * TOP_K < pairs, other=0) != 0
    pair, present = token[:, None] * TOP_K + choice, is_real[:, None] & (choice < TOP_K)
    tile = tl.arange(0, TILES)[None, None, :]
    parts = tl.load(
        squares + tile * pairs + pair[:, :, None],
        mask=present[:, :, None] & (tile < tiles),
        other=0.0,
    )
    weights = tl.load(topk_weights + pair, mask=present, other=0.0).to(tl.float32)
    saliency = (tl.sqrt_rn(tl.sum(parts, 2)) * weights).to(tl.float64)
    own = tl.load(topk_ids + pair, mask=present, other=-1).to(tl.int32)
    other = tl.load(partners + pair, mask=present, other=-1).to(tl.int32)
    row = tl.load(domains + token, mask=is_real, other=0)[:, None] * experts + own
    place = row[:, :, None] * all_experts + other[:, None, :]
    both = (own[:, :, None] >= 0) & (other[:, None, :] >= 0)
    sums = tl.load(addresses).to(tl.pointer_type(tl.float64))
    counts = tl.load(addresses + 1).to(tl.pointer_type(tl.int64))
    products = saliency[:, :, None] * saliency[:, None, :]
    tl.atomic_add(sums + place, products, mask=both, sem="relaxed")
    tl.atomic_add(counts + place, both.to(tl.int64), mask=both, sem="relaxed")


def pair_totals_torch(pairs: Pairs, routing: Routing, row_mask: Tensor, domains: Tensor) -> None:
    (sums, counts, _), (real, own) = pairs.totals, real_pairs(routing.topk_ids, row_mask)
    saliency = pairs.squares.double().sum(0).sqrt().view_as(own) * routing.topk_weights
    row = domains[: len(own), None].long() * sums.shape[1] + own
    both = real[:, :, None] & (pairs.partners[:, None] >= 0)
    places = (row[:, :, None] * sums.shape[2] + pairs.partners[:, None])[both]
    sums.view(-1).index_add_(0, places, (saliency[:, :, None] * saliency[:, None])[both])
    counts.view(-1).index_add_(0, places, torch.ones_like(places))
