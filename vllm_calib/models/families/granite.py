"""Granite."""

from vllm_calib.models.families.mistral import NUMBERED
from vllm_calib.models.family import Family, Gguf, Moe

MOE = Moe(
    count_keys=("num_local_experts",),
    routers=("router.",),
    stacks=("input_linear.", "output_linear."),
    unstacked={
        "block_sparse_moe.input_linear.weight": ("block_sparse_moe", "w1", "w3"),
        "block_sparse_moe.output_linear.weight": ("block_sparse_moe", "w2"),
    },
    aliases=NUMBERED,
)
GRANITE = Family(("GraniteForCausalLM",), Gguf("GRANITE"))
GRANITE_MOE = Family(
    ("GraniteMoeForCausalLM",),
    Gguf("GRANITE_MOE", {".block_sparse_moe.": ".mlp."}),
    MOE,
    on_every_stage=("embedding", "head"),
)
