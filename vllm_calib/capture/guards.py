"""Engine settings that capture cannot count exactly: defaults change, and choices are refused."""

import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from vllm_calib.capture import callbacks, exits, process
from vllm_calib.errors import CalibError
from vllm_calib.settings import TAPS, Settings
from vllm_calib.spelling import check_spelling
from vllm_calib.statistics import STATISTICS
from vllm_calib.store.layout import Layout

logger = init_logger("vllm.calib")


def adjust_defaults(engine_args: Any, model_config: Any) -> None:
    for warning in check_spelling():
        logger.warning_once(warning)
    settings = Settings.from_environment()
    if not settings.capturing:
        if settings.options.output_dir:
            logger.warning("VLLM_CALIB_OUTPUT_DIR is set, but no VLLM_CALIB_CAPTURE_* switch is.")
        return
    if folder := settings.options.output_dir:
        layout = Layout(Path(folder))
        layout.refuse_existing(settings)
        layout.prepare()
    if engine_args.enable_prefix_caching is None:
        engine_args.enable_prefix_caching = False
        logger.warning("Capture turns prefix caching off: cached tokens would not be counted.")
    backends = {engine_args.moe_backend, engine_args.kernel_config.moe_backend}
    if model_config.is_moe and backends == {"auto"}:
        engine_args.moe_backend = "triton"
        logger.warning("Capture uses the Triton MoE backend: no other can be tapped.")


def check_config(config: Any) -> None:
    settings = Settings.from_environment()
    if settings.options.max_layer >= 0:
        for setting in _conflicts_with_early_exit(config):
            raise CalibError(f"early exit cannot run with {setting}")
    if settings.capturing:
        for setting, reason in _conflicts(config):
            raise CalibError(f"capture cannot run with {setting}: {reason}")
        if not config.model_config.is_moe:
            refuse_expert_signals(settings, "this model")
    if config.parallel_config.distributed_executor_backend not in ("uni", "external_launcher"):
        callbacks.require_none()


def check_client(finalizer: weakref.finalize) -> None:
    """Called in a process that is about to start, or join, an engine in another one."""
    callbacks.require_none()
    process.note_client(finalizer)
    if exits.is_recording():
        exits.unwind_on_signals()


def refuse_expert_signals(settings: Settings, what: str) -> None:
    wanted = [name for name in settings.capture if STATISTICS[name].needs_experts]
    for name in wanted + [TAPS[tap] for tap in settings.taps]:
        raise CalibError(f"{name} needs a mixture of experts, and {what} has no such layer")


def _conflicts_with_early_exit(config: Any) -> Iterator[str]:
    if config.parallel_config.pipeline_parallel_size > 1:
        yield "pipeline parallelism"
    if config.speculative_config is not None:
        yield "speculative decoding"
    if config.model_config.is_encoder_decoder:
        yield "an encoder-decoder model"


def _conflicts(config: Any) -> Iterator[tuple[str, str]]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    skipped = "tokens served from a cache never pass the taps"
    hidden = "only the Triton MoE backend has taps"
    if cache.enable_prefix_caching:
        yield "--enable-prefix-caching", skipped
    if config.kv_transfer_config is not None:
        yield "a KV connector or KV offloading", skipped
    if cache.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill", "prompt tokens skip the later layers"
    if config.speculative_config is not None:
        yield "speculative decoding", "rejected draft tokens would be counted"
    if config.lora_config is not None:
        yield "--enable-lora", "adapted layers bypass the taps"
    if envs.VLLM_USE_V2_MODEL_RUNNER:
        yield "VLLM_USE_V2_MODEL_RUNNER=1", "that runner has no row mask"
    if parallel.use_ubatching:
        yield "dual-batch overlap", "it splits a step's rows"
    if parallel.world_size > 1 or parallel.data_parallel_size > 1:
        yield "more than one device", "this release does not join the ranks' statistics"
    if model.enable_sleep_mode:
        yield "--enable-sleep-mode", "sleep can discard the accumulators"
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_multimodal_model:
        yield "this kind of model", "this release captures decoder-only text generation"
    if model.quantization is not None:
        yield f"{model.quantization} quantization", "this release captures unquantized models"
    if model.is_moe and config.kernel_config.moe_backend != "triton":
        yield f"--moe-backend {config.kernel_config.moe_backend}", hidden
    if model.is_moe and envs.VLLM_USE_FLASHINFER_MOE_FP16:
        yield "VLLM_USE_FLASHINFER_MOE_FP16=1", hidden
