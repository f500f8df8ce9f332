"""The memory that `compress` needs beside a stage, and the size of its result."""

from operator import add, le
from typing import NamedTuple

from vllm_calib.config.defaults import GIB
from vllm_calib.config.recipe import GROUP_SIZES, NVFP4_GROUP, Recipe
from vllm_calib.config.settings import Settings
from vllm_calib.models.layers import Layer
from vllm_calib.planning.setup import Setup

SOLVING = Settings(("absmax",))
"""It attaches a tap to each matrix, audits their counts, and has NVFP4's input ranges."""
STAGE_LAYERS = 4
"""More would save little, and a kill would lose more."""
BATCH_BYTES = {True: 12 * GIB, False: GIB // 2}
"""For experts that are solved together, by whether on a GPU. More would be no faster."""


def solver_bytes(inputs: int, outputs: int) -> int:
    """For one matrix: four of its covariance's size, and ten of its own, in float32."""
    return 4 * inputs * (4 * inputs + 10 * outputs)


def least_solver_bytes(layer: Layer) -> int:
    sizes = [solver_bytes(matrix.inputs, sum(matrix.outputs)) for matrix in layer.matrices]
    if experts := layer.experts:
        sizes.append(solver_bytes(experts.inputs, 2 * experts.width))
    return max(sizes, default=0)


class Kept(NamedTuple):
    """Bytes by layer, of what waits until all tokens have passed."""

    on_device: list[int]
    inputs: list[int]
    """Those of the experts."""
    has_inputs_on_device: bool


def kept(setup: Setup, layers: list[Layer], tokens: int, rooms: list[int]) -> Kept:
    """`rooms` has the device's free bytes with each layer loaded alone."""
    each = tokens * setup.value_bytes
    inputs = [each * layer.experts.inputs if layer.experts else 0 for layer in layers]
    covariances = list(map(_covariance_bytes, layers))
    both = list(map(add, covariances, inputs))
    fits = not setup.device.is_gpu or all(map(le, both, rooms))
    return Kept(both if fits else covariances, inputs, fits)


def _covariance_bytes(layer: Layer) -> int:
    """Of its dense matrices. The first makes keys and values, and has a second one."""
    matrices = [*layer.matrices[:1], *layer.matrices]
    return sum(4 * matrix.inputs**2 for matrix in matrices if matrix.split != "router")


def result_bytes(setup: Setup, recipe: Recipe) -> int:
    """Without vision towers and draft layers, and as if --ignore matched nothing."""
    shape, group = setup.shape, recipe.group_size or GROUP_SIZES[0]
    each = {"int4": 0.5 + 2 / group, "e2m1": 0.5 + 1 / NVFP4_GROUP, "e4m3": 1}[recipe.number_format]
    total: float = 2 * shape.vocabulary * shape.hidden * (1 if shape.is_tied else 2)
    for layer in shape.layers:
        total += 2 * layer.embedded
        for inputs, outputs, split in layer.matrices:
            total += inputs * sum(outputs) * (2 if split == "router" or recipe.only else each)
        if experts := layer.experts:
            total += experts.number * experts.matrices * experts.width * experts.inputs * each
    return round(total)
