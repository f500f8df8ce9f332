"""Quantized checkpoints whose weights can be expanded to the model's own dtype."""

from dataclasses import dataclass
from typing import Any

METHODS = ("awq", "compressed-tensors", "fp8", "gpt_oss_mxfp4", "gptq", "modelopt", "mxfp4")
COMPRESSED_FORMATS = (
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)


def not_expandable(stored: dict[str, Any]) -> str | None:
    """Why, if so."""
    method = str(stored.get("quant_method")).lower()
    unknown = {
        f"{method} weights": method not in METHODS,
        f"the format {stored.get('format')}": (
            method == "compressed-tensors" and stored.get("format") not in COMPRESSED_FORMATS
        ),
        "rotated or sparse weights": stored.get("transform_config")
        or stored.get("sparsity_config"),
        f"AWQ's {stored.get('version')} layout": (
            method == "awq" and str(stored.get("version", "gemm")).lower() != "gemm"
        ),
        f"{stored.get('bits')}-bit weights": stored.get("bits", 4) not in (2, 4, 8),
        f"GPTQ's {stored.get('checkpoint_format')} layout": (
            method == "gptq" and stored.get("checkpoint_format", "gptq") not in ("gptq", "gptq_v2")
        ),
        "weights with a bit width for each module": stored.get("dynamic"),
    }
    return next((f"{what} cannot be expanded" for what, is_so in unknown.items() if is_so), None)


@dataclass(frozen=True)
class Unquantized:
    """vLLM's hf_overrides: these values, and no quantization_config, which no value can remove."""

    values: dict[str, Any]

    def __call__(self, config: Any) -> Any:
        for key, value in self.values.items():
            if isinstance(value, dict) and hasattr(getattr(config, key, None), "to_dict"):
                getattr(config, key).update(value)
            else:
                setattr(config, key, value)
        for part in config, getattr(config, "text_config", None):
            getattr(part, "__dict__", {}).pop("quantization_config", None)
        return config
