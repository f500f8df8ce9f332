"""Turn a plan of stages into the arguments of a streamed engine."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vllm_calib.checkpoint.quantized import Unquantized
from vllm_calib.checkpoint.runner_choice import choose_runner
from vllm_calib.config.runner import RUN_WITH, TRANSFORMERS, VLLM
from vllm_calib.config.settings import Settings
from vllm_calib.config.streaming import STAGES_KEY, Stages, StreamLayers
from vllm_calib.engine.launch import Launch, marked, runner_of
from vllm_calib.errors import CalibError
from vllm_calib.models.shape import Shape
from vllm_calib.planning.setup import Device, Setup, workers_of
from vllm_calib.planning.stages import STEP_ARGUMENTS, HiddenPlace, Streamed, adds_residual


def setup_of(
    config: Any, settings: Settings, arguments: dict[str, Any], asked: StreamLayers
) -> Setup | None:
    """Describe a job for the plan, or give None for a model that it cannot size.

    vLLM may still run such a model whole.
    """
    if runner_of(config) == TRANSFORMERS:
        config.require_probe()
        shape, given = Shape(config.stored), arguments | {"dtype": config.dtype}
        return Setup(shape, settings, given, Device.of_this_machine(1), chosen=config.choice)
    try:
        shape, device = (
            Shape(config.hf_config.to_dict()),
            Device.of_this_machine(workers_of(arguments)),
        )
        choice = choose_runner(shape.config, arguments | {RUN_WITH: VLLM})
        return Setup(shape, settings, arguments | {"dtype": config.dtype}, device, chosen=choice)
    except CalibError as error:
        if isinstance(asked, int):
            raise CalibError(f"cannot stream the layers: {error}") from error
        return None


def streamed_launch(
    launch: Launch,
    streamed: Streamed,
    folder: Path,
    *,
    is_resumable: bool = True,
    has_replicas: bool = False,
    origin: dict[str, Any] | None = None,
    writes_towers: bool = False,
) -> tuple[Launch, Stages]:
    stages = Stages(
        streamed.bounds,
        str(folder.absolute()),
        adds_residual(streamed.setup.shape),
        streamed.hidden_place is HiddenPlace.DEVICE and not has_replicas,
        streamed.spare,
        streamed.quantization,
        origin,
        writes_towers,
        is_resumable,
    )
    arguments, given = marked(launch.arguments, STAGES_KEY, asdict(stages)), streamed.setup.given
    if streamed.setup.runner.name == TRANSFORMERS:
        step = {"max_num_batched_tokens": streamed.setup.step_tokens, RUN_WITH: TRANSFORMERS}
        return replace(launch, arguments=arguments | step), stages
    arguments |= {name: value for name in STEP_ARGUMENTS if (value := given.get(name))}
    arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": streamed.cache_bytes}
    if streamed.quantization:
        if callable(overrides := arguments.get("hf_overrides") or {}):
            raise CalibError("weights cannot be expanded if hf_overrides is a function")
        arguments |= {"hf_overrides": Unquantized(overrides), "quantization": None}
    return replace(launch, arguments=arguments), stages
