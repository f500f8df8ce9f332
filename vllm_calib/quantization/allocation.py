"""Choose the format of each matrix, so that vLLM can serve it on the GPUs that the user names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from vllm_calib.config.recipe import Recipe
from vllm_calib.errors import CalibError
from vllm_calib.models.config import Config
from vllm_calib.quantization.formats import Format, format_class
from vllm_calib.quantization.formats.integers import BY_BITS
from vllm_calib.quantization.matrices import DOWN, GATE_UP, FusedMatrix, Matrices

SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj")
"""Tensor parallelism divides the inputs of these modules, and the outputs of most others."""
UNSPLIT = ("fused_qkv_a_proj", "kv_a_proj_with_mqa", "_latent_proj")
USUAL_GPU_COUNTS = (1, 2, 4, 8, 16)
UNQUANTIZED_BITS = 16

GroupSizes = dict[int, dict[str, int | None]]
"""The group size of each quantized matrix, by layer and module. Any other matrix is spared."""


@dataclass(frozen=True)
class Allocation:
    """The formats of one result's matrices. A job stores its `group_sizes`, and resumes by them."""

    matrices: Matrices
    scheme: str
    dtype: torch.dtype
    group_sizes: GroupSizes
    other_bits: dict[int, dict[str, int]] = field(default_factory=dict)
    """For `mixed`: by layer and module, any bits in place of 4. With 16 a matrix is spared."""

    def format_of(self, matrix: FusedMatrix) -> Format | None:
        """Give a matrix's format, or None if it is spared."""
        sizes = self.group_sizes.get(matrix.layer, {})
        if matrix.module not in sizes or (bits := self.other_bits_of(matrix)) == UNQUANTIZED_BITS:
            return None
        kind = BY_BITS[bits] if bits else format_class(self.scheme)
        return kind(sizes[matrix.module], self.dtype)

    def other_bits_of(self, matrix: FusedMatrix) -> int | None:
        return self.other_bits.get(matrix.layer, {}).get(matrix.module)

    def quantized(self) -> Iterator[tuple[FusedMatrix, Format]]:
        return ((matrix, format) for matrix in self.matrices if (format := self.format_of(matrix)))

    def spared(self) -> list[FusedMatrix]:
        return [matrix for matrix in self.matrices if not self.format_of(matrix)]

    @property
    def main_format(self) -> Format:
        """Give the format of the routed experts, or else that of most weights."""
        weights: dict[Format, int] = {}
        for matrix, format in self.quantized():
            if matrix.is_expert:
                return format
            weights[format] = weights.get(format, 0) + matrix.weight_count
        return max(weights, key=weights.__getitem__)

    def parallel_sizes(self, expert_parallel: bool, asked: int = 1) -> list[int]:
        """List the numbers of GPUs among which every matrix can be divided."""
        pairs = list(self.quantized())
        return [
            gpus
            for gpus in sorted({*USUAL_GPU_COUNTS, asked})
            if _heads_divide(self.matrices, gpus)
            and all(
                fits(
                    self.matrices,
                    matrix,
                    format,
                    1 if expert_parallel and matrix.is_expert else gpus,
                )
                for matrix, format in pairs
            )
        ]


def allocate(matrices: Matrices, recipe: Recipe, scheme: str, dtype: torch.dtype) -> Allocation:
    """Give most matrices one group size, and the others the largest smaller one that fits."""
    gpus, formats = recipe.serve_gpus, _formats_to_try(recipe, scheme, dtype)
    if not _heads_divide(matrices, gpus):
        raise CalibError(f"--serve-gpus {gpus}: the attention heads do not divide among so many")
    wanted = [matrix for matrix in matrices if not is_spared_by(recipe, matrices, matrix)]
    wanted = [matrix for matrix in wanted if is_known_to_load(matrices, matrix)]
    require_matches(recipe.ignore, matrices)
    if experts := [matrix for matrix in wanted if matrix.is_expert]:
        main = _format_for_experts(matrices, experts, formats, gpus, scheme)
    else:
        main = _format_for_most(matrices, wanted, formats, gpus)

    group_sizes: GroupSizes = {}
    for matrix in wanted:
        for format in formats[formats.index(main) :]:
            if matrix.is_expert or fits(matrices, matrix, format, gpus):
                group_sizes.setdefault(matrix.layer, {})[matrix.module] = format.group_size
                break
    if not group_sizes:
        raise CalibError(f"no matrix of {matrices.catalog.name} is left to quantize as {scheme}")
    return Allocation(matrices, scheme, dtype, group_sizes)


