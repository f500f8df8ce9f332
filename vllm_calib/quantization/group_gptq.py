"""GPTQ for llama.cpp's types: round a whole group at a time, in two passes.

In each pass a group aims at W + F (W - Q): the weights that best make up for the other groups'
errors. Its scale is searched only then, so it fits the weights as those errors have moved them.
The first pass is GPTQ's, which counts on the later groups to make up for this one. The second
rounds each group again, with all others fixed. Within a group, errors are passed on as in gptq.py.

Weights are float32, as [matrix, input, output]. See docs/reference/gguf-types.md.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_calib.kernels.solver.groups import Groups
from vllm_calib.quantization import gptq
from vllm_calib.quantization.formats.ggml import GgmlFormat, RoundedBlocks

TRUST = 0.6
"""The share of the inputs' correlations that is used. Other kinds of text have other ones."""
EXTRA_DAMPING = 0.3
"""Added to gptq.py's damping, since inputs that the data hardly uses may matter in other text."""
SPAN = 128
"""The inputs that take the other errors in one product, so that those are read less often."""


class Pass(NamedTuple):
    """How a pass moves each group's targets, and how it weighs their errors."""

    feedback: Tensor
    """F, as [matrix, input, other input]. It is 0 within a group."""
    inner_feedback: Tensor
    """[group, matrix, input, earlier input]: the same within each group."""
    costs: Tensor
    """[group, matrix, input]: what each input's squared error costs."""


class GroupFactors(NamedTuple):
    """A batch of Hessians, factored for one size of group and of vector."""

    order: Tensor
    """The inputs in the order of rounding. Those of a group stay together."""
    first: Pass
    second: Pass
    is_singular: Tensor
    """Whether a Hessian had no factor, so that only its diagonal is used."""


def factor(hessians: Tensor, tokens: Tensor, group_size: int, vector_size: int) -> GroupFactors:
    """Damp and factor Hessians of so many `tokens` each."""
    order = _order_of_rounding(hessians.diagonal(dim1=1, dim2=2), group_size, vector_size)
    damped = gptq.damp(hessians, tokens, order.flip(1), EXTRA_DAMPING, TRUST)
    root, is_singular = gptq.cholesky_or_diagonal(damped)
    root = root.mT.flip(1, 2).contiguous()  # lower triangular, and rootᵀ root is the Hessian
    roots = _diagonal_blocks(root, group_size).clone()
    first = _make_pass(root, _invert(roots), roots, vector_size)
    del root
    damped = damped.flip(1, 2)
    blocks = _diagonal_blocks(damped, group_size).double()
    roots = torch.linalg.cholesky_ex(blocks.flip(2, 3)).L.mT.flip(2, 3)
    inverses = _invert(roots)
    second = _make_pass(damped, (inverses @ inverses.mT).float(), roots.float(), vector_size)
    return GroupFactors(order, first, second, is_singular)


def _order_of_rounding(variances: Tensor, group_size: int, vector_size: int) -> Tensor:
    """Sort the groups by variance, largest first, and so too inputs that are rounded alone."""
    by_group = variances.unflatten(1, (-1, group_size))
    groups = by_group.sum(2).argsort(dim=1, descending=True, stable=True)[:, :, None]
    if vector_size > 1:
        inputs = torch.arange(group_size, device=variances.device)
    else:
        inputs = by_group.take_along_dim(groups, 1).argsort(dim=2, descending=True, stable=True)
    return (groups * group_size + inputs).flatten(1)


def _make_pass(matrices: Tensor, inverses: Tensor, roots: Tensor, vector_size: int) -> Pass:
    """Divide each group's rows by their own block. `roots` factor each group's own Hessian."""
    vector_roots = _diagonal_blocks(roots, vector_size)
    by_group = _divide_rows(roots, _invert(vector_roots)), vector_roots.square().sum(-2).flatten(2)
    inner_feedback, costs = (x.transpose(0, 1).contiguous() for x in by_group)
    return Pass(_divide_rows(matrices, inverses), inner_feedback, costs)


