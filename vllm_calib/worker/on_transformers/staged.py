"""Run some of a model's layers, through the model's own forward pass.

That pass knows the masks, the positions and what each layer hands to the next. So it always runs
from the start. The layers before the stage only give back what the last of them once gave, and the
first layer after the stage ends the pass.
"""

from collections.abc import MutableMapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from vllm_calib.errors import CalibError
from vllm_calib.models.derived.skeleton import Skeleton
from vllm_calib.store.predictions import PROVEN_POSITIONS


class Passed(NamedTuple):
    """All that one stage hands to the next."""

    tensors: list[Tensor]
    form: tuple[Any, list[Any]]
    """How they are nested: a tree, and its leaves, with ... in the place of each tensor."""

    @classmethod
    def of(cls, state: Any) -> "Passed":
        leaves, tree = pytree.tree_flatten(state)
        constants = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for leaf in constants:
            if leaf is not ... and not isinstance(leaf, bool | int | float | str | None):
                raise CalibError(f"its layers pass on a {type(leaf).__name__}")
        return cls([leaf for leaf in leaves if isinstance(leaf, Tensor)], (tree, constants))

    def nested(self) -> Any:
        (tree, constants), tensors = self.form, iter(self.tensors)
        return pytree.tree_unflatten([next(tensors) if x is ... else x for x in constants], tree)


class Outcome(NamedTuple):
    passed: Passed | None
    """For the next stage, if there is one."""
    head_input: Tensor | None = None
    logits: Tensor | None = None
    """Of the first positions only. All of a long prompt's would not fit a GPU."""


class _Ended(Exception):
    """Leaves the forward pass with an outcome."""


class StagedModel:
    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self.output: Any = None
        """What the last layer gave."""
        self.shared: Any = None
        self.head_input: Tensor | None = None
        for index, layer in enumerate(skeleton.layers):
            layer.forward = partial(self._call_layer, index, layer.forward)
        skeleton.head.register_forward_pre_hook(self._before_head)

    def run(
        self, ids: Tensor, layers: range, before: Passed | None, wants_logits: bool = False
    ) -> Outcome:
        self.layers, self.wants_logits, self.next_layer = layers, wants_logits, 0
        self.output, self.shared = before.nested() if before else (None, {})
        self.first_keys: dict[str, set[Any]] = {}
        try:
            logits = self.skeleton.model(input_ids=ids, use_cache=False).logits
            return Outcome(None, self.head_input, logits)
        except _Ended as ended:
            return ended.args[0]
        finally:
            self.output = self.shared = self.head_input = None

    def _call_layer(self, index: int, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        """Layers may also leave tensors for later ones in a dictionary, as Gemma 4's keys are."""
        if index != self.next_layer:
            raise CalibError("it does not run each of its layers once, in their order")
        self.next_layer += 1
        mappings = {name: x for name, x in keywords.items() if isinstance(x, MutableMapping)}
        for name, mapping in mappings.items():
            self.first_keys.setdefault(name, set(mapping))
        if index < self.layers.start:
            return self.output
        if index == self.layers.start:
            for name in self.shared.keys() & mappings.keys():
                mappings[name].update(self.shared[name])
        self.output = forward(*arguments, **keywords)
        if index == self.layers[-1] < len(self.skeleton.layers) - 1:
            added = {
                name: {key: value for key, value in x.items() if key not in self.first_keys[name]}
                for name, x in mappings.items()
            }
            raise _Ended(Outcome(Passed.of((self.output, added))))
        return self.output

    def _before_head(self, module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self.head_input = arguments[0]
        if not self.wants_logits:
            raise _Ended(Outcome(None, self.head_input))
        return arguments[0][:, :PROVEN_POSITIONS], *arguments[1:]
