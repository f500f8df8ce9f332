"""OLMoE."""

from vllm_calib.models.family import Family, Gguf, Moe

OLMOE = Family(
    ("OlmoeForCausalLM",),
    Gguf("OLMOE"),
    Moe(count_keys=("num_experts", "num_local_experts")),
    on_every_stage=("embedding", "head"),
)
