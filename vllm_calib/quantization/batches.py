"""Turn what a layer's matrices have read into batches of weights and Hessians for the solver."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_calib.quantization.hessians import Activation, add_expert, mirrored
from vllm_calib.quantization.layer_weights import LayerWeights
from vllm_calib.quantization.matrices import DOWN, GATE_UP, FusedMatrix
from vllm_calib.quantization.memory import solver_bytes


class DenseInputs(NamedTuple):
    """Sums over what a dense matrix has read. The Hessians are not yet `mirrored`."""

    hessian: Tensor
    half_squares: Tensor
    """The Hessian's diagonal over the data's first half."""
    first_tokens: Tensor | None
    """For a matrix that makes keys or values: the Hessian of each prompt's first token."""


class ExpertInputs(NamedTuple):
    """Each token's input and experts. All experts' Hessians could be larger than the device."""

    rows: Tensor
    choices: Tensor
    activation: Activation


@dataclass
class LayerInputs:
    prompts: int
    in_first_half: Tensor
    """A mark for each token. How far the two halves agree tells whether the data was enough."""
    dense: dict[str, DenseInputs] = field(default_factory=dict)
    experts: ExpertInputs | None = None
    largest: dict[str, float] = field(default_factory=dict)
    """The largest magnitude in each module's input."""


class Batch(NamedTuple):
    """A dense matrix, or the same matrix of several experts."""

    matrix: FusedMatrix
    experts: list[int]
    weights: Tensor
    """[matrix, output, input], in the checkpoint's dtype."""
    hessians: Tensor
    tokens: Tensor
    half_squares: Tensor
    half_tokens: Tensor
    weighted_hessians: Tensor | None = None
    """What GPTQ follows in place of `hessians`, where some tokens matter more."""


FIRST_TOKENS_SHARE = 0.25
"""The weight of the prompts' first tokens in keys and values, as a share of all tokens' weight.
Most heads attend to a first token, so its error reaches every other."""


def batches_of(
    matrices: Mapping[str, FusedMatrix], weights: LayerWeights, inputs: LayerInputs, room: int
) -> Iterator[Batch]:
    """Give the experts, so many at a time as `room` bytes hold, and then each dense matrix."""
    if GATE_UP in matrices:
        yield from _expert_batches(matrices[GATE_UP], matrices[DOWN], weights, inputs, room)
    for matrix in matrices.values():
        if not matrix.is_expert:
            yield _dense_batch(matrix, weights, inputs)


def _dense_batch(matrix: FusedMatrix, weights: LayerWeights, inputs: LayerInputs) -> Batch:
    hessian, half_squares, first_tokens = inputs.dense.pop(matrix.module)
    tokens, weighted = len(inputs.in_first_half), None
    if first_tokens is not None:
        weight = FIRST_TOKENS_SHARE * tokens / inputs.prompts
        weighted = mirrored(first_tokens[None].mul_(weight).add_(hessian))
    return Batch(
        matrix,
        experts=[0],
        weights=weights.take(matrix, [0]),
        hessians=mirrored(hessian[None]),
        tokens=torch.tensor([tokens], device=hessian.device),
        half_squares=half_squares[None],
        half_tokens=inputs.in_first_half.sum()[None],
        weighted_hessians=weighted,
    )


def _expert_batches(
    gate_up: FusedMatrix, down: FusedMatrix, weights: LayerWeights, inputs: LayerInputs, room: int
) -> Iterator[Batch]:
    routed, inputs.experts, count = inputs.experts, None, len(gate_up.parts)
    assert routed is not None
    top_k = routed.choices.shape[1]
    # Each expert's rows of the first half come before its others.
    keys = (2 * routed.choices + ~inputs.in_first_half[:, None]).flatten()
    sizes = torch.bincount(keys, minlength=2 * count)
    tokens, half_tokens = sizes.view(-1, 2).sum(1), sizes[::2]
    rows_by_key = (keys.argsort(stable=True) // top_k).to(routed.rows.device).split(sizes.tolist())
    bytes_each = solver_bytes(gate_up.inputs, gate_up.outputs) + 4 * down.inputs**2

    for experts in map(Tensor.tolist, torch.arange(count).split(max(room // bytes_each, 1))):
        outer, inner = (
            tokens.new_zeros((len(experts), width, width), dtype=torch.float32)
            for width in (gate_up.inputs, down.inputs)
        )
        taken: list[Tensor] = []
        for is_second in False, True:
            if is_second:
                outer_squares, inner_squares = (x.diagonal(0, 1, 2).clone() for x in (outer, inner))
            for place, expert in enumerate(experts):
                if not is_second:  # one by one, so that the device works while the next are read
                    taken.append(weights.take(gate_up, [expert]))
                add_expert(
                    (outer[place], inner[place]),
                    routed.rows,
                    rows_by_key[2 * expert + is_second],
                    taken[place][0].to(routed.rows.dtype),
                    partial(routed.activation, expert),
                )
        gate_ups = torch.cat(taken)
        del taken
        own, half = (counts[experts[0] : experts[-1] + 1] for counts in (tokens, half_tokens))
        yield Batch(gate_up, experts, gate_ups, mirrored(outer), own, outer_squares, half)
        del gate_ups, outer
        inner = mirrored(inner)
        yield Batch(down, experts, weights.take(down, experts), inner, own, inner_squares, half)
