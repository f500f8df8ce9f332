"""OLMoE."""

from vllm_calib.models.family import Family, Gguf, Moe

OLMOE = Family(
    "OLMoE",
    ("OlmoeForCausalLM",),
    Gguf("OLMOE"),
    Moe(count_keys=("num_experts", "num_local_experts")),
    cache_scale="attn.{}_scale",
    on_every_stage=("embedding", "head"),
)
