"""One layer's tensors, which are read and expanded while the solver works on those before."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from vllm_calib.models.plain_weights import PlainWeights
from vllm_calib.models.quantized.expand import split_name
from vllm_calib.models.targets import FIRST, SECOND, Unit


class LayerWeights:
    """The device holds only the expanded matrices that are about to be solved."""

    def __init__(
        self, weights: PlainWeights, names: Sequence[str], units: Mapping[str, Unit]
    ) -> None:
        self.checkpoint, self.splits = weights.checkpoint, FIRST in units
        self.places = {name: place for place, name in enumerate(_in_order_of_solving(units))}
        self.held: dict[str, Tensor] = {}
        ordered = sorted(names, key=lambda n: self.places.get(f"{split_name(n)[0]}.weight", -1))
        self.unread = weights.read(ordered)

    def take(self, name: str) -> Tensor:
        while name not in self.held:
            self._hold(*next(self.unread))
        return self.held.pop(name)

    def rest(self) -> dict[str, Tensor]:
        for pair in self.unread:
            self._hold(*pair)
        return self.held

    def _hold(self, name: str, tensor: Tensor) -> None:
        # vLLM reads no stacked scales.
        for part, x in self.checkpoint.split(name, tensor) if self.splits else [(name, tensor)]:
            self.held[part] = x if part in self.places else x.cpu()


def _in_order_of_solving(units: Mapping[str, Unit]) -> Iterator[str]:
    for expert in sorted(units[FIRST].parts) if FIRST in units else ():
        yield from (*units[FIRST].parts[expert], *units[SECOND].parts[expert])
    for key, unit in units.items():
        yield from () if key in (FIRST, SECOND) else unit.names
