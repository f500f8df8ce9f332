"""Run the loaded layers as one stage of a pipeline, whose other stages come before and after."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.sequence import IntermediateTensors

from vllm_calib.config.settings import Settings
from vllm_calib.config.streaming import Stages, hidden_name
from vllm_calib.errors import CalibError
from vllm_calib.worker.streaming.hidden_states import HiddenStates

HIDDEN, RESIDUAL = "hidden_states", "residual"


class Pipeline:
    def __init__(self, runner: Any, plan: Stages, settings: Settings) -> None:
        self.runner, self.plan, self.settings = runner, plan, settings
        self.layers, self.stage = runner.model.calib_layers, 0
        self.caches: list[tuple[Tensor, set[int]]] = []
        """The KV cache's memory, and the stages that use each tensor."""
        self.compressor: Any = None
        """For `compress`: what quantizes each stage. It outlives the stages' sessions."""
        self.dtype = runner.model_config.dtype
        empty = runner.model.make_empty_intermediate_tensors(1, self.dtype, runner.device).tensors
        if plan.count > 1 and "per_layer_inputs" in empty:  # vLLM's later stages would drop them
            raise CalibError(
                "this model cannot be streamed: each layer has an embedding of its own"
            )
        self.adds_residual = plan.adds_residual and RESIDUAL in empty
        self.shapes = {name: tensor.shape[1:] for name, tensor in empty.items()}
        if self.adds_residual:
            del self.shapes[RESIDUAL]
        row_bytes = sum(map(prod, self.shapes.values())) * self.dtype.itemsize
        is_first_rank = get_tp_group().rank_in_group == 0
        self.states = HiddenStates(
            row_bytes, runner.device, is_first_rank, plan.on_device, plan.is_resumable
        )
        if runner.device.type == "cuda":
            reuse_freed_blocks()
        self.layers.load(0)

    @property
    def is_last(self) -> bool:
        return self.stage == self.plan.count - 1

    def open(self, stage: int, lengths: list[int], saves: bool) -> bool:
        """Open the next stage, and tell whether its input is whole.

        `lengths` has each prompt's tokens.
        """
        runner, folder = self.runner, Path(self.plan.folder)
        if not folder.is_dir():
            raise CalibError(f"a worker cannot reach {folder}: all need it at the same path")
        if stage != self.stage:
            if runner.calib is not None:
                runner.calib.release()
            self.stage = stage
            self.layers.load(stage)
            for tensor, _ in self.caches:  # the last stage may have kept another dtype there
                tensor.zero_()
            if runner.calib is not None:
                runner.calib = type(runner.calib)(runner, self.settings)
                runner.calib.take_memory(None)
        layers = self.plan.layers(stage)
        target = None if self.is_last else folder / hidden_name(layers.stop)
        self.states.begin_stage(lengths, folder / hidden_name(layers.start), target, saves)
        return layers.start == 0 or self.states.has_whole_input()

    def forward(self, **inputs: Any) -> Tensor:
        """Run the loaded layers for a real step. A dummy run takes them for the whole model."""
        self.places = places = self.states.places(self.runner)
        is_first = self.layers.loaded.start == 0
        if not is_first:
            inputs["intermediate_tensors"] = self._unpacked(self.states.read(places))
        with _as_stage(is_first, self.is_last):
            output = self.runner.model(**inputs)
        if self.is_last:
            return output
        self.states.write(places, self._packed(output.tensors))
        # For the sampler, whose token nobody reads.
        shape = len(places.rows), self.runner.model_config.get_hidden_size()
        return torch.zeros(shape, dtype=self.dtype, device=self.runner.device)

    def _packed(self, given: dict[str, Tensor]) -> Tensor:
        tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
        if self.adds_residual and RESIDUAL in tensors:
            tensors[HIDDEN] = tensors[HIDDEN] + tensors.pop(RESIDUAL)
        if RESIDUAL in self.shapes and RESIDUAL not in tensors:
            tensors[RESIDUAL] = torch.zeros_like(tensors[HIDDEN])
        if tensors.keys() != self.shapes.keys() or {t.dtype for t in tensors.values()} != {
            self.dtype
        }:
            raise CalibError("this model cannot be streamed: its stages pass on unforeseen tensors")
        return torch.cat([tensors[name].flatten(1) for name in self.shapes], 1).view(torch.uint8)

    def _unpacked(self, rows: Tensor) -> IntermediateTensors:
        parts = rows.view(self.dtype).split([prod(shape) for shape in self.shapes.values()], 1)
        tensors = {
            name: part.unflatten(1, shape).contiguous()
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
        if self.adds_residual:
            tensors[RESIDUAL] = torch.zeros_like(tensors[HIDDEN])
        return IntermediateTensors(tensors)


def reuse_freed_blocks() -> None:
    """Lift the limit that vLLM puts on PyTorch's allocator until the model has loaded.

    Under it, each passing tensor of 1 to 10 MiB takes 20 MiB anew, and a stage has thousands.
    """
    torch._C._accelerator_setAllocatorSettings(f"max_split_size_mb:{1 << 30}")


@contextmanager
def _as_stage(is_first: bool, is_last: bool) -> Iterator[None]:
    """Tell the model, but not the runner, that there are ranks before and after this one."""
    group = get_pp_group()
    ranks, group.ranks = group.ranks, [-1] * (not is_first) + group.ranks + [-1] * (not is_last)
    try:
        yield
    finally:
        group.ranks = ranks
