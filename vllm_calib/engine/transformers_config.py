"""Describe a model that Transformers runs, under the names that vLLM uses."""

import copy
import json
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from vllm_calib.checkpoint.runner_choice import RunnerChoice
from vllm_calib.errors import CalibError
from vllm_calib.models.config import (
    architecture_of,
    stored_dtype,
    stored_quantization,
    without_quantization,
)
from vllm_calib.models.derived.skeleton import Skeleton
from vllm_calib.system import gpus

DTYPES = {"half": "float16", "float": "float32"}
OWN_TOKENIZERS = {"DeepseekV32ForCausalLM": "deepseek_v32", "DeepseekV4ForCausalLM": "deepseek_v4"}
"""These models' chat templates are programs, of which vLLM has a copy."""


class TransformersConfig:
    """Stands in for vLLM's `ModelConfig`, so that tokenizers and templates are the same."""

    runner_type, multimodal_config = "generate", None
    is_multimodal_model = enable_prompt_embeds = False
    allowed_local_media_path, allowed_media_domains = "", None

    def __init__(
        self, model: str, stored: dict[str, Any], given: dict[str, Any], choice: RunnerChoice
    ) -> None:
        """Build the configuration.

        `stored` is the model's config.json, with any hf_overrides applied.
        """
        self.model, self.stored, self.choice = model, stored, choice
        self.architecture, self.revision = architecture_of(stored), given.get("revision")
        self.device = torch.device("cuda" if gpus.visible() else "cpu")
        name = str(given.get("dtype") or "auto").removeprefix("torch.")
        if name == "auto":
            is_half = stored_dtype(stored) == "float16"
            name = "float32" if self.device.type == "cpu" else "float16" if is_half else "bfloat16"
        self.dtype = getattr(torch, DTYPES.get(name, name))
        self.skeleton = Skeleton(stored, self.dtype)
        self.hf_text_config, self.is_moe = self.skeleton.text_config, bool(self.skeleton.experts)
        self.hf_config = SimpleNamespace(
            model_type=stored.get("model_type"), to_dict=lambda: copy.deepcopy(stored)
        )
        self.quantization = stored_quantization(stored).get("quant_method")
        positions = getattr(self.hf_text_config, "max_position_embeddings", None) or 2048
        if (asked := max(given.get("max_model_len") or 0, 0)) > positions:
            raise CalibError(f"--max-model-len is {asked:,}, and {model} takes {positions:,}")
        self.max_model_len = asked or positions

        self.tokenizer = given.get("tokenizer") or model
        self.tokenizer_mode = given.get("tokenizer_mode") or "auto"
        if self.tokenizer_mode == "auto":
            self.tokenizer_mode = OWN_TOKENIZERS.get(self.architecture, "auto")
        self.tokenizer_revision = given.get("tokenizer_revision") or self.revision
        self.trust_remote_code = bool(given.get("trust_remote_code"))
        self.hf_token = given.get("hf_token")

    def get_vocab_size(self) -> int:
        return self.skeleton.head.out_features

    def get_total_num_hidden_layers(self) -> int:
        return len(self.skeleton.layers)

    @property
    def probe(self) -> Any:
        """Try the model's code, and refuse it if it cannot be streamed."""
        return _probed(json.dumps(without_quantization(self.stored), sort_keys=True), self.device)

    def require_probe(self) -> None:
        """Refuse a model that cannot be streamed."""
        _ = self.probe

    def lacking_statistics(self) -> dict[str, str]:
        skeleton, lacking = self.skeleton, {}
        if self.probe.routers.keys() != skeleton.experts.keys():
            lacking["router-logits-stats"] = "its routers do not show their logits"
        if any(skeleton.within_layer(path) == "experts" for path in skeleton.experts.values()):
            lacking["block-outputs"] = "no module of its layers holds the experts alone"
        return lacking


@lru_cache(maxsize=4)
def _probed(config_json: str, device: torch.device) -> Any:
    """Probe a model's code once. A model and its quantized results share the probe."""
    from vllm_calib.worker.on_transformers.probe import probe

    return probe(json.loads(config_json), device)
