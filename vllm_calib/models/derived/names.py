"""Tell which of a model's tensors each tensor of a checkpoint fills, by Transformers' rules."""

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from vllm_calib.models.derived.skeleton import Skeleton

EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
STACKINGS = [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]


class Destination(NamedTuple):
    keys: tuple[str, ...]
    """The model's tensors that it fills, or helps to fill. There are none for a spare tensor."""
    converter: Any = None
    """What stacks, joins or splits it on the way, if anything does."""
    part: int = 0
    """Its place among the converter's sources, as a gate comes before its up."""

    @property
    def only_stacks(self) -> bool:
        """Tell whether the experts' matrices are just stacked, with their parts' rows joined."""
        steps = self.converter.operations if self.converter else ()
        return [(type(step), getattr(step, "dim", None)) for step in steps] in STACKINGS


class TensorNames:
    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self.rules = get_model_conversion_mapping(skeleton.model)
        self.renamings = [rule for rule in self.rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        self.known: dict[str, Destination] = {}

    def destination(self, name: str) -> Destination:
        """Look up a checkpoint's tensor. All of a layer's experts go the same way."""
        name = EXPERT_NUMBER.sub("0", name)
        if name not in self.known:
            self.known[name] = self._look_up(name)
        return self.known[name]

    def _look_up(self, name: str) -> Destination:
        shapes, prefix = self.skeleton.shapes, self.skeleton.model.base_model_prefix
        key, pattern = rename_source_key(name, self.renamings, self.converters, prefix, shapes)
        if key not in shapes:
            return Destination((name,) if name in shapes else ())
        if pattern is None:
            return Destination((key,))
        converter = next(rule for rule in self.converters if pattern in rule.source_patterns)
        first = converter.target_patterns[0]
        keys = tuple(key.replace(first, target) for target in converter.target_patterns)
        return Destination(keys, converter, converter.source_patterns.index(pattern))
