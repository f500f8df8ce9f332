"""What the kernels for llama.cpp's types take and give."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST_HALF = 65504.0


class Groups(NamedTuple):
    """Groups of weights that share a scale. Each tensor is float32 and contiguous."""

    targets: Tensor
    """[group, input, output]"""
    costs: Tensor
    """[group, input]: what each input's squared error costs."""
    feedback: Tensor | None
    """[group, input, earlier input]: the share of an earlier error that a target gains."""
    units: Tensor
    """[group, 2, output]: scales are multiples of the first, and offsets of the second."""


class Choice(NamedTuple):
    """What was chosen for groups of weights."""

    levels: Tensor
    """[group, input, output], as int8."""
    multiples: Tensor
    """[group, 2, output]: the scale and the offset, each over its unit."""
    values: Tensor
    """[group, input, output]: each level times the scale, less the offset."""


def empty_choice(groups: Groups) -> Choice:
    assert all(x is None or (x.is_contiguous() and x.dtype == torch.float32) for x in groups)
    levels = torch.empty_like(groups.targets, dtype=torch.int8)
    return Choice(levels, torch.empty_like(groups.units), torch.empty_like(groups.targets))


def feedback_or_zeros(groups: Groups) -> Tensor:
    count, inputs, _ = groups.targets.shape
    if groups.feedback is None:
        return groups.targets.new_zeros(count, inputs, inputs)
    return groups.feedback


def choice_of(groups: Groups, levels: Tensor, multiples: Tensor) -> Choice:
    step, shift = (multiples * groups.units).split(1, 1)
    return Choice(levels.to(torch.int8), multiples, (levels * step).sub_(shift))


@triton.jit
def reciprocal_kernel(x):  # type: ignore[no-untyped-def]
    return tl.where(x == 0, 0.0, tl.div_rn(1.0, tl.where(x == 0, 1.0, x)))


def reciprocal_torch(x: Tensor) -> Tensor:
    """Compute 1 / x, but 0 for 0."""
    return x.reciprocal().nan_to_num_(0, 0, 0)
