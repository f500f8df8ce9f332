"""Choose the type of each matrix in a GGUF file. docs/shrink/gguf.md states the same rule.

The outcome is a plain map from each tensor's name to its type. A job stores that map, and all
that comes later reads only the map, however it was made.
"""

import re
from collections.abc import Sequence

from vllm_calib.config.recipe import Recipe
from vllm_calib.errors import CalibError
from vllm_calib.quantization.allocation import is_spared_by, require_matches
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.writers.gguf.contents import GgufMatrix, Role
from vllm_calib.writers.gguf.types import FLOATS, MXFP4, bits_of, block_weights

TensorTypes = dict[str, str]
SMALL_BLOCKS = ("iq4_nl", "q5_0", "q8_0")
"""For a width that is no multiple of 256, in rising size. Nothing smaller has such blocks."""


def allocate_types(
    listed: Sequence[GgufMatrix], matrices: Matrices, recipe: Recipe, scheme: str
) -> TensorTypes:
    wanted = wanted_types(listed, matrices, recipe, scheme)
    types = {matrix.name: fitting_type(matrix, wanted[matrix.name]) for matrix in listed}
    for matrix in listed:
        if matrix.is_mxfp4 and not _override(recipe, matrix):
            is_no_smaller = bits_of(types[matrix.name]) >= bits_of(MXFP4)
            types[matrix.name] = MXFP4 if is_no_smaller else types[matrix.name]
    if all(name in FLOATS for name in types.values()):
        raise CalibError(f"no matrix of {matrices.catalog.name} is left to quantize as {scheme}")
    return types


def wanted_types(
    listed: Sequence[GgufMatrix], matrices: Matrices, recipe: Recipe, scheme: str
) -> TensorTypes:
    """Apply --only and --ignore, then --tensor-type, and then the rule, whatever the widths."""
    require_matches(recipe.ignore, matrices)
    for pattern, name in recipe.gguf_types:
        if not any(re.search(pattern, matrix.name) for matrix in listed):
            kinds = ", ".join(dict.fromkeys(matrix.kind for matrix in listed))
            raise CalibError(
                f"--tensor-type {pattern}={name} matches no matrix. "
                f"They have names such as {listed[-1].name}, and are of these kinds: {kinds}"
            )
    by_role = types_by_role(scheme, any(matrix.role is Role.EXPERTS for matrix in listed))
    return {
        matrix.name: _own_float(matrix)
        if _is_spared(recipe, matrices, matrix)
        else _override(recipe, matrix) or by_role[matrix.role]
        for matrix in listed
    }


def types_by_role(scheme: str, has_experts: bool) -> dict[Role, str]:
    """A MoE's experts are most of its bytes, and so more bits for the rest cost little."""
    bits = bits_of(scheme)
    higher = "q8_0" if bits > 6 else "q6_k" if bits > 4 else "q5_k"
    at_least_four = scheme if bits > 4 else "q4_k"
    return {
        Role.EXPERTS: scheme,
        Role.DENSE: higher if has_experts else scheme,
        Role.HEAD: "q8_0" if bits > 8 or (has_experts and bits > 6) else "q6_k",
        Role.EMBEDDING: at_least_four,
        Role.DRAFT_EXPERTS: at_least_four,
        Role.DRAFT: higher,
        Role.UNSOLVED: "q8_0",
    }


def fitting_type(matrix: GgufMatrix, wanted: str) -> str:
    """Give `wanted`, or else the smallest type with as many bits whose blocks fill the rows."""
    others = (name for name in SMALL_BLOCKS if bits_of(name) >= bits_of(wanted))
    fitting = (name for name in (wanted, *others) if not matrix.width % block_weights(name))
    return next(fitting, _own_float(matrix))


def is_chosen_by_user(recipe: Recipe, matrices: Matrices, matrix: GgufMatrix) -> bool:
    return _is_spared(recipe, matrices, matrix) or _override(recipe, matrix) is not None


def _override(recipe: Recipe, matrix: GgufMatrix) -> str | None:
    matching = (name for pattern, name in recipe.gguf_types if re.search(pattern, matrix.name))
    return next(matching, None)


def _is_spared(recipe: Recipe, matrices: Matrices, matrix: GgufMatrix) -> bool:
    if not matrix.solved_as:
        return bool(recipe.only) and matrix.role is not Role.DRAFT_EXPERTS
    return any(is_spared_by(recipe, matrices, fused) for fused in matrix.solved_as)


def _own_float(matrix: GgufMatrix) -> str:
    return next((name for name, dtype in FLOATS.items() if dtype == matrix.dtype), "f32")
