"""Watch vLLM's loader, to learn which tensor of a checkpoint goes into which parameter.

Each family has its own loader, which renames, splits and fuses tensors as it likes. But all end in
PyTorch's copy operations. So tensors are tagged with their names, the tags follow what is made of
them, and each write into a parameter is noted.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TAG = "calib_sources"
WRITES = {Tensor.copy_, Tensor.__setitem__, Tensor.fill_, Tensor.zero_}


@dataclass
class Filling:
    """Records what was written into one parameter."""

    regions: dict[tuple[Any, ...], int] = field(default_factory=dict)
    """The bytes of each region, by its offset, shape and strides."""
    sources: dict[str, None] = field(default_factory=dict)
    """The names of the tensors that it got, in order."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    """Those in which they came."""

    @property
    def bytes(self) -> int:
        return sum(self.regions.values())


class LoadTrace(TorchFunctionMode):
    def __init__(self, model: nn.Module, writes: bool) -> None:
        """Prepare to trace a load.

        Without `writes`, the load is a rehearsal, and the parameters stay as they are.
        """
        super().__init__()
        self.writes = writes
        self.parameters = dict(model.named_parameters())
        """As they were before the load, which may replace some."""
        held = [*self.parameters.values(), *model.buffers()]
        self._storages = [tensor.untyped_storage() for tensor in held]
        self._places = set(map(id, self._storages))
        self._fillings = defaultdict[int, Filling](Filling)
        self.fillings = {
            name: self._fillings[id(parameter.untyped_storage())]
            for name, parameter in self.parameters.items()
        }
        self.offered: dict[str, torch.Size] = {}
        """The shape of each tensor that the loader was given."""
        self.taken = Counter[str]()
        """How many of each one's values went into the model."""
        self.zero_biases: set[str] = set()

    def tagged(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self.offered[name] = tensor.shape
            if name.endswith(".bias") and not tensor.any():
                self.zero_biases.add(name)
            tensor = tensor.detach()  # tied weights may be one object under two names
            setattr(tensor, TAG, (name,))
            yield name, tensor

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in WRITES and id(args[0].untyped_storage()) in self._places:
            target = args[0][args[1]] if function is Tensor.__setitem__ else args[0]
            self._note(target, args[-1])
            if not self.writes:
                return args[0]
        if not self.writes and function is Tensor.contiguous and hasattr(args[0], TAG):
            # Loaders transpose 4-bit experts, which for a large model would take minutes.
            result = args[0].new_empty(args[0].shape)
        else:
            result = function(*args, **kwargs or {})
        if function is Tensor.item:  # a loader's way to fill a parameter of one value
            self.taken.update(getattr(args[0], TAG, ()))
        elif function in WRITES:  # into a tensor that the loader builds
            self._pass_on(args, [args[0], args[0]._base])
        elif isinstance(result, Tensor):
            self._pass_on(args, [result])
        elif type(result) in (tuple, list):
            self._pass_on(args, result)
        return result

    def _note(self, target: Tensor, value: Any) -> None:
        filling = self._fillings[id(target.untyped_storage())]
        axes = [(n, step) for n, step in zip(target.shape, target.stride(), strict=True) if n > 1]
        filling.regions[(target.storage_offset(), *axes)] = target.nbytes
        for name in getattr(value, TAG, ()):
            filling.sources[name] = None
            filling.dtypes.add(value.dtype)
            self.taken[name] += value.numel()

    def _pass_on(self, args: tuple[Any, ...], results: Iterable[Any]) -> None:
        inputs = (x for arg in args for x in (arg if type(arg) in (tuple, list) else [arg]))
        if names := tuple({name: None for x in inputs for name in getattr(x, TAG, ())}):
            for result in results:
                if isinstance(result, Tensor):
                    setattr(result, TAG, names)
