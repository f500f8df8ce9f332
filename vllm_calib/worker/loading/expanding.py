"""Serve a 4-bit or INT8 model on the CPU engine, which has no kernels for such weights.

vLLM is told that the model is not quantized, and each matrix is dequantized as it loads.
"""

from typing import Any

from vllm_calib.checkpoint.quantized import Unquantized, not_expandable
from vllm_calib.errors import CalibError
from vllm_calib.models.config import Quantization, stored_quantization

ATTRIBUTE = "calib_expanded"
"""Where the model's config keeps the quantization_config that vLLM no longer sees."""


def expand_at_load(model_config: Any) -> None:
    """Change vLLM's config of a quantized model, unless that is in FP8, which the CPU runs."""
    config = model_config.hf_config.to_dict()
    if not (stored := stored_quantization(config)) or Quantization.of(config, None).is_fp8:
        return
    if cause := not_expandable(stored):
        raise CalibError(f"{cause}, and the CPU engine has no kernels for them")
    Unquantized({ATTRIBUTE: stored})(model_config.hf_config)
    model_config.quantization = model_config.model_arch_config.quantization_config = None


def expanded_quantization(model_config: Any) -> dict[str, Any] | None:
    return getattr(model_config.hf_config, ATTRIBUTE, None)


class ExpandingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def load_weights(self, model: Any, model_config: Any) -> None:
        import torch

        from vllm_calib.checkpoint.plain_weights import StoredWeights

        stored = StoredWeights(safetensors_files(self.loader, model_config))
        expansion = stored.expansion(expanded_quantization(model_config) or {}, model_config.dtype)
        model.load_weights(expansion.expand(stored.read(list(stored.entries)), torch.device("cpu")))


def safetensors_files(loader: Any, model_config: Any) -> list[str]:
    """Have vLLM's loader find, and if need be download, a model's weight files."""
    name, revision = model_config.model, model_config.revision
    _, files, is_safetensors = loader._prepare_weights(name, None, revision, True, None)
    if not is_safetensors:
        raise CalibError(f"{name} has no safetensors files, which streaming and expanding need")
    return files
