"""Which GGUF tensors read each site."""

from gguf import MODEL_ARCH, TensorNameMap

from vllm_calib.errors import CalibError

# llama.cpp's converter may fuse tensors or reorder their columns, and llama-quantize would not
# notice. So a model is listed only once its values have been compared with llama-imatrix's.
ARCHITECTURES = (
    "GraniteForCausalLM",
    "GraniteMoeForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def require_known(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise CalibError(
            f"this release has no GGUF names for {architecture}; "
            f"it covers {', '.join(ARCHITECTURES)}. Every statistic but imatrix works without"
        )


class GgufNames:
    def __init__(self, architecture: str, layers: int) -> None:
        require_known(architecture)
        # Between them, these two have every dense, routed and shared tensor of the list above.
        self.maps = [TensorNameMap(a, layers) for a in (MODEL_ARCH.LLAMA, MODEL_ARCH.QWEN2MOE)]

    def of(self, site: str) -> list[str]:
        *parents, leaf = site.replace(".block_sparse_moe.", ".mlp.").split(".")
        return [self._tensor(".".join([*parents, part])) for part in FUSED.get(leaf, [leaf])]

    def _tensor(self, module: str) -> str:
        for names in self.maps:
            if name := names.get_name(module):
                return f"{name}.weight"
        raise CalibError(f"no GGUF tensor is known for {module}")
