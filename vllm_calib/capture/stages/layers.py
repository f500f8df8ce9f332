"""Load a stage's decoder layers into the model, and take them out again."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import utils as model_utils
from vllm.model_executor.models.interfaces import supports_pp
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_calib.capture.overrides import early_exit
from vllm_calib.config.streaming import Stages
from vllm_calib.errors import CalibError
from vllm_calib.models.plain_weights import Origin, PlainWeights
from vllm_calib.models.quantized.expand import expanded
from vllm_calib.models.sites import layer_of
from vllm_calib.models.tensor_reader import Entry, TensorReader, entries_of

OUTSIDE = -1
"""The layer of the embedding, the head and the like, which stay loaded."""


class Layers:
    """A layer that is not loaded has a pipeline's placeholder in its place."""

    def __init__(self, loader: Any, config: Any, plan: Stages) -> None:
        self.loader, self.config, self.plan = loader, config, plan
        self.device = torch.empty(0, device=config.device_config.device).device
        self.weights = PlainWeights(Origin(**plan.origin), self.device) if plan.origin else None
        self.reader = (
            self.weights.reader if self.weights else TensorReader(self.device.type == "cuda")
        )
        self.entries = defaultdict[int, list[Entry]](list)
        self.loaded = range(0)
        self.derived: list[Tensor] = []
        """What vLLM has made of the loaded weights."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """vLLM calls this once the model is built. It loads what is outside the layers."""
        self.model: Any = model
        vars(model)["calib_layers"] = self
        self.stack = _stack_of(model, model_config.architecture, self.plan.count)
        self.waiting = dict(enumerate(self.stack.layers))
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        self.places = {
            index: [(each, at) for each in lists for at, held in enumerate(each) if held is layer]
            for index, layer in self.waiting.items()
        }
        """Gemma 4 lists its layers twice."""
        for index in self.waiting:
            self._take_out(index)
        entries: Iterable[Entry] = self.weights.entries.values() if self.weights else ()
        if not (self.weights or isinstance(self.loader, DummyModelLoader)):
            name, revision = model_config.model, model_config.revision
            _, files, is_safetensors = self.loader._prepare_weights(
                name, None, revision, True, None
            )
            if not is_safetensors:
                raise CalibError(f"only safetensors files can be streamed, and {name} has none")
            entries = entries_of(files)
        for entry in entries:
            self.entries[layer_of(f".{entry.name}")].append(entry)
        head: Any = getattr(model, "lm_head", None)
        embedding = [w for name, w in model.named_parameters() if "embed_tokens" in name]
        matrices = [*embedding, *(head.parameters() if head is not None else ())]
        for weight in matrices:
            weight.data.zero_()
        self._fill(model, self.entries[OUTSIDE], matrices)

    def load(self, stage: int) -> None:
        self.unload()
        self.loaded = indices = self.plan.layers(stage)
        layers, matrices = nn.ModuleList(self.waiting.pop(index) for index in indices), []
        for index, layer in zip(indices, layers, strict=True):
            self._put(index, layer)
            for weight, size in vars(layer)["calib_emptied"]:
                weight.untyped_storage().resize_(size)
                weight.data.zero_()
                matrices.append(weight)
        self.stack.start_layer, self.stack.end_layer = indices.start, indices.stop
        model_config = self.config.model_config
        with set_current_vllm_config(self.config), set_default_torch_dtype(model_config.dtype):
            self._fill(layers, self._entries_of(stage), matrices)
            del matrices
            for layer in layers:
                del layer.calib_emptied  # or a weight that vLLM replaces would be held twice
            before = {id(tensor): tensor for tensor in _attributes(layers)}
            process_weights_after_loading(layers, model_config, self.device)
            self.derived = [tensor for tensor in _attributes(layers) if id(tensor) not in before]
        layers.eval()
        if stage + 1 < self.plan.count:
            self.reader.warm(self._entries_of(stage + 1))

    def unload(self) -> None:
        """vLLM keeps the modules, by their names, so their tensors are emptied."""
        for index in self.loaded:
            self.derived += self.stack.layers[index].parameters()
            self._take_out(index)
        for tensor in self.derived:
            tensor.untyped_storage().resize_(0)
        self.derived, self.loaded = [], range(0)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _take_out(self, index: int) -> None:
        self._put(index, early_exit.placeholder())

    def _put(self, index: int, module: nn.Module) -> None:
        for layers, at in self.places[index]:
            layers[at] = module

    def _entries_of(self, stage: int) -> list[Entry]:
        return sorted(entry for index in self.plan.layers(stage) for entry in self.entries[index])

    def _fill(self, modules: nn.Module, entries: list[Entry], matrices: list[Any]) -> None:
        """`matrices` hold zeros. vLLM would not notice if they stayed so."""
        if isinstance(self.loader, DummyModelLoader):
            self.loader.load_weights(modules, self.config.model_config)
            return
        weights, names = self.reader.read(entries), [entry.name for entry in entries]
        if self.weights and (cutter := self.weights.cutter):
            weights, names = (
                self.weights.cut(entries),
                list(filter(None, map(cutter.name_of, names))),
            )
        if stored := self.plan.quantization:
            weights = expanded(names, weights, stored, self.config.model_config.dtype, self.device)
        model_utils._model_to_pp_missing_layer_names.clear()
        filled, wanted = self.model.load_weights(weights) or (), set(map(id, matrices))
        for name, weight in self.model.named_parameters():
            if id(weight) in wanted and name not in filled and not weight.view(torch.uint8).any():
                raise CalibError(f"the checkpoint has no tensor for {name}")


def _stack_of(model: nn.Module, architecture: str, stages: int) -> Any:
    """The module that runs the decoder layers from its start_layer to its end_layer."""
    found = [
        module
        for module in model.modules()
        if isinstance(layers := getattr(module, "layers", None), nn.ModuleList)
        and "end_layer" in vars(module)
        and hasattr(layers[0], "calib_emptied")
    ]
    if not supports_pp(model) or len(found) != 1:
        raise CalibError(f"{architecture} cannot be streamed: vLLM has no pipeline stages for it")
    for module in model.modules() if stages > 1 else ():
        if getattr(module, "kv_sharing_target_layer_name", None) or getattr(module, "skip_topk", 0):
            raise CalibError(f"{architecture} cannot be streamed: its layers share their attention")
    return found[0]


def _attributes(modules: nn.Module) -> list[Tensor]:
    values = (value for module in modules.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, Tensor)]
