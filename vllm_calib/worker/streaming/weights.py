"""Read the tensors from which a streamed model's layers are filled."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights, StoredWeights
from vllm_calib.config.streaming import Stages
from vllm_calib.models.sites import layer_of
from vllm_calib.worker.loading.expanding import safetensors_files


class StageWeights:
    def __init__(self, loader: Any, model_config: Any, plan: Stages, device: torch.device) -> None:
        self.device = device
        self.plain = PlainWeights(Origin(**plan.origin), device) if plan.origin else None
        """What `compress` solves. The model itself may run in FP8."""
        if self.plain:
            self.stored = self.plain.stored
        else:
            files = safetensors_files(loader, model_config)
            self.stored = StoredWeights(files)
        quantization, dtype = plan.quantization, model_config.dtype
        self.expansion = self.stored.expansion(quantization, dtype) if quantization else None
        self.names = _by_layer(self.stored.entries)
        self.headers = (self.expansion or self.stored).headers
        self.loaded_names = _by_layer(self.headers)

    def read(self, layers: Iterable[int]) -> Iterator[tuple[str, Tensor]]:
        tensors = self.stored.read(self._in_order_on_disk(layers), self.device)
        return self.expansion.expand(tensors, self.device) if self.expansion else tensors

    def read_ahead(self, layers: Iterable[int]) -> None:
        self.stored.reader.warm([self.stored.entries[n] for n in self._in_order_on_disk(layers)])

    def stand_ins(self, layers: Iterable[int]) -> Iterator[tuple[str, Tensor]]:
        """Give tensors like those of `read`, in memory that is never touched.

        Only biases are real. GPTQ writes zeros for a module that has none, which may go unused.
        """
        names = [name for layer in layers for name in self.loaded_names[layer]]
        biases = dict(self.stored.read([name for name in names if name.endswith(".bias")]))
        for name in names:
            dtype, shape = self.headers[name]
            yield name, biases[name] if name in biases else torch.empty(shape, dtype=dtype)

    def _in_order_on_disk(self, layers: Iterable[int]) -> list[str]:
        names = (name for layer in layers for name in self.names[layer])
        return sorted(names, key=self.stored.entries.__getitem__)


def _by_layer(names: Iterable[str]) -> defaultdict[int, list[str]]:
    layers = defaultdict[int, list[str]](list)
    for name in names:
        layers[layer_of(f".{name}")].append(name)
    return layers
