"""A checkpoint as the model computes with it: cut to the kept experts, and expanded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.config import stored_quantization
from vllm_calib.models.cutting import Cutter
from vllm_calib.models.quantized.expand import expanded, expanded_shapes
from vllm_calib.models.shape import Shape
from vllm_calib.models.tensor_reader import Entry, TensorReader, entries_of


@dataclass(frozen=True)
class Origin:
    """As plain data, for a worker."""

    folder: str
    small_files: str
    dtype: str
    kept: dict[str, list[int]] = field(default_factory=dict)
    """By layer, if experts are pruned."""


class PlainWeights:
    def __init__(self, origin: Origin, device: torch.device) -> None:
        self.device, self.dtype = device, getattr(torch, origin.dtype)
        config = json.loads(Path(origin.small_files, "config.json").read_bytes())
        shape, folders = Shape(config), (Path(origin.folder), Path(origin.small_files))
        self.checkpoint = Checkpoint(*folders, config, shape.family, len(shape.layers))
        self.stored: dict[str, Any] = stored_quantization(config)
        if not self.stored and (modelopt := folders[1] / "hf_quant_config.json").exists():
            self.stored = json.loads(modelopt.read_bytes()) | {"quant_method": "modelopt"}
        self.kept = {int(layer): kept for layer, kept in origin.kept.items()}
        self.cutter = Cutter(self.checkpoint, self.kept) if self.kept else None
        self.reader = TensorReader(pinned=device.type == "cuda")
        self.entries: dict[str, Entry] = {}
        """By their names after the cut."""
        for entry in entries_of(map(str, self.checkpoint.shards)):
            if name := self.cutter.name_of(entry.name) if self.cutter else entry.name:
                self.entries[name] = entry

    def cut(self, entries: Sequence[Entry]) -> Iterator[tuple[str, Tensor]]:
        for pair in self.reader.read(entries):
            yield from self.cutter.change(*pair) if self.cutter else [pair]

    def read(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """In the order of `names`, which must hold all parts of a quantized matrix."""
        tensors = self.cut([self.entries[name] for name in names])
        return (
            expanded(names, tensors, self.stored, self.dtype, self.device)
            if self.stored
            else tensors
        )

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Of what `read` gives for all names."""
        found = {name: list(entry.shape) for name, entry in self.entries.items()}
        for name, (axis, kept) in self.cutter.cut.items() if self.cutter else ():
            found[name][axis] = len(kept)
        if self.stored:
            told = [entry for name, entry in self.entries.items() if name.endswith(".weight_shape")]
            sizes = {name: tensor.tolist() for name, tensor in self.cut(told)}
            dtypes = {name: entry.dtype for name, entry in self.entries.items()}
            return expanded_shapes(found | sizes, dtypes, self.stored)
        return found
