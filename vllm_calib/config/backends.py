"""vLLM's kernels that need no CUDA compiler. FlashInfer and DeepGEMM build theirs at first use."""

from collections.abc import Mapping
from typing import Any

FLASHINFER_LINEAR = (
    "FlashInferFP8ScaledMMLinearKernel",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
    "FlashInferCutlassMxfp8LinearKernel",
    "FlashInferCutlassNvFp4LinearKernel",
    "FlashInferTrtllmNvFp4LinearKernel",
    "FlashInferCudnnNvFp4LinearKernel",
)
VARIABLES = {
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_FLASHINFER_MOE_FP16": "0",
    "VLLM_USE_FLASHINFER_MOE_FP8": "0",
    "VLLM_USE_FLASHINFER_MOE_FP4": "0",
    "VLLM_DISABLED_KERNELS": ",".join(FLASHINFER_LINEAR),
}
HOPPER, BLACKWELL = 9, 10


def variables(environment: Mapping[str, str], text: Mapping[str, Any]) -> dict[str, str]:
    """Those that the user has not set. `text` is the language model's config."""
    found = dict(VARIABLES)
    if text.get("index_topk"):  # sparse attention has no kernel but DeepGEMM's
        del found["VLLM_USE_DEEP_GEMM"]
    return {name: value for name, value in found.items() if name not in environment}


def arguments(
    given: Mapping[str, Any],
    capability: tuple[int, int],
    text: Mapping[str, Any],
    method: str | None,
) -> dict[str, Any]:
    """The same for EngineArgs. `method` is the model's quantization."""
    found: dict[str, Any] = {}
    if text.get("linear_key_head_dim") and "gdn_prefill_backend" not in (
        given.get("additional_config") or {}
    ):
        found["gdn_prefill_backend"] = "triton"
    # Only Hopper's FlashAttention reads an FP8 cache.
    is_fp8_cache = "fp8" in given.get("kv_cache_dtype", "") or text.get("kv_cache_scheme")
    has_flash = capability[0] == HOPPER or not (is_fp8_cache or capability[0] == BLACKWELL)
    if not has_flash and "attention_config" not in given:
        latent = "FLASHMLA_SPARSE" if text.get("index_topk") else "TRITON_MLA"
        found["attention_backend"] = latent if text.get("kv_lora_rank") else "TRITON_ATTN"
    if "mxfp4" in (method or "") and capability[0] >= BLACKWELL and "kernel_config" not in given:
        found["moe_backend"] = "marlin"
    return {name: value for name, value in found.items() if name not in given}
