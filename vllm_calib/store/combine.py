"""Add up one site of a statistic, from several workers or several runs."""

from collections.abc import Mapping

import numpy as np

from vllm_calib.store.run import Fields
from vllm_calib.store.shares import Place, Span, index_of

EMPTY_KEY = 2**63 - 1
"""The key of a slot of the reservoir that holds nothing."""


class Total:
    """Maxima take the larger, the reservoir the smallest keys, and block outputs all rows.

    Every other field is a sum.
    """

    def __init__(self) -> None:
        self.fields: Fields = {}
        self.blocks: list[Fields] = []

    def add(self, part: Fields, places: Mapping[str, Place] | None = None) -> None:
        if "hidden_states" in part:
            self.blocks.append(labelled(part))
            return
        indices = {
            name: self._room(name, part[name], (places or {}).get(name, {})) for name in part
        }
        for name, index in indices.items():
            if name == "maxima":
                self.fields[name][index] = np.maximum(self.fields[name][index], part[name])
            elif name == "keys":
                self._keep_smallest(part, index[0])
            elif name != "samples":
                self.fields[name][index] += part[name]

    def add_first(self, part: Fields) -> None:
        """Last, a whole site that may have only the first domains."""
        sizes = {name: len(array) for name, array in part.items()}
        self.add(part, {name: {0: Span(0, size, size)} for name, size in sizes.items()})

    def result(self) -> Fields:
        if not self.blocks:
            return self.fields
        numbers, positions = np.concatenate([block["labels"] for block in self.blocks], axis=1)
        rows = [block["hidden_states"] for block in self.blocks]
        rows = [part.astype(rows[0].dtype, copy=False) for part in rows]  # runs may differ in type
        ordered = np.concatenate(rows)[np.lexsort([positions, numbers])]
        return {"hidden_states": ordered, "lengths": np.bincount(numbers)}

    def _room(self, name: str, array: np.ndarray, place: Place) -> tuple[slice, ...]:
        if name not in self.fields:
            shape = list(array.shape)
            for axis, span in place.items():
                shape[axis] = span.size
            self.fields[name] = np.zeros(shape, array.dtype)
            if name == "keys":
                self.fields[name].fill(EMPTY_KEY)
        return index_of(place, array.ndim)

    def _keep_smallest(self, part: Fields, experts: slice) -> None:
        keys, samples = (self.fields[name][experts] for name in ("keys", "samples"))
        for expert, held in enumerate(keys):
            offered = np.concatenate([held, part["keys"][expert]])
            kept = offered.argsort(kind="stable")[: len(held)]
            both = [samples[expert], part["samples"][expert].astype(samples.dtype, copy=False)]
            samples[expert] = np.concatenate(both)[kept]
            held[:] = offered[kept]


def flattened(sites: Mapping[str, Fields]) -> Fields:
    """By the names in a file."""
    return {f"{site}.{name}": array for site in sites for name, array in sites[site].items()}


def labelled(block: Fields) -> Fields:
    """Block outputs with `labels`, the request and the position of each row, for `lengths`."""
    if "labels" in block:
        return block
    lengths = block["lengths"]
    numbers = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(numbers)) - (lengths.cumsum() - lengths)[numbers]
    return {"hidden_states": block["hidden_states"], "labels": np.stack([numbers, positions])}
