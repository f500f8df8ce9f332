"""GPTQ for a batch of matrices: round one input's weights at a time, and pass the error on.

The Hessian is the sum of x xᵀ over a matrix's inputs x. Write it as H = (I + M) D (I + M)ᵀ, with M
strictly upper triangular. Then input k rounds W + Mᵀ (W - Q), and its error costs D[k]. That takes
one Cholesky factorization and no inverse, and every format can use the same factors.

Weights are float32, as [matrix, input, output]. See docs/shrink/compressing.md.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from vllm_calib.kernels.solver.round_block import INPUTS as BLOCK_INPUTS
from vllm_calib.kernels.solver.round_block import round_block_torch, round_block_triton
from vllm_calib.kernels.solver.scale_search import scale_search_torch, scale_search_triton
from vllm_calib.quantization.formats.base import Format, Rounded
from vllm_calib.quantization.formats.ggml import RoundedBlocks
from vllm_calib.quantization.hessians import output_squares

DAMPING = 0.01
"""Added to the diagonal, as a share of a typical variance. The width over the tokens is added too,
which is the noise of a sample of that size."""
LEAST_TYPICAL = 0.1
"""The typical variance is the median, since a few inputs may dwarf the rest. It is at least this
share of the mean."""
MOST_SHRINKAGE = 1.25
FACTORED_ALONE = 4096
"""From this width, cuSOLVER is faster on one matrix at a time: twice, at 7,168 on an H100."""


class Factors(NamedTuple):
    """A batch of Hessians, factored."""

    order: Tensor
    """The inputs in the order of rounding, largest variance first."""
    feedback: Tensor
    """M, in that order."""
    costs: Tensor
    """The diagonal of D, in that order."""
    is_singular: Tensor
    """Whether a Hessian had no factor, so that only its diagonal is used."""


AnyRounded = TypeVar("AnyRounded", Rounded, RoundedBlocks)


@dataclass(frozen=True)
class Solved(Generic[AnyRounded]):
    rounded: AnyRounded
    losses: Tensor
    """[matrix, 3]: the outputs' squared error, that of round-to-nearest, and their own square."""
    nearest_rows: Tensor
    """How many of each matrix's outputs keep round-to-nearest, which did better on them."""


def solve(
    weights: Tensor, hessians: Tensor, factors: Factors | None, format: Format
) -> Solved[Rounded]:
    """Quantize by GPTQ, or without `factors` by round-to-nearest. `hessians` give the losses."""
    nearest, rounded = format.round_to_nearest(weights), None
    if factors is not None:
        scaled = weights * nearest.global_scales
        scales = _search_scales(scaled, factors, format)
        levels = _round_with_feedback(scaled, scales, factors, format)
        del scaled
        rounded = Rounded(levels, scales, nearest.global_scales)
    return keep_better_rows(weights, hessians, rounded, nearest)


def regrowth(weights: Tensor, rounded: Tensor) -> Tensor:
    """Give the factor for each output, as [matrix, 1, output], that undoes half its shrinkage.

    The rounding with the least error shrinks a row. Noise averages out over a token's experts, but
    all of them shrink alike, and in each of their three matrices. To undo all of it is too much,
    since GPTQ has made up for a part on the inputs that are common.
    """
    ratios = weights.square().sum(1, keepdim=True) / (weights * rounded).sum(1, keepdim=True)
    return ratios.nan_to_num_(1).clamp_(1 / MOST_SHRINKAGE, MOST_SHRINKAGE).sqrt_()


def keep_better_rows(
    weights: Tensor, hessians: Tensor, rounded: AnyRounded | None, nearest: AnyRounded
) -> Solved[AnyRounded]:
    """Measure both results, and give `rounded` the outputs on which `nearest` does better."""
    square = output_squares(weights, hessians)
    loss = nearest_loss = output_squares(weights - nearest.dequantize(), hessians)
    is_worse = torch.zeros_like(loss, dtype=torch.bool)
    if rounded is not None:
        loss = output_squares(weights - rounded.dequantize(), hessians)
        is_worse = ~(loss <= nearest_loss)
        loss = torch.where(is_worse, nearest_loss, loss)
        for ours, plain in zip(rounded, nearest, strict=True):
            if ours is not plain:
                where = is_worse.view(len(ours), *[1] * (ours.dim() - 2), -1)
                torch.where(where, plain, ours, out=ours)
    losses = torch.stack([loss, nearest_loss, square], 1).double().sum(2)
    return Solved(rounded or nearest, losses, is_worse.sum(1))


