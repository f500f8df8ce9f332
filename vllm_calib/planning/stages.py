"""Decide whether to stream a model, and how many layers each stage has."""

from dataclasses import dataclass, replace
from enum import Enum
from operator import add, le, sub
from typing import Any, NamedTuple

import psutil

from vllm_calib.checkpoint.quantized import not_expandable
from vllm_calib.config.defaults import COVARIANCE_SHARES, GIB
from vllm_calib.config.registry import COVARIANCE, STATISTICS, reads_experts
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.errors import CalibError
from vllm_calib.models.config import Config, stored_quantization
from vllm_calib.models.families import FAMILIES
from vllm_calib.models.layers import Layer
from vllm_calib.models.shape import Shape
from vllm_calib.planning import on_transformers
from vllm_calib.planning.fit import CUDA_CONTEXT, Fit, fit
from vllm_calib.planning.memory import Worker, layer_weights
from vllm_calib.planning.setup import Setup, workers_of
from vllm_calib.quantization import memory as solver
from vllm_calib.statistics.layer_groups import split_evenly
from vllm_calib.system.sizes import size_text

CPU_SHARE = 0.6
"""Of the free memory, for the CPU engine. The rest is for the driver and the system's cache."""
LOADING = 0.35
"""Of a layer's weights: copies that are made while it loads."""
TRANSFORMERS_LOADING = 1.0
"""The same where Transformers transposes or splits the checkpoint's tensors."""
CONFLICTS = {
    "enable_eplb": "--enable-eplb",
    "cpu_offload_gb": "--cpu-offload-gb",
    "offload_group_size": "--offload-group-size",
    "compilation_config": "--compilation-config",
    "optimization_level": "--optimization-level",
}
STEP_ARGUMENTS = "max_num_batched_tokens", "max_num_seqs"
SMALLER_STEPS = (4096, 128), (2048, 64), (1024, 64)
"""For a layer that does not fit with vLLM's own step. They are slower, and need less memory."""
LARGER_STEP, LEAST_LARGER_STEPS = 32768, 8
"""The fastest cards finish half as many tokens of a narrow model before the host has more ready."""
CLAMPS = "DeepseekV4"
LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral", "dummy")


class HiddenPlace(Enum):
    """Names the fastest place that has room for the hidden states between two stages."""

    DEVICE = "on the device"
    HOST = "in host memory"
    DISK = "on disk"


class Gathered(NamedTuple):
    """Counts the bytes that each layer holds for the solver until all tokens have passed."""

    on_device: list[int]
    expert_inputs: list[int]
    has_inputs_on_device: bool


@dataclass(frozen=True)
class Streamed:
    why: str
    setup: Setup
    """As the engine sees the model: unquantized, if it is expanded."""
    bounds: list[int]
    memory: Fit
    """Of the largest stage."""
    spare: int
    cache_bytes: int
    """What vLLM is told, which counts every layer."""
    hidden_bytes: int
    hidden_place: HiddenPlace
    quantization: dict[str, Any] | None
    keeps_inputs_on_device: bool = False
    """For `compress`: those of the experts."""
    solver_room: int = 0

    @property
    def disk_bytes(self) -> int:
        """Count the hidden states' bytes on the disk.

        A stage's input is kept until its output is whole.
        """
        stages = len(self.bounds) - 1
        return self.hidden_bytes * min(stages - 1 + (self.bounds[0] > 0), 2)

    def __str__(self) -> str:
        stages = len(self.bounds) - 1
        most = max(stop - start for start, stop in zip(self.bounds, self.bounds[1:], strict=False))
        text = f"{self.setup.runner}\n"
        text += f"Streaming {most} layer{'s' * (most > 1)} at a time, since {self.why}."
        if stages > 1:
            text += (
                f" Hidden states take {size_text(self.hidden_bytes)}, {self.hidden_place.value}."
            )
        return text


def adds_residual(shape: Shape) -> bool:
    """Tell whether the residual may be added to the hidden state.

    Each described family is tested.
    """
    return shape.architecture in FAMILIES


