"""Choose each matrix's type so that a GGUF fits a size. See docs/shrink/sizes.md."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_calib.config.recipe import Recipe
from vllm_calib.config.sizes import fitted_size, too_small
from vllm_calib.quantization import fitting
from vllm_calib.quantization.fitting import ERRORS, Option
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.writers.gguf.allocation import TensorTypes, allocate_types, is_chosen_by_user
from vllm_calib.writers.gguf.contents import EMBEDDING, GgufMatrix, Role
from vllm_calib.writers.gguf.types import FLOATS, MXFP4, bits_of, block_weights, bytes_of

REFERENCE = "q4_k"
"""The scheme whose types stay for what is not fitted, such as draft layers."""
FITTED_ROLES = Role.EXPERTS, Role.DENSE, Role.HEAD, Role.EMBEDDING
TABLE_TYPES = ("iq4_xs", "iq4_nl", "q4_k", "q5_0", "q5_k", "q6_k", "q8_0")
"""For the head and the embedding, which were measured only at a small error."""


def fit_types(
    listed: Sequence[GgufMatrix], matrices: Matrices, recipe: Recipe, scheme: str, others: int
) -> tuple[TensorTypes, float]:
    """Choose the types, and predict their KL. `others` is the files' bytes beside these."""
    types, size = allocate_types(listed, matrices, recipe, REFERENCE), fitted_size(scheme)
    assert size is not None
    together = defaultdict[str, list[GgufMatrix]](list)
    for matrix in listed:
        is_free = matrix.role in FITTED_ROLES and not is_chosen_by_user(recipe, matrices, matrix)
        if is_free and types[matrix.name] not in FLOATS:
            # CUDA fuses a gate and an up only if they have one type.
            together[matrix.name.replace("ffn_up", "ffn_gate")].append(matrix)
        else:
            others += bytes_of(types[matrix.name], matrix.weight_count)
    choices = [_options(group, matrices.catalog.layers) for group in together.values()]
    if (least := others + fitting.least_size(choices)) > size:
        raise too_small(scheme, least)
    chosen = fitting.fit(choices, size - others)
    for group, option in zip(together.values(), chosen, strict=True):
        types |= dict.fromkeys((matrix.name for matrix in group), option.format)
    return types, sum(option.kl for option in chosen)


def _options(group: Sequence[GgufMatrix], layers: int) -> list[Option]:
    first, weights = group[0], sum(matrix.weight_count for matrix in group)
    names = TABLE_TYPES if first.role in (Role.HEAD, Role.EMBEDDING) else ERRORS
    errors = {name: ERRORS[name] for name in names if not first.width % block_weights(name)}
    if all(matrix.is_mxfp4 for matrix in group):  # which is exact, so more bits gain nothing
        errors = {name: error for name, error in errors.items() if bits_of(name) < bits_of(MXFP4)}
        errors[MXFP4] = 0
    sensitivity = sum(_sensitivity(matrix, layers) for matrix in group)
    return [Option(bytes_of(name, weights), sensitivity * x, name) for name, x in errors.items()]


def _sensitivity(matrix: GgufMatrix, layers: int) -> float:
    if matrix.role in (Role.EXPERTS, Role.DENSE):
        return fitting.sensitivity_of(matrix.kind, matrix.layer, layers)
    is_looked_up = matrix.role is Role.EMBEDDING or matrix.name == EMBEDDING
    return fitting.HEAD * (matrix.role is Role.HEAD) + fitting.EMBEDDING * is_looked_up
