"""Mistral and Mixtral."""

from vllm_calib.models.family import Family, Gguf, Moe

NUMBERED = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}
MISTRAL = Family("Mistral", ("MistralForCausalLM",), Gguf("LLAMA"))
MIXTRAL = Family(
    "Mixtral",
    ("MixtralForCausalLM",),
    Gguf("LLAMA", {".block_sparse_moe.": ".mlp."}),
    Moe(
        count_keys=("num_local_experts", "num_experts"), block="block_sparse_moe.", aliases=NUMBERED
    ),
    on_every_stage=("embedding", "head"),
    keeps_attention_on_gaudi=True,
)
