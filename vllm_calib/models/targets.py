"""What a recipe quantizes in a checkpoint, known from the tensors' names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_calib.config.recipe import GROUP_SIZES, NVFP4_GROUP, Recipe
from vllm_calib.errors import CalibError
from vllm_calib.models import matrices
from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.shape import Shape

FIRST, SECOND = "experts.gate_up_proj", "experts.down_proj"
TILES = {"int4": (64, 128), "e2m1": (64, 128), "e4m3": (16, 16)}
"""Of which a dense matrix's outputs and inputs must be multiples, for Marlin or CUTLASS."""
SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj")
UNSPLIT = ("fused_qkv_a_proj", "_latent_proj")
OF_KEYS = re.compile(r"(qkv|kv_a|\b[kv])_proj")
RANKS = (1, 2, 4, 8, 16)


@dataclass
class Unit:
    """Matrices that vLLM fuses. They share their input, and NVFP4's global scale."""

    modules: tuple[str, ...]
    inputs: int
    parts: dict[int, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By expert, or at 0: each tensor's name and outputs, with gate before up."""

    @property
    def outputs(self) -> int:
        return sum(self.parts[0].values())

    @property
    def makes_keys(self) -> bool:
        """Or values, for attention."""
        return any(OF_KEYS.search(module) for module in self.modules)

    @property
    def names(self) -> list[str]:
        return [name for parts in self.parts.values() for name in parts]


class Targets:
    def __init__(
        self, checkpoint: Checkpoint, shapes: Mapping[str, list[int]], recipe: Recipe
    ) -> None:
        self.checkpoint, self.recipe = checkpoint, recipe
        self.ignored = set(matrices.always_ignored(checkpoint))
        self.layers = defaultdict[int, dict[str, Unit]](dict)
        """By their most fused module."""
        for name, shape in sorted(self._split(shapes)):
            if role := matrices.role_of(checkpoint, name, shape):
                self._add(role, name, shape)
            elif len(shape) > 1:
                self.ignored.update(matrices.ignoring(checkpoint, name))
        self.unfit: set[str] = set()
        """Modules that stay as they are, since no kernel takes their shape."""
        self.left_out: set[tuple[int, str]] = set()
        """Those and the ones that the recipe spares, by layer and vLLM's name."""
        self._leave_out()
        self.units = [(key, unit) for units in self.layers.values() for key, unit in units.items()]
        if not self.units:
            raise CalibError(
                f"no matrix of {checkpoint.folder} is left to quantize as {recipe.scheme}"
            )
        self.group_size = self._group_size()

    def quantization_config(self) -> dict[str, Any]:
        recipe = self.recipe
        kind = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False}
        # vLLM would not shard the scales of experts whose actorder had any value.
        grouped = kind | {"group_size": self.group_size, "actorder": None}
        nvfp4 = grouped | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        fp8 = kind | {"num_bits": 8, "strategy": "channel"}
        packing, weights, inputs = {
            "w4a16": ("pack-quantized", grouped | {"type": "int", "strategy": "group"}, None),
            "nvfp4a16": ("nvfp4-pack-quantized", nvfp4, None),
            "nvfp4": ("nvfp4-pack-quantized", nvfp4, nvfp4 | {"dynamic": "local"}),
            "fp8": ("float-quantized", fp8, fp8 | {"strategy": "token", "dynamic": True}),
        }[recipe.scheme]
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        return {
            "quant_method": "compressed-tensors",
            "format": packing,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"format": packing}},
            "ignore": sorted(self.ignored),
        }

    def tensor_parallel_sizes(self, expert_parallel: bool) -> list[int]:
        """Those at which each rank's part of every matrix still suits the kernels."""
        heads = Shape(self.checkpoint.config).heads
        units = [(k, u) for k, u in self.units if not (expert_parallel and k in (FIRST, SECOND))]
        sizes = (ranks for ranks in RANKS if not heads % ranks)
        return [n for n in sizes if all(self._fits(*pair, n, self.group_size) for pair in units)]

    def _split(self, shapes: Mapping[str, list[int]]) -> Iterator[tuple[str, list[int]]]:
        for name, shape in shapes.items():
            for part, tensor in self.checkpoint.split(name, torch.empty(shape, device="meta")):
                yield part, list(tensor.shape)

    def _add(self, role: matrices.Role, name: str, shape: list[int]) -> None:
        unit = self.layers[role.layer].setdefault(role.modules[0], Unit(role.modules, shape[1]))
        if shape[1:] != [unit.inputs] or (role.expert is None) == (
            role.modules[0] in (FIRST, SECOND)
        ):
            raise CalibError(f"cannot tell how to quantize {name}, of shape {shape}")
        unit.parts[role.expert or 0][name] = shape[0]

    def _leave_out(self) -> None:
        """vLLM needs one scheme for all parts of a fused matrix, and for a layer's experts."""
        recipe, left = self.recipe, defaultdict[str, list[int]](list)
        unused = set(recipe.ignore)
        for layer, units in self.layers.items():
            asked = set()
            for key, unit in units.items():
                modules = [name.removesuffix(".weight") for name in unit.names]
                found = {p for p in recipe.ignore if any(re.search(p, name) for name in modules)}
                unused -= found
                asked |= ({FIRST, SECOND} if key in (FIRST, SECOND) else {key}) if found else set()
            for key, unit in list(units.items()):
                if key in (FIRST, SECOND):
                    patterns = {r"(.*\.)?experts(\..*)?"} if key in asked else set()
                elif key in asked or recipe.only or not self._fits(key, unit, 1, None):
                    self.unfit |= set() if key in asked or recipe.only else {key}
                    own = (matrices.within_layer(n).removesuffix(".weight") for n in unit.names)
                    parent, _, leaf = key.rpartition(".")  # vLLM asks for parts that a file lacks
                    usual = (
                        f"{parent}.{part}" for part in self.checkpoint.family.fused.get(leaf, ())
                    )
                    patterns = set(map(re.escape, [key, *own, *usual]))
                else:
                    patterns = set()
                for pattern in patterns:
                    left[pattern].append(layer)
                    units.pop(key, None)
                    self.left_out |= {(layer, module) for module in unit.modules}
        for pattern in sorted(unused):
            raise CalibError(f"--ignore {pattern!r} matches no matrix that would be quantized")
        for pattern, layers in left.items():
            self.ignored.add(
                rf"re:.*layers\.({'|'.join(map(str, sorted(set(layers))))})\.{pattern}$"
            )

    def _group_size(self) -> int | None:
        recipe = self.recipe
        usual = {"int4": GROUP_SIZES, "e2m1": (NVFP4_GROUP,), "e4m3": (None,)}
        for size in [recipe.group_size] if recipe.group_size else usual[recipe.number_format]:
            unfit = [unit for key, unit in self.units if not self._fits(key, unit, 1, size)]
            if not unfit:
                return size
        raise CalibError(
            f"vLLM's kernels do not take {unfit[0].names[0]}, with {unfit[0].inputs} inputs, "
            f"as {recipe.scheme}{f' in groups of {size}' if size else ''}"
        )

    def _fits(self, key: str, unit: Unit, ranks: int, group_size: int | None) -> bool:
        outputs, inputs = TILES[self.recipe.number_format]
        if key in (FIRST, SECOND):  # INT4 experts that Marlin does not take go to Triton
            of_nvfp4 = inputs if key == FIRST else outputs
            inputs, outputs = (group_size or 1) if self.recipe.scheme == "w4a16" else of_nvfp4, 1
        if key.endswith(SPLIT_BY_INPUTS):
            inputs *= ranks
        elif not key.endswith(UNSPLIT) and key != FIRST:
            outputs *= ranks
        return not (unit.outputs % outputs or unit.inputs % inputs)
