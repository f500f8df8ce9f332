"""Describe a run's model, settings and device, with vLLM's and the driver's defaults."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import psutil

from vllm_calib.checkpoint.runner_choice import RunnerChoice, choose_runner
from vllm_calib.config.defaults import CPU_BATCH_TOKENS, FIRST_WITH_FP8, GIB
from vllm_calib.config.runner import TRANSFORMERS
from vllm_calib.config.settings import Settings
from vllm_calib.errors import CalibError
from vllm_calib.models.config import Quantization
from vllm_calib.models.families.undescribed import UNDESCRIBED
from vllm_calib.models.shape import DTYPE_BYTES, Shape
from vllm_calib.planning.on_transformers import squared_heads
from vllm_calib.system import gpus

UTILIZATION = 0.92
USUAL_CONTEXT = 4096
"""What `run` sets for prompts of 2,048 tokens."""
NOT_PLANNED = (
    "cpu_offload_gb",
    "offload_group_size",
    "num_gpu_blocks_override",
    "decode_context_parallel_size",
    "model_impl",
)


class Device(NamedTuple):
    name: str
    total: int
    free: int
    is_gpu: bool = True
    has_fp8: bool = True

    @classmethod
    def of_this_machine(cls, workers: int) -> "Device":
        """Describe the fullest of the GPUs that so many workers would take."""
        if cards := gpus.visible()[:workers]:
            gpu = min(cards, key=lambda gpu: gpu.free)
            return cls(gpu.name, gpu.total, gpu.free, has_fp8=gpu.capability >= FIRST_WITH_FP8)
        memory, swap = psutil.virtual_memory(), psutil.swap_memory()
        return cls("CPU", memory.total + swap.total, memory.available + swap.free, False)


@dataclass(frozen=True)
class Setup:
    shape: Shape
    settings: Settings
    given: dict[str, Any]
    """Keywords of vLLM's EngineArgs."""
    device: Device
    is_expanded: bool = False
    """Whether quantized weights are expanded as they load."""
    chosen: RunnerChoice | None = None
    """The runner, if the job has settled on one."""
    stays_quantized: bool = False
    """Whether stages keep weights as they are, where they would otherwise expand them."""

    def __post_init__(self) -> None:
        if not 0 < self.utilization <= 1:
            raise CalibError("--gpu-memory-utilization must be above 0 and at most 1")
        if self.shape.heads % self.tensors:
            heads = self.shape.heads
            raise CalibError(f"{heads} attention heads do not divide among {self.tensors} ranks")
        if self.stages > len(self.shape.layers):
            raise CalibError(f"{len(self.shape.layers)} layers cannot fill {self.stages} stages")

    @cached_property
    def runner(self) -> RunnerChoice:
        return self.chosen or choose_runner(self.shape.config, self.given)

    @property
    def on_transformers(self) -> bool:
        return self.runner.name == TRANSFORMERS

    @property
    def tensors(self) -> int:
        return _count(self.given, "tensor_parallel_size") or 1

    @property
    def stages(self) -> int:
        return _count(self.given, "pipeline_parallel_size") or 1

    @property
    def engines(self) -> int:
        return _count(self.given, "data_parallel_size") or 1

    @property
    def utilization(self) -> float:
        return self.given.get("gpu_memory_utilization", UTILIZATION)

    @property
    def fixed_cache(self) -> int:
        return _count(self.given, "kv_cache_memory_bytes")

    @property
    def context(self) -> int:
        longest = self.given.get("max_model_len") or 0
        return longest if longest > 0 else min(self.shape.positions or 1 << 20, USUAL_CONTEXT)

    @property
    def step_tokens(self) -> int:
        if given := _count(self.given, "max_num_batched_tokens"):
            return given
        if not self.device.is_gpu:
            return CPU_BATCH_TOKENS
        if self.on_transformers:
            return 4096 if squared_heads(self.shape) else 16384 if self._is_large else 8192
        return min(16384 if self._is_large else 8192, self._sequences * self.context)

    @property
    def sequences(self) -> int:
        return min(self._sequences, self.step_tokens)

    @property
    def has_graphs(self) -> bool:
        return self.device.is_gpu and not self.given.get("enforce_eager")

    @property
    def value_bytes(self) -> int:
        name = str(self.given.get("dtype")).removeprefix("torch.")
        return DTYPE_BYTES.get(name, 2 if self.device.is_gpu else 4)

    @property
    def cache_bytes(self) -> int:
        stored = self.shape.config.get("quantization_config") or {}
        is_fp8 = (
            stored.get("kv_cache_scheme") and not self.is_expanded
        ) or "fp8" in self.given.get("kv_cache_dtype", "")
        return 1 if is_fp8 else self.value_bytes

    @cached_property
    def quantization(self) -> Quantization:
        if self.is_expanded:
            return Quantization(None, None)
        return Quantization.of(self.shape.config, self.given.get("quantization"))

    @property
    def doubt(self) -> str | None:
        """Say why the figures may be far off, if they may."""
        if self.shape.family is UNDESCRIBED:
            return f"{self.shape.architecture} is sized as if it were like Llama or Qwen3MoE"
        if self.quantization.method and not self.quantization.is_fp8:
            return f"the size of {self.quantization.method} weights is a guess"
        unknown = (name for name in NOT_PLANNED if self.given.get(name))
        return next((f"it leaves out --{name.replace('_', '-')}" for name in unknown), None)

    def layers_of(self, stage: int) -> range:
        """Return a pipeline stage's layers.

        vLLM gives any remainder to the stages before the last.
        """
        layers = len(self.shape.layers)
        if (last := self.settings.last_layer(layers)) is not None:
            return range(last + 1)
        each, odd = divmod(layers, self.stages)
        sizes = [each + (1 < self.stages - index <= odd + 1) for index in range(self.stages)]
        return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))

    @property
    def _sequences(self) -> int:
        return _count(self.given, "max_num_seqs") or (1024 if self._is_large else 256)

    @property
    def _is_large(self) -> bool:
        device = self.device
        return device.is_gpu and device.total >= 70 * GIB and "a100" not in device.name.lower()


def workers_of(given: dict[str, Any]) -> int:
    tensors, stages, engines = (
        _count(given, f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline", "data")
    )
    return tensors * stages * engines


def _count(given: dict[str, Any], name: str) -> int:
    """Read an engine argument that must be at least 1, or return 0 if it is not given."""
    if (value := given.get(name)) is not None and value < 1:
        raise CalibError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    return value or 0
