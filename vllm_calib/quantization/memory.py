"""The memory that the solver needs. The plan reads these figures too."""

from vllm_calib.config.defaults import GIB
from vllm_calib.models.layers import Layer

STAGE_LAYERS = 4
"""The most layers in a stage. More would save little time, and a kill would lose more."""
BATCH_BYTES = {True: 24 * GIB, False: GIB // 2}
"""The memory for experts that are solved together, on a GPU or not. More would be no faster."""


def solver_bytes(inputs: int, outputs: int) -> int:
    """Count the bytes to solve a matrix: four Hessians and ten copies of it, in float32."""
    return 4 * inputs * (4 * inputs + 10 * outputs)


def least_solver_bytes(layer: Layer) -> int:
    """Count the bytes to solve a layer's largest matrix."""
    sizes = [solver_bytes(matrix.inputs, sum(matrix.outputs)) for matrix in layer.matrices]
    if experts := layer.experts:
        sizes.append(solver_bytes(experts.inputs, 2 * experts.width))
    return max(sizes, default=0)


def hessian_bytes(layer: Layer) -> int:
    """Count the bytes of a layer's dense Hessians. The matrix that makes keys has a second one."""
    matrices = [*layer.matrices[:1], *layer.matrices]
    return sum(4 * matrix.inputs**2 for matrix in matrices if matrix.split != "router")