def _divide_rows(matrices: Tensor, inverses: Tensor) -> Tensor:
    """Multiply each band of rows by the inverse of its block on the diagonal, and clear that."""
    size = inverses.shape[-1]
    divided = (inverses @ matrices.unflatten(-2, (-1, size))).flatten(-3, -2)
    _diagonal_blocks(divided, size).zero_()
    return divided


def _diagonal_blocks(matrices: Tensor, size: int) -> Tensor:
    """View the blocks on the diagonal, as [..., block, row, column]."""
    blocks = matrices.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
    return blocks.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def _invert(lower: Tensor) -> Tensor:
    if lower.shape[-1] == 1:
        return lower.reciprocal()
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def solve(
    weights: Tensor,
    hessians: Tensor,
    factors: GroupFactors | None,
    format: GgmlFormat,
    are_experts: bool = False,
) -> gptq.Solved[RoundedBlocks]:
    """Quantize by GPTQ, or without `factors` by round-to-nearest. `hessians` give the losses."""
    nearest, rounded = round_without_feedback(weights, None, format), None
    if factors is not None:
        rounded = round_with_feedback(weights, nearest.units, factors, format)
        if are_experts:
            rounded = format.enlarged(rounded, gptq.regrowth(weights, rounded.dequantize()))
    return gptq.keep_better_rows(weights, hessians, rounded, nearest)


def round_without_feedback(
    weights: Tensor, costs: Tensor | None, format: GgmlFormat
) -> RoundedBlocks:
    """Round to the nearest levels. With each input's `costs`, search the scales for them."""
    size, units, search = format.group_size, format.choose_units(weights), costs is not None
    costs = weights.new_ones(weights.shape[:2]) if costs is None else costs.contiguous()
    groups = Groups(
        targets=weights.view(-1, size, weights.shape[2]),
        costs=costs.view(-1, size),
        feedback=None,
        units=units.repeat_interleave(format.block_weights // size, 1).flatten(0, 1),
    )
    levels, multiples, _ = format.round_groups(groups, search)
    return RoundedBlocks(levels.view_as(weights), multiples.unflatten(0, (len(units), -1)), units)


def round_with_feedback(
    weights: Tensor, units: Tensor, factors: GroupFactors, format: GgmlFormat
) -> RoundedBlocks:
    """Choose scales and levels in both passes, for blocks with these `units`."""
    order, firsts = factors.order, factors.order[:, :: format.group_size]
    each = torch.arange(len(order), device=order.device)[:, None]
    group_units = units[each.T, firsts.T // format.block_weights].contiguous()
    weights = weights[each, order]
    errors = torch.zeros_like(weights)
    _run_pass(weights, errors, group_units, factors.first, format, is_first=True)
    levels, multiples = _run_pass(weights, errors, group_units, factors.second, format)
    return RoundedBlocks(levels[each, order.argsort(1)], multiples[each, firsts.argsort(1)], units)


def _run_pass(
    weights: Tensor,
    errors: Tensor,
    units: Tensor,
    factors: Pass,
    format: GgmlFormat,
    is_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Round each group in turn, and renew its `errors`. Give the levels and the multiples."""
    size, feedback, levels, multiples = format.group_size, factors.feedback, [], []
    for start in range(0, weights.shape[1], SPAN):
        span, known = slice(start, start + SPAN), slice(0, start if is_first else None)
        aims = torch.baddbmm(weights[:, span], feedback[:, span, known], errors[:, known])
        changes = torch.empty_like(aims)
        for done in range(0, aims.shape[1], size):
            index, own = (start + done) // size, slice(start + done, start + done + size)
            shares = feedback[:, own, start : start + done]
            targets = torch.baddbmm(aims[:, done : done + size], shares, changes[:, :done])
            inner = factors.costs[index], factors.inner_feedback[index]
            choice = format.round_groups(Groups(targets, *inner, units[index]), search=True)
            new_errors = weights[:, own] - choice.values
            torch.sub(new_errors, errors[:, own], out=changes[:, done : done + size])
            errors[:, own] = new_errors
            levels.append(choice.levels)
            multiples.append(choice.multiples)
    return torch.cat(levels, 1), torch.stack(multiples, 1)
