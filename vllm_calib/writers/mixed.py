"""Give each matrix 2, 3, 4, 8 or 16 bits, so that a result for vLLM fills a size."""

import re
from collections import defaultdict
from dataclasses import replace

import torch

from vllm_calib.config.recipe import MIXED_TYPES, Recipe
from vllm_calib.config.sizes import fitted_size, too_small
from vllm_calib.errors import CalibError
from vllm_calib.quantization import fitting
from vllm_calib.quantization.allocation import UNQUANTIZED_BITS, Allocation, allocate, fits, matches
from vllm_calib.quantization.fitting import INTEGER_ERRORS, Option
from vllm_calib.quantization.formats.integers import BY_BITS
from vllm_calib.quantization.matrices import FusedMatrix, Matrices
from vllm_calib.writers.compressed_tensors import planned_sizes

SPARE_HEADER_BYTES = 24
"""For each tensor, since its entry in the file's header is only estimated."""
USUAL_BITS = 4
FILLED = 0.985
"""16 bits gain next to nothing over 8. They are used only if less of the size would be filled."""

Group = list[FusedMatrix]
"""Matrices that must have one format: a fused one, or all of a layer's experts."""


def allocate_for_vllm(
    matrices: Matrices, recipe: Recipe, scheme: str, dtype: torch.dtype
) -> tuple[Allocation, float | None]:
    """Choose the formats of any result in compressed-tensors. For `mixed`, predict its KL too."""
    allocation = allocate(matrices, recipe, scheme, dtype)
    return (allocation, None) if fitted_size(scheme) is None else _fit_bits(allocation, recipe)


def _fit_bits(allocation: Allocation, recipe: Recipe) -> tuple[Allocation, float]:
    """Change an allocation of 4 bits to fill its scheme's size, and predict its KL."""
    size, sizes = fitted_size(allocation.scheme), planned_sizes(allocation)
    assert size is not None
    room = size - sum(sizes.values()) - SPARE_HEADER_BYTES * len(sizes)
    together = defaultdict[tuple[int, str], Group](list)
    for matrix, _ in allocation.quantized():
        together[matrix.layer, "experts" if matrix.is_expert else matrix.module].append(matrix)
    groups = list(together.values())
    for pattern, name in recipe.mixed_types:
        if not any(_is_named(pattern, group) for group in groups):
            raise CalibError(f"--tensor-type {pattern}={name} matches no matrix that is quantized")

    choices = [_options(allocation, recipe, group) for group in groups]
    if (least := fitting.least_size(choices)) > room:
        raise too_small(allocation.scheme, size - room + least)
    without_16 = [[x for x in options if x.kl] or options for options in choices]
    chosen = fitting.fit(without_16, room)
    if room - sum(option.size for option in chosen) > (1 - FILLED) * size:
        chosen = fitting.fit(choices, room)
    if all(int(option.format) == UNQUANTIZED_BITS for option in chosen):
        raise CalibError(f"{allocation.scheme} would quantize nothing: the model fits as it is")
    other_bits = defaultdict[int, dict[str, int]](dict)
    for group, option in zip(groups, chosen, strict=True):
        if (bits := int(option.format)) != USUAL_BITS:
            other_bits[group[0].layer] |= {matrix.module: bits for matrix in group}
    return replace(allocation, other_bits=dict(other_bits)), sum(option.kl for option in chosen)


def _options(allocation: Allocation, recipe: Recipe, group: Group) -> list[Option]:
    """List a group's choices. Each one's format is its bits, and its size what it adds to 4."""
    every = [bits for bits in INTEGER_ERRORS if _is_served(allocation, recipe, group, bits)]
    if asked := next((pair for pair in recipe.mixed_types if _is_named(pair[0], group)), None):
        if MIXED_TYPES[asked[1]] not in every:
            raise CalibError(f"vLLM's kernels do not take {group[0].names[0]} as {asked[1]}")
        every = [MIXED_TYPES[asked[1]]]
    sensitivity = sum(
        fitting.sensitivity_of(matrix.module, matrix.layer, allocation.matrices.catalog.layers)
        * (2 if "gate_up" in matrix.module else 1)
        for matrix in group
    )
    weights = sum(matrix.weight_count for matrix in group)

    def added_bytes(bits: int) -> int:
        stored = 8 * allocation.dtype.itemsize if bits == UNQUANTIZED_BITS else bits
        return weights * (stored - USUAL_BITS) // 8

    return [Option(added_bytes(n), sensitivity * INTEGER_ERRORS[n], str(n)) for n in every]


def _is_served(allocation: Allocation, recipe: Recipe, group: Group, bits: int) -> bool:
    if bits >= USUAL_BITS:
        return True
    matrices, moe = allocation.matrices, allocation.matrices.catalog.family.moe
    if group[0].is_expert and moe and moe.weighs_inputs:  # at which Humming's kernels stop
        return False
    format = BY_BITS[bits](
        allocation.group_sizes[group[0].layer][group[0].module], allocation.dtype
    )
    return all(fits(matrices, matrix, format, recipe.serve_gpus) for matrix in group)


def _is_named(pattern: str, group: Group) -> bool:
    """Match a pattern against the checkpoint's names, and against those of a result's record."""
    return any(
        matches(pattern, matrix) or re.search(pattern, f"layers.{matrix.layer}.{matrix.module}")
        for matrix in group
    )
