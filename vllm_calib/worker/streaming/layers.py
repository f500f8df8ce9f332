"""Load a stage's decoder layers into the model, and take them out again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import utils as model_utils
from vllm.model_executor.models.interfaces import supports_pp
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_calib.config.streaming import Stages
from vllm_calib.errors import CalibError
from vllm_calib.models.sites import DECODER_TENSOR, layer_of
from vllm_calib.system.refusals import passed_on
from vllm_calib.worker.loading.audit import LoadAudit
from vllm_calib.worker.loading.tracing import LoadTrace
from vllm_calib.worker.overrides import early_exit
from vllm_calib.worker.streaming.weights import StageWeights

OUTSIDE = -1
"""The layer of the embedding, the head and the like, which stay loaded."""


class Layers:
    """Loads and unloads a streamed model's layers.

    A layer that is not loaded has a pipeline's placeholder in its place.
    """

    def __init__(self, loader: Any, config: Any, plan: Stages) -> None:
        self.loader, self.config, self.plan = loader, config, plan
        self.device = torch.empty(0, device=config.device_config.device).device
        self.weights: StageWeights | None = None
        """None for dummy weights."""
        self.unused_biases: set[str] = set()
        self.loaded = range(0)
        self.derived: list[Tensor] = []
        """What vLLM has made of the loaded weights."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """Load what is outside the layers. vLLM calls this once the model is built."""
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
        if not isinstance(self.loader, DummyModelLoader):
            with passed_on():
                self.weights = StageWeights(self.loader, model_config, self.plan, self.device)
                self._rehearse(self.weights)
        self._fill(model, [OUTSIDE])

    def load(self, stage: int) -> None:
        self.unload()
        self._empty_cache()  # which holds what a solver has left
        self.loaded = indices = self.plan.layers(stage)
        layers = nn.ModuleList(self.waiting.pop(index) for index in indices)
        for index, layer in zip(indices, layers, strict=True):
            self._put(index, layer)
            for weight, size in vars(layer)["calib_emptied"]:
                weight.untyped_storage().resize_(size)
                weight.data.zero_()  # for the padding that some kernels have
        self.stack.start_layer, self.stack.end_layer = indices.start, indices.stop
        model_config = self.config.model_config
        with set_current_vllm_config(self.config), set_default_torch_dtype(model_config.dtype):
            self._fill(layers, indices)
            for layer in layers:
                del layer.calib_emptied  # or a weight that vLLM replaces would be held twice
            before = {id(tensor): tensor for tensor in _attributes(layers)}
            process_weights_after_loading(layers, model_config, self.device)
            self.derived = [tensor for tensor in _attributes(layers) if id(tensor) not in before]
        layers.eval()
        if self.weights and stage + 1 < self.plan.count:
            self.weights.read_ahead(self.plan.layers(stage + 1))

    def unload(self) -> None:
        """Unload the layers by emptying their tensors, since vLLM keeps the modules by name."""
        if not self.loaded:
            return
        for index in self.loaded:
            self.derived += self.stack.layers[index].parameters()
            self._take_out(index)
        for tensor in self.derived:
            tensor.untyped_storage().resize_(0)
        self.derived, self.loaded = [], range(0)
        self._empty_cache()

    def _empty_cache(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _take_out(self, index: int) -> None:
        self._put(index, early_exit.placeholder())

    def _put(self, index: int, module: nn.Module) -> None:
        for layers, at in self.places[index]:
            layers[at] = module

    def _fill(self, modules: nn.Module, layers: Iterable[int]) -> None:
        if self.weights is None:
            self.loader.load_weights(modules, self.config.model_config)
        else:
            self._load_weights(self.weights.read(layers))

    def _load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        model_utils._model_to_pp_missing_layer_names.clear()
        self.model.load_weights(weights)

    def _rehearse(self, weights: StageWeights) -> None:
        """Audit the load of every layer now, on stand-ins, and not after hours of work."""
        count, built = len(self.waiting), self.plan.bounds[-1]
        for index in range(built):
            self._put(index, self.waiting[index])
        with (
            towers_in_place(self.model, self.plan.writes_towers),
            set_current_vllm_config(self.config),
        ):
            trace = LoadTrace(self.model, writes=False)
            audit = LoadAudit(self.model, self.config, trace)
            for index in range(built):
                self._take_out(index)
            for index in [OUTSIDE, *range(built)]:
                with self._with_memory(index), trace:
                    self._load_weights(trace.tagged(weights.stand_ins([index])))
            others = sorted(weights.loaded_names.keys() - {OUTSIDE, *range(built)})
            rest = trace.tagged(weights.stand_ins(others))
            with trace:  # a tower may be deeper than the decoder
                self._load_weights((n, x) for n, x in rest if not DECODER_TENSOR.fullmatch(n))
        for name in trace.parameters:
            index = layer_of(f".{name}")
            try:
                audit.require_filled([name])
            except CalibError as error:
                where = (
                    f"layer {index} of {count}" if DECODER_TENSOR.fullmatch(name) else "the model"
                )
                raise CalibError(f"cannot load {where}: {error}") from error
        audit.require_used(set(range(built, count)))
        in_layers = filter(DECODER_TENSOR.fullmatch, trace.zero_biases)
        self.unused_biases = {name for name in in_layers if not trace.taken[name]}

    @contextmanager
    def _with_memory(self, index: int) -> Iterator[None]:
        """Put a layer in for a moment. A loader cannot slice a parameter that has no memory."""
        if index == OUTSIDE:
            yield
            return
        emptied = vars(self.waiting[index])["calib_emptied"]
        self._put(index, self.waiting[index])
        for weight, size in emptied:
            weight.untyped_storage().resize_(size)
        yield
        for weight, _ in emptied:
            weight.untyped_storage().resize_(0)
        self._take_out(index)


@contextmanager
def towers_in_place(model: nn.Module, wanted: bool) -> Iterator[None]:
    """Put in the vision and audio towers, which vLLM has built without memory and left out."""
    left_out = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if wanted and isinstance(child, model_utils.StageMissingLayer)
    ]
    for parent, name, child in left_out:
        parent._modules[name] = vars(child)["module"]
    yield
    for parent, name, child in left_out:
        parent._modules[name] = child


def _stack_of(model: nn.Module, architecture: str, stages: int) -> Any:
    """Find the module that runs the decoder layers from its start_layer to its end_layer."""
    stacks = [
        module
        for module in model.modules()
        if isinstance(layers := getattr(module, "layers", None), nn.ModuleList)
        and "end_layer" in vars(module)
        and hasattr(layers[0], "calib_emptied")
    ]
    if not supports_pp(model) or len(stacks) != 1:
        raise CalibError(f"{architecture} cannot be streamed: vLLM has no pipeline stages for it")
    for module in model.modules() if stages > 1 else ():
        if getattr(module, "kv_sharing_target_layer_name", None) or getattr(module, "skip_topk", 0):
            raise CalibError(f"{architecture} cannot be streamed: its layers share their attention")
    return stacks[0]


def _attributes(modules: nn.Module) -> list[Tensor]:
    values = (value for module in modules.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, Tensor)]
