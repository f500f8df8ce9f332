"""GPTQ for a batch of matrices. See docs/shrink/compressing.md.

With the inputs' covariance H = (I + M) D (I + M)ᵀ, and M strictly upper triangular, input k rounds
W + Mᵀ (W - Q), and its error costs D[k]. That takes one Cholesky factorization and no inverse.
Weights are float32, as [matrix, input, output].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_calib.compression.grids import Grid, Rounded
from vllm_calib.kernels import round_block, scale_search

DAMPING = 0.01
"""Of a typical variance. The width over the tokens is added, which is the sample's own noise."""
LEAST_TYPICAL = 0.1
"""Of the mean variance. Above that the median is typical, since a few inputs may dwarf the rest."""
FACTORED_ALONE = 4096
"""From this width, cuSOLVER is faster on one matrix at a time: twice, at 7,168 on an H100."""


class Solved(NamedTuple):
    rounded: Rounded
    losses: Tensor
    """[matrix, 3]: the squared error of the outputs, that of plain rounding, and their own size."""
    plain_rows: Tensor
    """How many of each matrix's outputs plain rounding did better on."""
    is_singular: Tensor


def solve(
    weights: Tensor,
    covariances: Tensor,
    tokens: Tensor,
    grid: Grid,
    method: str,
    weighted: Tensor | None = None,
) -> Solved:
    """`covariances` are sums of x xᵀ over each matrix's `tokens`.

    GPTQ follows `weighted` ones, if given. Losses are always those of the plain ones.
    """
    plain = grid.nearest(weights)
    size, plain_loss = _loss(weights, covariances), _loss(weights - plain.weights(), covariances)
    rounded, loss, is_singular = plain, plain_loss, torch.zeros_like(tokens, dtype=torch.bool)
    is_worse = torch.zeros_like(loss, dtype=torch.bool)
    if method == "gptq":
        followed = covariances if weighted is None else weighted
        order, feedback, costs, is_singular = _factored(followed, tokens)
        solved = _rounded(weights * plain.global_scales, order, feedback, costs, grid)
        del feedback
        rounded = Rounded(*solved, plain.global_scales)
        loss = _loss(weights - rounded.weights(), covariances)
        is_worse = ~(loss <= plain_loss)
        loss = torch.where(is_worse, plain_loss, loss)
        for ours, theirs in zip(rounded[:2], plain[:2], strict=True):
            torch.where(is_worse[:, None], theirs, ours, out=ours)
    losses = torch.stack([loss, plain_loss, size], 1).double().sum(2)
    return Solved(rounded, losses, is_worse.sum(1), is_singular)


def _loss(errors: Tensor, covariances: Tensor) -> Tensor:
    """For each output."""
    return (covariances @ errors).mul_(errors).sum(1)


def _factored(covariances: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The order of the inputs, largest variance first, and in that order M and D.

    Without tokens the covariance counts as the identity, and if it has no factor, as its diagonal.
    """
    variances = covariances.diagonal(dim1=1, dim2=2)
    typical = variances.median(1).values.clamp(min=LEAST_TYPICAL * variances.mean(1))
    order = variances.argsort(dim=1, descending=True, stable=True)
    rising, each = order.flip(1), torch.arange(len(order), device=order.device)[:, None]
    damped = covariances[each, rising].gather(2, rising[:, None].expand_as(covariances))
    damped /= torch.where(typical > 0, typical, 1)[:, None, None]
    diagonal = damped.diagonal(dim1=1, dim2=2)
    diagonal += DAMPING + order.shape[1] / tokens.clamp(min=1)[:, None]
    lower, faults = _cholesky(damped)
    is_singular = (faults != 0) | ~lower.diagonal(dim1=1, dim2=2).isfinite().all(1)
    for index in is_singular.nonzero().flatten().tolist():
        lower[index] = torch.diag(diagonal[index].sqrt())
    del damped, diagonal
    upper = lower.flip(1, 2).contiguous()
    roots = upper.diagonal(dim1=1, dim2=2).clone()
    return order, upper.div_(roots[:, None]), roots.square(), is_singular


def _cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    if matrices.shape[1] < FACTORED_ALONE:
        return torch.linalg.cholesky_ex(matrices)
    lower = torch.empty_like(matrices).mT  # by columns, or each would be copied
    faults = matrices.new_empty(len(matrices), dtype=torch.int32)
    for matrix, *results in zip(matrices, lower, faults, strict=True):
        torch.linalg.cholesky_ex(matrix, out=results)
    return lower, faults


def _rounded(
    weights: Tensor, order: Tensor, feedback: Tensor, costs: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Levels and scales. Groups keep their own inputs, so the file needs no order."""
    search, block = scale_search.scale_search_torch, round_block.round_block_torch
    if weights.is_cuda:
        search, block = scale_search.scale_search_triton, round_block.round_block_triton
    groups, tried = grid.grouped(weights), grid.scales(weights, searched=True)
    scales = tried[:, :, 0].contiguous()
    if tried.shape[2] > 1:
        importance = grid.grouped(torch.empty_like(costs).scatter_(1, order, costs))
        flat, worth, tried = (x.flatten(0, 1).contiguous() for x in (groups, importance, tried))
        scales = search(flat, worth, tried, grid.number_format).view_as(scales)

    each = torch.arange(len(order), device=order.device)[:, None]
    bases, steps = weights[each, order], scales[each, order // groups.shape[2]]
    bases, steps = bases.contiguous(), steps.contiguous()
    levels, errors = torch.empty_like(bases), torch.empty_like(bases)
    for start in range(0, order.shape[1], round_block.INPUTS):
        some = slice(start, start + round_block.INPUTS)
        targets = torch.baddbmm(bases[:, some], feedback[:, :start, some].mT, errors[:, :start])
        given = targets, bases[:, some], steps[:, some], feedback[:, some, some]
        block(*given, levels[:, some], errors[:, some], grid.number_format)
    errors[each, order] = levels  # its memory is free now
    return errors, scales