def is_spared_by(recipe: Recipe, matrices: Matrices, matrix: FusedMatrix) -> bool:
    """Tell whether --only or --ignore spares a matrix. A layer's experts are spared together."""
    if recipe.only and not matrix.is_expert:
        return True
    layer = matrices.layers[matrix.layer]
    together = [layer[GATE_UP], layer[DOWN]] if matrix.is_expert else [matrix]
    return any(matches(pattern, each) for pattern in recipe.ignore for each in together)


def is_known_to_load(matrices: Matrices, matrix: FusedMatrix) -> bool:
    """Tell whether vLLM's loader for this family is known to take the matrix quantized."""
    return matrix.is_expert or bool(
        matrices.catalog.family.loads_quantized.fullmatch(matrix.module)
    )


def matches(pattern: str, matrix: FusedMatrix) -> bool:
    return any(re.search(pattern, name.removesuffix(".weight")) for name in matrix.names)


def require_matches(patterns: Sequence[str], matrices: Matrices) -> None:
    for pattern in patterns:
        if not any(matches(pattern, matrix) for matrix in matrices):
            raise CalibError(f"--ignore {pattern!r} matches no matrix that would be quantized")


def _formats_to_try(recipe: Recipe, scheme: str, dtype: torch.dtype) -> list[Format]:
    """Apply --group-size to the schemes that have that size. At least one must."""
    kind, asked = format_class(scheme), recipe.group_size
    if asked is not None and asked in kind.group_sizes:
        return [kind(asked, dtype)]
    is_for_another = any(asked in format_class(other).group_sizes for other in recipe.vllm_schemes)
    if asked is None or (is_for_another and len(kind.group_sizes) == 1):
        return [kind(size, dtype) for size in kind.group_sizes]
    if kind.group_sizes == (None,):
        raise CalibError(f"--scheme {scheme} has one scale for each output, and no --group-size")
    sizes = ", ".join(map(str, kind.group_sizes))
    raise CalibError(f"--group-size of {scheme} takes {sizes}, not {asked!r}")


def _format_for_experts(
    matrices: Matrices, experts: list[FusedMatrix], formats: list[Format], gpus: int, scheme: str
) -> Format:
    """If no format lets the GPUs divide each expert, expert parallelism keeps them whole."""
    for parts in gpus, 1:
        for format in formats:
            if all(fits(matrices, matrix, format, parts) for matrix in experts):
                return format
    format = formats[-1]
    unfit = next(matrix for matrix in experts if not fits(matrices, matrix, format, 1))
    down = matrices.layers[unfit.layer][DOWN]
    raise CalibError(
        f"vLLM's kernels do not take {down.names[0]}, with {down.inputs} inputs and "
        f"{down.outputs} outputs, as {scheme}"
        + (f" in groups of {format.group_size}" if format.group_size else "")
    )


def _format_for_most(
    matrices: Matrices, wanted: list[FusedMatrix], formats: list[Format], gpus: int
) -> Format:
    """Take the largest group that suits at least half of the weights that any group suits."""
    counts = [
        sum(matrix.weight_count for matrix in wanted if fits(matrices, matrix, format, gpus))
        for format in formats
    ]
    return next(f for f, count in zip(formats, counts, strict=True) if 2 * count >= counts[-1])


def _heads_divide(matrices: Matrices, gpus: int) -> bool:
    """Key and value heads may also be fewer than the GPUs, which then hold copies."""
    config = Config({**matrices.catalog.family.defaults, **Config(matrices.catalog.config).text})
    cache_heads = config.cache_heads
    return config.heads % gpus == 0 and (cache_heads % gpus == 0 or gpus % cache_heads == 0)


def fits(matrices: Matrices, matrix: FusedMatrix, format: Format, gpus: int) -> bool:
    """Tell whether the kernels take each GPU's part of a matrix."""
    if matrix.is_expert:
        down = matrices.layers[matrix.layer][DOWN]
        return down.inputs % gpus == 0 and format.takes_experts(down.outputs, down.inputs // gpus)
    part = part_on_each(matrix, gpus)
    return part is not None and format.takes(*part)


def part_on_each(matrix: FusedMatrix, gpus: int) -> tuple[int, int] | None:
    """Give the outputs and inputs of a dense matrix on each of so many GPUs, if it divides."""
    if matrix.module.endswith(UNSPLIT):
        return matrix.outputs, matrix.inputs
    if matrix.module.endswith(SPLIT_BY_INPUTS):
        return None if matrix.inputs % gpus else (matrix.outputs, matrix.inputs // gpus)
    return None if matrix.outputs % gpus else (matrix.outputs // gpus, matrix.inputs)
