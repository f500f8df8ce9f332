"""Give vLLM 0.21.0 the keys of config.json that Transformers 5 has renamed since."""

from typing import Any

from vllm_calib.models.config import text_part

OLDER_LAYER_TYPES = ("attention", "mamba")
OF_FULL_ATTENTION = "global_head_dim", "num_global_key_value_heads"
"""Gemma 4's. Transformers folds them into a configuration for each layer."""


def restore_published_keys(config: Any, published: dict[str, Any]) -> None:
    """`config` is what Transformers has made of `published`."""
    stored = text_part(published)
    kinds = stored.get("layer_types")
    if isinstance(kinds, list) and any(kind in OLDER_LAYER_TYPES for kind in kinds):
        config.get_text_config().layer_types = kinds
    if OF_FULL_ATTENTION[0] in stored and hasattr(type(config), "per_layer_config"):
        text = config.get_text_config()
        text.per_layer_config = None
        text.update({key: stored[key] for key in OF_FULL_ATTENTION if key in stored})