def choose(
    setup: Setup,
    asked: StreamLayers,
    generates: bool,
    tokens: int,
    first: int = 0,
    caution: float = 1,
) -> Streamed | None:
    """Choose the stages, or return None if the model is loaded whole.

    A resumed run goes on at the layer `first`. `caution` is as for `fit`.
    """
    if setup.on_transformers:
        if cause := not_expandable(stored) if (stored := expands(setup)) else None:
            raise CalibError(cause)
        each = len(setup.shape.layers) if asked == "off" else None if asked == "auto" else asked
        return _streamed(setup, "this runner always works in stages", each, tokens, first)
    if asked == "off":
        return None
    obstacle = _obstacle(setup, generates)
    if asked != "auto" or first:
        if obstacle:
            raise CalibError(f"cannot stream the layers: {obstacle}")
        why = "the run was begun so" if asked == "auto" else "--stream-layers asks for it"
        return _streamed(setup, why, None if asked == "auto" else asked, tokens, first)
    if obstacle and setup.shape.architecture.startswith(CLAMPS) and _reads_experts(setup):
        raise CalibError(obstacle)
    if (stored := expands(setup)) and not setup.device.is_gpu and (cause := not_expandable(stored)):
        raise CalibError(f"{cause}, and the CPU engine has no kernels for them")
    if obstacle:
        return None
    if must_expand(setup):
        why = f"its {setup.quantization.method} weights must be expanded"
        return _streamed(setup, why, None, tokens, 0)
    whole = fit(setup, caution)
    if not whole.fault and (whole.passes == 1 or setup.doubt):
        return None
    why = "the model does not fit" if whole.fault else "its covariance does not fit at once"
    streamed = _streamed(setup, why, None, tokens, 0)
    if streamed.memory.fault:  # then it has the better message only if the weights are to blame
        return streamed if streamed.memory.weights > streamed.memory.budget else None
    return streamed if len(streamed.bounds) > 2 else None


def for_solving(setup: Setup, asked: StreamLayers, tokens: int, first: int = 0) -> Streamed:
    """Choose the stages of `compress`, which always has some.

    With `off`, one stage has all layers.
    """
    if workers_of(setup.given) > 1:
        raise CalibError(
            "compress runs on one device: leave out vLLM's parallel sizes. "
            "--serve-gpus names the GPUs that will serve the result"
        )
    if obstacle := None if setup.on_transformers else _obstacle(setup, False):
        raise CalibError(f"cannot compress the model: {obstacle}")
    shape, layers = setup.shape, range(len(setup.shape.layers))
    shares_cache = any(shape.family.cache_owner(Config(shape.config), n) != n for n in layers)
    shares_cache &= not setup.on_transformers  # which hands the keys from stage to stage
    each = (
        len(layers) if asked == "off" or shares_cache else None if asked == "auto" else int(asked)
    )
    why = "each is solved on the device"
    plans = [_streamed(s, why, each, tokens, first, solves=True) for s in _with_steps(setup)]
    if len(plans) > 1 and _waits_for_the_host(setup, tokens):
        larger = replace(setup, given=setup.given | {"max_num_batched_tokens": LARGER_STEP})
        plan = _streamed(larger, why, each, tokens, first, solves=True)
        if _layout_of(plan) == _layout_of(plans[0]):
            plans.insert(0, plan)
    return next((plan for plan in plans if not plan.memory.fault), plans[0])


def _waits_for_the_host(setup: Setup, tokens: int) -> bool:
    is_fast_and_narrow = 2 * setup.step_tokens == LARGER_STEP and setup.shape.hidden <= 2048
    return is_fast_and_narrow and tokens >= LEAST_LARGER_STEPS * LARGER_STEP


def _layout_of(plan: Streamed) -> tuple[object, ...]:
    return plan.bounds, plan.hidden_place, plan.keeps_inputs_on_device, plan.memory.fault


def _with_steps(setup: Setup) -> list[Setup]:
    """List a setup, and then the same with smaller steps, unless the user has set their size."""
    is_given = any(map(setup.given.get, STEP_ARGUMENTS))
    if is_given or setup.on_transformers or not setup.device.is_gpu:
        return [setup]
    steps = (dict(zip(STEP_ARGUMENTS, step, strict=True)) for step in SMALLER_STEPS)
    return [setup, *(replace(setup, given=setup.given | step) for step in steps)]


def expands(setup: Setup) -> dict[str, Any] | None:
    """Return the quantization_config, if a stage would dequantize the weights.

    FP8 stays as it is on a device that runs it.
    """
    if setup.stays_quantized:
        return None
    stored = stored_quantization(setup.shape.config) or None
    runs_fp8 = setup.device.has_fp8 and not setup.on_transformers
    return None if setup.quantization.is_fp8 and runs_fp8 else stored


def must_expand(setup: Setup) -> bool:
    """Tell whether the kernels for these weights hide the experts' inputs, or do not exist."""
    lacks_kernels = not setup.device.is_gpu or _needs_padding(setup)
    return bool(expands(setup)) and (_reads_experts(setup) or lacks_kernels)