def factor(hessians: Tensor, tokens: Tensor) -> Factors:
    """Damp and factor Hessians of so many `tokens` each. One of none counts as the identity."""
    order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    lower, is_singular = cholesky_or_diagonal(damp(hessians, tokens, order.flip(1)))
    upper = lower.flip(1, 2)
    roots = upper.diagonal(dim1=1, dim2=2)
    feedback = torch.div(upper, roots[:, None], out=upper.new_empty(upper.shape))
    return Factors(order, feedback, roots.square(), is_singular)


def damp(
    hessians: Tensor, tokens: Tensor, order: Tensor, extra: float = 0, trust: float = 1
) -> Tensor:
    """Copy Hessians in this order, over their typical variance, and damp them.

    What lies off the diagonal is multiplied by `trust`.
    """
    damped = _rows_of(hessians, order).gather(2, order[:, None].expand_as(hessians))
    diagonal = damped.diagonal(dim1=1, dim2=2)
    typical = typical_variance(diagonal)[:, None]
    variances = diagonal / typical + (
        DAMPING + extra + order.shape[1] / tokens.clamp(min=1)[:, None]
    )
    damped *= (trust / typical)[:, None]
    diagonal.copy_(variances)
    return damped


def cholesky_or_diagonal(damped: Tensor) -> tuple[Tensor, Tensor]:
    """Find lower triangular factors. A matrix that has none is marked, and cut to its diagonal."""
    lower, faults = _cholesky(damped)
    is_singular = (faults != 0) | ~lower.diagonal(dim1=1, dim2=2).isfinite().all(1)
    for index in is_singular.nonzero().flatten().tolist():
        damped[index] = torch.diag(damped[index].diagonal())
        lower[index] = damped[index].sqrt()
    return lower, is_singular


def typical_variance(variances: Tensor) -> Tensor:
    """Find the variance that the damping of each matrix is a share of. It is never 0."""
    typical = variances.median(1).values.clamp(min=LEAST_TYPICAL * variances.mean(1))
    return torch.where(typical > 0, typical, 1)


def _rows_of(matrices: Tensor, rows: Tensor) -> Tensor:
    """Copy these rows of each matrix. With a single index, a GPU does that twice as fast."""
    firsts = matrices.shape[1] * torch.arange(len(rows), device=rows.device)[:, None]
    return (
        matrices.flatten(0, 1).index_select(0, (firsts + rows).flatten()).unflatten(0, rows.shape)
    )


def _cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    if matrices.shape[1] < FACTORED_ALONE:
        return torch.linalg.cholesky_ex(matrices)
    lower = torch.empty_like(matrices).mT  # by columns, or each would be copied
    faults = matrices.new_empty(len(matrices), dtype=torch.int32)
    for matrix, *results in zip(matrices, lower, faults, strict=True):
        torch.linalg.cholesky_ex(matrix, out=results)
    return lower, faults


def _search_scales(weights: Tensor, factors: Factors, format: Format) -> Tensor:
    """Choose each group's scale, weighing each input by what its error costs."""
    candidates = format.candidate_scales(weights, search=True)
    first = candidates[:, :, 0].contiguous()
    if candidates.shape[2] == 1:
        return first
    costs = torch.empty_like(factors.costs).scatter_(1, factors.order, factors.costs)
    by_group = format.grouped(weights), format.grouped(costs), candidates
    groups, importance, candidates = (x.flatten(0, 1).contiguous() for x in by_group)
    search = scale_search_triton if weights.is_cuda else scale_search_torch
    return search(groups, importance, candidates, format.number_format).view_as(first)


def _round_with_feedback(
    weights: Tensor, scales: Tensor, factors: Factors, format: Format
) -> Tensor:
    """Choose the levels. Each group keeps its own inputs, so the file needs no index."""
    order, feedback = factors.order, factors.feedback
    round_block = round_block_triton if weights.is_cuda else round_block_torch
    groups = order // (weights.shape[1] // scales.shape[1])
    bases, steps = _rows_of(weights, order), _rows_of(scales, groups)
    levels, errors = torch.empty_like(bases), torch.empty_like(bases)
    for start in range(0, order.shape[1], BLOCK_INPUTS):
        block = slice(start, start + BLOCK_INPUTS)
        targets = torch.baddbmm(bases[:, block], feedback[:, :start, block].mT, errors[:, :start])
        given = targets, bases[:, block], steps[:, block], feedback[:, block, block]
        round_block(*given, levels[:, block], errors[:, block], format.number_format)
    del bases, steps, errors, given  # their memory is needed
    return _rows_of(levels, order.argsort(1))
