"""Read a checkpoint as the model computes with it: without pruned experts, and dequantized."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_calib.checkpoint.catalog import Catalog
from vllm_calib.checkpoint.companions import without_paths
from vllm_calib.checkpoint.cutting import Cutter
from vllm_calib.checkpoint.files import hub_folders
from vllm_calib.checkpoint.headers import Header, StoredTensor, stored_tensors
from vllm_calib.checkpoint.quantized import MODELOPT_CONFIG, quantization_of
from vllm_calib.checkpoint.quantized.expand import Expansion
from vllm_calib.checkpoint.tensor_reader import AHEAD_BYTES, TensorReader
from vllm_calib.checkpoint.tensors import Checkpoint
from vllm_calib.models.config import text_part
from vllm_calib.models.family import Family
from vllm_calib.models.shape import Shape

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Origin:
    """Says where the weights come from, as plain data that a worker can be sent."""

    folder: str
    small_files: str
    dtype: str
    kept: dict[str, list[int]] = field(default_factory=dict)
    """The experts that each layer keeps. It is empty if none is pruned."""


def fetched(model: str, engine_args: Mapping[str, Any], dtype: torch.dtype) -> Origin:
    """Find a model's files, and download them if it is on the hub."""
    small = large = Path(model)
    if not small.exists():
        small, large = hub_folders(
            model, *map(engine_args.get, ("revision", "download_dir", "hf_token"))
        )
    return Origin(str(large.absolute()), str(small.absolute()), str(dtype).removeprefix("torch."))


def plain_config(catalog: Catalog, config: dict[str, Any]) -> dict[str, Any]:
    """Give the config of a model's plain weights, which counts no draft layers that it lacks."""
    config = copy.deepcopy(without_paths(config))
    text = text_part(config)
    for part in config, text:
        part.pop("quantization_config", None)
        part.pop("expert_dtype", None)  # DeepSeek-V4's, which is part of its quantization
    if not any(map(catalog.is_for_drafts, catalog.headers)):  # Transformers saves none
        text |= {key: 0 for key in catalog.family.draft_keys if text.get(key)}
    return config


class StoredWeights:
    """Reads the tensors of some safetensors files as they are stored, less any pruned experts."""

    def __init__(self, files: Iterable[str], cutter: Cutter | None = None) -> None:
        self.cutter, self.reader = cutter, TensorReader()
        self.entries: dict[str, StoredTensor] = {}
        """By their names after the cut."""
        for entry in stored_tensors(files):
            if name := cutter.name_of(entry.name) if cutter else entry.name:
                self.entries[name] = entry

    def read(
        self, names: Sequence[str], device: torch.device = CPU
    ) -> Iterator[tuple[str, Tensor]]:
        """Give these on the `device`, but for very large ones, which stay on the host."""
        for pair in self.reader.read([self.entries[name] for name in names], device):
            yield from self._cut(*pair)

    def read_to_device(
        self, names: Sequence[str], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Give these on the `device`, also the very large ones, which come first."""
        is_large = {name: self.entries[name].size > AHEAD_BYTES for name in names}
        for entry in (self.entries[name] for name in names if is_large[name]):
            self.reader.stop_warming([entry])
            yield from self._cut(entry.name, self.reader.read_large(entry, device))
        yield from self.read([name for name in names if not is_large[name]], device)

    def _cut(self, name: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        return self.cutter.change(name, tensor) if self.cutter else [(name, tensor)]

    @cached_property
    def headers(self) -> dict[str, Header]:
        if self.cutter:
            return self.cutter.headers()
        return {name: entry.header for name, entry in self.entries.items()}

    def expansion(self, stored: Mapping[str, Any], dtype: torch.dtype) -> Expansion:
        """Recognize all tensors as what this quantization_config describes, or refuse them."""
        names = [name for name in self.entries if name.endswith(".weight_shape")]
        sizes = {name: Header(x.dtype, x.flatten().tolist()) for name, x in self.read(names)}
        return Expansion(self.headers | sizes, stored, dtype)


class PlainWeights:
    def __init__(self, origin: Origin, device: torch.device, family: Family | None = None) -> None:
        """Open the checkpoint. `family` takes the place of the one that the config names."""
        self.device, self.dtype = device, getattr(torch, origin.dtype)
        config = json.loads(Path(origin.small_files, "config.json").read_bytes())
        shape, folders = Shape(config), (Path(origin.folder), Path(origin.small_files))
        self.checkpoint = Checkpoint(*folders, config, family or shape.family, len(shape.layers))
        quantization = quantization_of(config, folders[1] / MODELOPT_CONFIG)
        kept = {int(layer): experts for layer, experts in origin.kept.items()}
        cutter = Cutter(self.checkpoint, kept) if kept else None
        self.stored = StoredWeights(map(str, self.checkpoint.shards), cutter)
        self.expansion = self.stored.expansion(quantization, self.dtype)
        self.headers = self.expansion.headers
        """The headers of the tensors that `read` gives."""

    def read(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Read in about the order of `names`, which must hold all parts of a quantized matrix."""
        return self.expansion.expand(self.stored.read(names, self.device), self.device)

    def read_whole(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Read these of `headers` to the device, from whatever codes and scales they have."""
        parts = [part for name in names for part in self._stored_names[name]]
        return self.expansion.expand(self.stored.read_to_device(parts, self.device), self.device)

    def warm(self, names: Iterable[str]) -> None:
        """Let the disk read these of `headers` ahead."""
        parts = (part for name in names for part in self._stored_names[name])
        self.stored.reader.warm([self.stored.entries[part] for part in parts])

    def input_rounding(self, name: str) -> Callable[[Tensor], Tensor] | None:
        """Return None: the inputs of a model that is being calibrated are not rounded."""
        return None

    @cached_property
    def _stored_names(self) -> dict[str, list[str]]:
        names = defaultdict[str, list[str]](list)
        for name in self.stored.entries:
            matrix = self.expansion.matrices.get(name)
            names[matrix.name if matrix else name].append(name)
        return names