def _needs_padding(setup: Setup) -> bool:
    """Tell whether a matrix fills no whole tiles of Marlin, which only later releases pad."""
    matrices = (matrix for layer in setup.shape.layers for matrix in layer.matrices)
    quantized = (matrix for matrix in matrices if matrix.split != "router")
    return any(matrix.inputs % 128 or sum(matrix.outputs) % 64 for matrix in quantized)


def _reads_experts(setup: Setup) -> bool:
    taps = (tap for name in setup.settings.capture for tap in STATISTICS[name].taps)
    return setup.shape.has_experts and reads_experts(taps)


def _obstacle(setup: Setup, generates: bool) -> str | None:
    given, stored = setup.given, stored_quantization(setup.shape.config)
    if generates:
        return "generating needs every layer for each new token. Leave out --max-new-tokens"
    if setup.shape.architecture.startswith(CLAMPS):
        return (
            "DeepSeek-V4 clamps its experts' activations, which vLLM's Triton experts leave out, "
            "so its statistics would be wrong"
        )
    conflicts = [flag for name, flag in CONFLICTS.items() if given.get(name)]
    conflicts += ["--pipeline-parallel-size"] * (setup.stages > 1)
    conflicts += ["--data-parallel-size"] * (setup.engines > 1)
    conflicts += ["--no-enforce-eager"] * (given.get("enforce_eager") is False)
    conflicts += ["--quantization"] * bool(given.get("quantization") and not stored)
    conflicts += ["--load-format"] * (given.get("load_format", "auto") not in LOAD_FORMATS)
    conflicts += [f"VLLM_CALIB_CAPTURE_{tap}" for tap in sorted(setup.settings.bare_taps)]
    if conflicts:
        return f"it does not work with {conflicts[0]}"
    return not_expandable(stored) if expands(setup) else None


