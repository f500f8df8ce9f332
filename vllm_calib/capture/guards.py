"""Engine settings that capture cannot count exactly: defaults change, and choices are refused."""

from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from vllm_calib.errors import CalibError
from vllm_calib.settings import Settings

logger = init_logger("vllm.calib")


def adjust_defaults(engine_args: Any, model_config: Any) -> None:
    if not Settings.from_environment().capture:
        return
    if engine_args.enable_prefix_caching is None:
        engine_args.enable_prefix_caching = False
        logger.warning("Capture turns prefix caching off: cached tokens would not be counted.")
    backends = {engine_args.moe_backend, engine_args.kernel_config.moe_backend}
    if model_config.is_moe and backends == {"auto"}:
        engine_args.moe_backend = "triton"
        logger.warning("Capture uses the Triton MoE backend: no other shows the experts' inputs.")


def check_config(config: Any) -> None:
    if Settings.from_environment().capture:
        for setting, reason in _conflicts(config):
            raise CalibError(f"capture cannot run with {setting}: {reason}")


def _conflicts(config: Any) -> Iterator[tuple[str, str]]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    skipped = "tokens served from a cache never pass the taps"
    hidden = "only the Triton MoE backend shows the experts' inputs"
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
