"""Fill a Transformers model from a checkpoint, a few layers at a time, and miss nothing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from vllm_calib.errors import CalibError
from vllm_calib.models.config import Config
from vllm_calib.models.derived.names import EXPERT_NUMBER, TensorNames
from vllm_calib.models.derived.skeleton import Skeleton
from vllm_calib.models.family import DRAFT_KEYS

RECOMPUTED = re.compile(r".*(rotary_emb\.inv_freq|(cos|sin)_cached|position_ids)")


class WeightSource(Protocol):
    """Gives a model's weights, unquantized, under the names of a checkpoint."""

    checkpoint: Any
    device: torch.device
    headers: Any

    def read_whole(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]: ...

    def warm(self, names: Iterable[str]) -> None: ...

    def input_rounding(self, name: str) -> Callable[[Tensor], Tensor] | None:
        """Give what a server does to the input of a matrix before it multiplies, if anything."""


class TransformersWeights:
    def __init__(self, skeleton: Skeleton, plain: WeightSource, needs_towers: bool = False) -> None:
        """Refuse the checkpoint unless it fills the model, and has nothing that would go unused."""
        self.skeleton, self.plain, self.names = skeleton, plain, TensorNames(skeleton)
        self.sources = defaultdict[str, list[str]](list)
        """For each of the model's tensors, the checkpoint's that fill it."""
        for name in plain.headers:
            keys = self.names.destination(name).keys
            if not keys and not self._is_spare(name):
                raise CalibError(
                    f"the checkpoint has {name}, for which Transformers' {skeleton.name} has no "
                    "place with this config"
                )
            for key in keys:
                self._require_same_layer(name, key)
                self.sources[key].append(name)
        tied = skeleton.model.all_tied_weights_keys
        self.tied = {key: other for key, other in tied.items() if key not in self.sources}
        self.tied |= {other: key for key, other in tied.items() if other not in self.sources}
        for key in skeleton.shapes:
            is_filled = key in self.sources or self.tied.get(key) in self.sources
            if not is_filled and (needs_towers or skeleton.is_for_text(key)):
                raise CalibError(f"the checkpoint has no tensor for {key}")

    def keys_of(self, layer: int | None) -> list[str]:
        """List a layer's tensors, or with None the language model's others."""
        skeleton = self.skeleton
        keys = (key for key in skeleton.shapes if skeleton.is_for_text(key))
        return [key for key in keys if skeleton.layer_of(key) == layer]

    def names_of(self, keys: Iterable[str]) -> list[str]:
        """List the checkpoint's tensors that fill these."""
        return list(dict.fromkeys(name for key in keys for name in self.sources.get(key, ())))

    def input_rounding(self, key: str) -> Callable[[Tensor], Tensor] | None:
        return next(map(self.plain.input_rounding, self.sources.get(key, ())), None)

    def load(self, keys: Sequence[str]) -> None:
        """Fill these tensors. Transformers' own loader takes all but plain stacks of experts."""
        skeleton, device = self.skeleton, self.plain.device
        places, tensors, names = dict[str, Tensor](), {}, self.names_of(keys)
        keys = [key for key in keys if not self._begin_stack(key, places)]
        for name, tensor in self.plain.read_whole(names):
            if name in places:
                places.pop(name).copy_(tensor, non_blocking=True)
            else:
                tensors[name] = tensor.to(device, non_blocking=True)
        assert not places
        for key in filter(self.sources.__contains__, keys):
            name = self.sources[key][0]
            if skeleton.get(key).is_floating_point() and not tensors[name].is_floating_point():
                raise CalibError(f"{name} is quantized, and its config gives it no scale")
        settings = LoadStateDictConfig(
            device_map={"": device},
            dtype=skeleton.dtype,
            dtype_plan=skeleton.model._get_dtype_plan(skeleton.dtype),
            weight_mapping=self.names.rules,
        )
        transformers.logging.disable_progress_bar()
        report = convert_and_load_state_dict_in_model(skeleton.model, tensors, settings)[0]
        self._require_loaded(keys, report)
        for key in keys:
            if key not in self.sources:
                skeleton.put(key, skeleton.get(self.tied[key]).data)

    def unload(self, keys: Iterable[str]) -> None:
        """Put NaN in their place, in no memory, so that any use of them shows."""
        for key in keys:
            old = self.skeleton.get(key)
            value = torch.nan if old.is_floating_point() else 0
            filler = torch.full((), value, dtype=old.dtype, device=self.plain.device)
            self.skeleton.put(key, filler.expand(old.shape))

    def _begin_stack(self, key: str, places: dict[str, Tensor]) -> bool:
        """If a tensor is just its experts' matrices, give it memory, and note each one's place.

        Transformers would hold them twice, and take far longer.
        """
        names, shape = self.sources.get(key, []), self.skeleton.shapes[key]
        ways = [self.names.destination(name) for name in names]
        if len(shape) != 3 or not ways or not all(x.only_stacks and x.keys == (key,) for x in ways):
            return False
        parts, numbers = len(ways[0].converter.source_patterns), map(EXPERT_NUMBER.search, names)
        order = [
            int(n[0]) * parts + x.part if n else -1 for n, x in zip(numbers, ways, strict=True)
        ]
        headers, each = [self.plain.headers[name] for name in names], [shape[1] / parts, shape[2]]
        are_alike = all(x.dtype.is_floating_point and list(x.shape) == each for x in headers)
        if not are_alike or sorted(order) != list(range(shape[0] * parts)):
            return False  # and Transformers' loader says what is wrong
        stack = torch.empty(shape, dtype=self.skeleton.dtype, device=self.plain.device)
        matrices = stack.view(len(names), -1, shape[2]).unbind()
        places |= {name: matrices[at] for name, at in zip(names, order, strict=True)}
        self.skeleton.put(key, stack)
        return True

    def _require_loaded(self, keys: Sequence[str], report: Any) -> None:
        if report.mismatched_keys:
            key, stored, needed = min(report.mismatched_keys)
            raise CalibError(
                f"the checkpoint gives {key} the shape {list(stored)}, "
                f"and its config {list(needed)}"
            )
        for key in filter(self.sources.__contains__, keys):
            if key in report.missing_keys or key in report.conversion_errors:
                raise CalibError(f"the checkpoint's tensors do not make a whole {key}")

    def _require_same_layer(self, name: str, key: str) -> None:
        """The digests, the pruning and the writers all take a tensor's layer from its name."""
        parsed, layer = self.plain.checkpoint.parse(name), self.skeleton.layer_of(key)
        if layer is not None and (parsed is None or parsed.layer != layer):
            raise CalibError(f"cannot tell from its name that {name} belongs to layer {layer}")

    def _is_spare(self, name: str) -> bool:
        checkpoint, model = self.plain.checkpoint, self.skeleton.model
        if parsed := checkpoint.parse(name):  # past the last layer that --hf-overrides leaves
            if parsed.layer >= len(self.skeleton.layers):
                return True
        elif checkpoint.is_for_drafts(name) and Config(checkpoint.config).size(*DRAFT_KEYS):
            return True
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        return bool(RECOMPUTED.fullmatch(name)) or any(re.search(rule, name) for rule in ignored)
