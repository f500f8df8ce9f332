"""Per domain and expert, finish what the GEMM's epilogue began.

Updates counts, and those of saliency (the sum of routing weight times output norm) and maxima
that are given. All are [domains, experts]. `summed` has arguments for a `choice_sum` that shares
the launch, and `paired` those for `pair_totals`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_calib.kernels import choice_sum
from vllm_calib.kernels.choice_sum import choice_sum_kernel
from vllm_calib.kernels.columns import magnitudes
from vllm_calib.kernels.early_launch import await_inputs, early_launch
from vllm_calib.kernels.expert_epilogue import Epilogue
from vllm_calib.kernels.grids import power_of_2, tiles_in
from vllm_calib.kernels.pair_totals import TOKENS, Pairs, pair_totals_kernel, pair_totals_torch
from vllm_calib.kernels.routing import Routing, load_pairs, real_pairs


@triton.jit(do_not_specialize=["pairs", "blocks", "pair_programs"])
def _output_totals_kernel(  # type: ignore[no-untyped-def]
    partial_squares,
    partial_maxima,
    topk_weights,
    sorted_pairs,
    block_experts,
    padded_pairs,
    row_mask,
    domains,
    counts,
    saliency,
    maxima,
    products,
    sums,
    addresses,
    pair_squares,
    partners,
    topk_ids,
    pair_programs,
    pair_tiles,
    all_experts,
    pairs,
    blocks,
    experts,
    tiles,
    width,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILES: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
):
    await_inputs(EARLY)
    block = tl.program_id(0)
    if block >= blocks + pair_programs:
        choice_sum_kernel(products, sums, width, TOP_K, TILE_COLUMNS)
        return
    if block >= blocks:
        if addresses is not None:
            pair_totals_kernel(
                block - blocks,
                addresses,
                pair_squares,
                partners,
                topk_ids,
                topk_weights,
                row_mask,
                domains,
                pairs,
                pair_tiles,
                experts,
                all_experts,
                TOP_K,
                CHOICES,
                TILES,
                TOKENS,
            )
        return
    if block * BLOCK_SIZE >= tl.load(padded_pairs):
        return
    expert = tl.load(block_experts + block)
    if expert < 0:
        return
    slot = tl.arange(0, BLOCK_SIZE)
    pair, real = load_pairs(sorted_pairs, row_mask, block, slot, pairs, TOP_K, BLOCK_SIZE)
    groups = tl.load(domains + pair // TOP_K, mask=real, other=-1)
    tile = tl.arange(0, TILES)[None, :]
    partials, present = tile * pairs + pair[:, None], real[:, None] & (tile < tiles)

    norm = tl.sqrt_rn(tl.sum(tl.load(partial_squares + partials, mask=present, other=0.0), 1))
    weighted = norm * tl.load(topk_weights + pair, mask=real, other=0.0).to(tl.float32)
    if maxima is not None:
        largest = tl.max(tl.load(partial_maxima + partials, mask=present, other=0.0), 1)
        largest = magnitudes(tl.where(norm == norm, largest, norm))  # the epilogue's max drops NaN

    group = tl.max(groups, 0)
    while group >= 0:
        member = groups == group
        place = group * experts + expert
        tl.atomic_add(counts + place, tl.sum(member.to(tl.int64), 0), sem="relaxed")
        if saliency is not None:
            total = tl.sum(tl.where(member, weighted, 0.0), 0)
            tl.atomic_add(saliency + place, total.to(tl.float64), sem="relaxed")
        if maxima is not None:
            bits = maxima.to(tl.pointer_type(tl.int32))
            tl.atomic_max(bits + place, tl.max(tl.where(member, largest, 0), 0), sem="relaxed")
        group = tl.max(tl.where(groups < group, groups, -1), 0)


def output_totals_triton(
    epilogue: Epilogue,
    routing: Routing,
    row_mask: Tensor,
    domains: Tensor,
    summed: tuple[Tensor, Tensor],
    counts: Tensor,
    saliency: Tensor | None = None,
    maxima: Tensor | None = None,
    paired: Pairs | None = None,
) -> None:
    assert epilogue.partial_squares is not None
    (tiles, pairs), blocks = epilogue.partial_squares.shape, len(routing.block_experts)
    programs = 0
    further: tuple[object, ...] = None, None, None, None, 0, 0, 0
    if paired is not None:
        (sums, _, addresses), squares, partners = paired
        assert partners.is_contiguous() and routing.topk_ids.is_contiguous()
        programs = tiles_in(len(partners), TOKENS)
        further = (
            addresses,
            squares,
            partners,
            routing.topk_ids,
            programs,
            len(squares),
            sums.shape[2],
        )
    _output_totals_kernel[(blocks + programs + choice_sum.programs(*summed),)](
        epilogue.partial_squares,
        epilogue.partial_maxima,
        routing.topk_weights,
        routing.sorted_pairs,
        routing.block_experts,
        routing.padded_pairs,
        row_mask,
        domains,
        counts,
        saliency,
        maxima,
        *summed,
        *further,
        pairs,
        blocks,
        counts.shape[1],
        tiles,
        summed[1].shape[1],
        TOP_K=routing.topk_ids.shape[1],
        BLOCK_SIZE=routing.block_size,
        TILES=power_of_2(tiles),
        TILE_COLUMNS=choice_sum.TILE_COLUMNS,
        CHOICES=power_of_2(routing.topk_ids.shape[1]),
        TOKENS=TOKENS,
        **early_launch(counts),
    )


def output_totals_torch(
    epilogue: Epilogue,
    routing: Routing,
    row_mask: Tensor,
    domains: Tensor,
    summed: tuple[Tensor, Tensor],
    counts: Tensor,
    saliency: Tensor | None = None,
    maxima: Tensor | None = None,
    paired: Pairs | None = None,
) -> None:
    choice_sum.choice_sum_torch(*summed)
    if paired is not None:
        pair_totals_torch(paired, routing, row_mask, domains)
    real, experts = real_pairs(routing.topk_ids, row_mask)
    groups = torch.where(real, domains[: len(real), None], 0)
    real, places = real.flatten(), (groups * counts.shape[1] + experts).flatten()
    counts.view(-1).index_add_(0, places, real.long())
    if saliency is not None:
        assert epilogue.partial_squares is not None
        weighted = epilogue.partial_squares.double().sum(0).sqrt() * routing.topk_weights.flatten()
        saliency.view(-1).index_add_(0, places, torch.where(real, weighted, 0))
    if maxima is not None:
        assert epilogue.partial_maxima is not None
        largest = torch.where(real, epilogue.partial_maxima.amax(0), 0)
        maxima.view(-1).scatter_reduce_(0, places, largest, "amax")
