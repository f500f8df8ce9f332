"""Which GGUF tensors read each site, and in what order of columns."""

from typing import Any

import numpy as np
from gguf import MODEL_ARCH, TensorNameMap

from vllm_calib.errors import CalibError

# llama.cpp's converter may fuse tensors or reorder their columns, and llama-quantize would not
# notice. So a model is listed only once its values have been compared with llama-imatrix's.
ARCHITECTURES = {
    "DeepseekV2ForCausalLM": MODEL_ARCH.DEEPSEEK2,
    "DeepseekV3ForCausalLM": MODEL_ARCH.DEEPSEEK2,
    "Glm4MoeForCausalLM": MODEL_ARCH.GLM4_MOE,
    "GptOssForCausalLM": MODEL_ARCH.GPT_OSS,
    "GraniteForCausalLM": MODEL_ARCH.GRANITE,
    "GraniteMoeForCausalLM": MODEL_ARCH.GRANITE_MOE,
    "HunYuanMoEV1ForCausalLM": MODEL_ARCH.HUNYUAN_MOE,
    "LlamaForCausalLM": MODEL_ARCH.LLAMA,
    "MistralForCausalLM": MODEL_ARCH.LLAMA,
    "MixtralForCausalLM": MODEL_ARCH.LLAMA,
    "OlmoeForCausalLM": MODEL_ARCH.OLMOE,
    "Qwen2ForCausalLM": MODEL_ARCH.QWEN2,
    "Qwen2MoeForCausalLM": MODEL_ARCH.QWEN2MOE,
    "Qwen3ForCausalLM": MODEL_ARCH.QWEN3,
    "Qwen3MoeForCausalLM": MODEL_ARCH.QWEN3MOE,
    "Qwen3NextForCausalLM": MODEL_ARCH.QWEN3NEXT,
    "Qwen3_5MoeForConditionalGeneration": MODEL_ARCH.QWEN35MOE,
}
RENAMED = {".block_sparse_moe.": ".mlp.", ".attn.": ".self_attn."}
"""From vLLM's modules to those of the checkpoints that the name maps know."""
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    # The converter splits it. One half is k_b_proj, a site of its own. The other is UNCOVERED.
    "kv_b_proj": (),
}
UNCOVERED = "attn_v_b"
"""It reads each head's attention over the latents, which vLLM's prefill never forms."""


def require_known(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise CalibError(
            f"this release has no GGUF names for {architecture}; "
            f"it covers {', '.join(ARCHITECTURES)}. Every statistic but imatrix works without"
        )


def has_uncovered(architecture: str) -> bool:
    return ARCHITECTURES.get(architecture) == MODEL_ARCH.DEEPSEEK2


class GgufNames:
    def __init__(self, model: dict[str, Any]) -> None:
        """`model` is that part of a manifest."""
        require_known(model["architecture"])
        self.model, kind = model, ARCHITECTURES[model["architecture"]]
        # Llama's map adds the dense layers that a MoE may have, and its own map lacks.
        self.maps = [TensorNameMap(k, model["layers"]) for k in (kind, MODEL_ARCH.LLAMA)]
        self.is_qwen35 = kind == MODEL_ARCH.QWEN35MOE
        self.fused = FUSED | ({"in_proj_ba": ("in_proj_b", "in_proj_a")} if self.is_qwen35 else {})

    def of(self, site: str) -> list[str]:
        for ours, theirs in RENAMED.items():
            site = site.replace(ours, theirs)
        *parents, leaf = site.split(".")
        return [self._tensor(".".join([*parents, part])) for part in self.fused.get(leaf, [leaf])]

    def reordered(self, site: str, sums: np.ndarray) -> np.ndarray:
        """Qwen3.5's value heads are grouped by key head, and llama.cpp's take turns."""
        if not (self.is_qwen35 and site.endswith(".linear_attn.out_proj")):
            return sums
        keys, values = (self.model[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        return sums.reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(sums.shape)

    def _tensor(self, module: str) -> str:
        for names in self.maps:
            if name := names.get_name(module):
                return f"{name}.weight"
        raise CalibError(f"no GGUF tensor is known for {module}")