def _streamed(
    setup: Setup, why: str, each: int | None, tokens: int, first: int, solves: bool = False
) -> Streamed:
    if quantization := expands(setup):
        setup = replace(setup, is_expanded=True)
    setup = replace(setup, given=setup.given | {"enforce_eager": True})
    device, indices = setup.device, setup.layers_of(0)[first:]
    budget = round(device.free * CPU_SHARE) // workers_of(setup.given)
    if device.is_gpu:
        budget = round(min(device.total * setup.utilization, device.free)) - CUDA_CONTEXT
        budget -= CUDA_CONTEXT * (solves and not setup.on_transformers)  # the check's own
    outside, everything = Worker(setup, 0, range(0)), Worker(setup, 0)
    layers = [Worker(setup, 0, range(index, index + 1)) for index in indices]
    weights = layer_weights(setup, indices)
    working = everything.working(loading=round(LOADING * max(weights)))
    # The scheduler plans two steps ahead, and a prompt may span several.
    requests = 2 * setup.step_tokens / setup.context + 2
    cache_bytes = setup.fixed_cache or round(everything.sequence_cache() * requests)
    cache = cache_bytes // len(everything.layers)
    if setup.on_transformers:
        room = budget - outside.weights() - max(weights)
        working, cache, cache_bytes = _working_on_transformers(setup, room, max(weights)), 0, 0
    covariances = [
        sum(layer.covariance()) * (COVARIANCE in setup.settings.capture) for layer in layers
    ]
    plain = [w + cache + sum(x.statistics().values()) for w, x in zip(weights, layers, strict=True)]
    gathering = Gathered([0] * len(layers), [0] * len(layers), True)
    if solves:  # the solver takes the memory of the stage's weights
        shapes = [setup.shape.layers[index] for index in indices]
        lacks = list(map(sub, map(solver.least_solver_bytes, shapes), weights))
        working = max(working, min(lacks))
        # A dense layer among MoE layers has few weights to give up, and lacks more than they do.
        plain = [own + max(lack - working, 0) for own, lack in zip(plain, lacks, strict=True)]
        rooms = [budget - outside.weights() - working - own for own in plain]
        gathering = _gathered(setup, shapes, tokens, rooms)
    gathered, inputs, on_device = gathering
    plain = [own + more for own, more in zip(plain, gathered, strict=True)]
    share = COVARIANCE_SHARES[device.is_gpu]
    costs = [own + round(c / share) for own, c in zip(plain, covariances, strict=True)]

    asked = int(setup.settings.options.input_cov_gib * GIB * any(covariances))
    room, fault = budget - outside.weights() - working, None
    hidden_bytes, usable = _hidden_bytes(setup, tokens), room
    if setup.on_transformers and device.is_gpu and not solves:
        usable -= on_transformers.slack_bytes(setup.shape, setup.value_bytes)
    if each is None:
        # Shorter stages cost the solver less time than hidden states on the disk would.
        keeps_hidden = solves and device.is_gpu and max(costs) + hidden_bytes <= room
        most = max(usable - hidden_bytes * keeps_hidden, *costs)
        spans = split_evenly(costs, most)
        if solves:
            limits = split_evenly([1] * len(layers), solver.STAGE_LAYERS if on_device else 1)
            if max(sum(costs[span]) for span in limits) <= most:
                spans = limits
        if asked:
            spans = max(spans, split_evenly(covariances, max(asked, *covariances)), key=len)
    else:
        spans = [slice(at, min(at + each, len(layers))) for at in range(0, len(layers), each)]
    sizes = [sum(costs[span]) for span in spans]
    largest = spans[sizes.index(max(sizes))]
    spare = room - max(sum(plain[span]) for span in spans)
    if spare < (least := asked or round(max(covariances) / share)):
        fault = (
            f"a stage needs {size_text(budget - spare + least)} on each device, "
            f"and has {size_text(budget)}"
        )
    elif 0 < asked < max(covariances):
        fault = (
            f"covariance needs {size_text(max(covariances))} for one layer, "
            f"and has {size_text(asked)}"
        )
    elif not on_device and max(sum(inputs[s]) for s in spans) > psutil.virtual_memory().available:
        fault = (
            f"the experts' inputs take {size_text(max(inputs))} a layer, which no memory here holds"
        )
    place = HiddenPlace.DISK
    if device.is_gpu and hidden_bytes <= usable - max(sizes):
        place, spare = HiddenPlace.DEVICE, spare - hidden_bytes
    elif 2 * hidden_bytes <= psutil.virtual_memory().available * (
        1 - CPU_SHARE * (not device.is_gpu)
    ):
        place = HiddenPlace.HOST
    worker = Worker(setup, 0, indices[largest])
    statistics = worker.statistics() | {COVARIANCE: sum(covariances[largest])}
    held, working = cache * len(worker.layers), working + sum(gathered[largest])
    cache_tokens = cache_bytes * setup.context // max(everything.sequence_cache(), 1)
    memory = Fit(budget, worker.weights(), statistics, working, held, cache_tokens, 1, fault)
    bounds = [first, *(first + span.stop for span in spans)]
    with_experts = [span for span in spans if any(inputs[span])] or spans
    freed = max(spare, 0) + min(sum(weights[span]) for span in with_experts)
    for_solver = on_device, min(max(freed, 0), solver.BATCH_BYTES[device.is_gpu])
    hidden = hidden_bytes, place
    return Streamed(
        why, setup, bounds, memory, max(spare, 0), cache_bytes, *hidden, quantization, *for_solver
    )


def _hidden_bytes(setup: Setup, tokens: int) -> int:
    streams = 1 if adds_residual(setup.shape) else 2
    if setup.on_transformers:
        streams = on_transformers.streams(setup.shape)
    return tokens * streams * setup.shape.hidden * setup.value_bytes


def _working_on_transformers(setup: Setup, room: int, layer_bytes: int) -> int:
    """Refuse a prompt whose attention cannot fit into the `room` beside one layer's weights."""
    shape, longest = setup.shape, setup.context
    alone = on_transformers.attention_bytes(shape, longest, 0)
    if alone > room > 0:
        raise CalibError(
            f"Transformers needs {size_text(alone)} for the attention of a prompt of {longest:,} "
            f"tokens, and {size_text(room)} are free: cut the prompts with "
            f"--max-model-len {on_transformers.longest_prompt(shape, room)}"
        )
    step = on_transformers.attention_bytes(shape, longest, setup.step_tokens)
    step += on_transformers.working_bytes(shape, max(longest, setup.step_tokens), setup.value_bytes)
    return max(step, round(TRANSFORMERS_LOADING * layer_bytes))


def _gathered(setup: Setup, layers: list[Layer], tokens: int, rooms: list[int]) -> Gathered:
    """Count the bytes that each layer gathers for the solver.

    `rooms` has the device's free bytes with each layer loaded alone.
    """
    column_bytes = tokens * setup.value_bytes
    inputs = [column_bytes * layer.experts.inputs if layer.experts else 0 for layer in layers]
    hessians = list(map(solver.hessian_bytes, layers))
    both = list(map(add, hessians, inputs))
    fits = not setup.device.is_gpu or all(map(le, both, rooms))
    return Gathered(both if fits else hessians, inputs, fits)
