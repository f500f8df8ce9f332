"""Granite."""

from vllm_calib.models.families.mistral import NUMBERED
from vllm_calib.models.family import Family, Gguf, Moe

MOE = Moe(
    count_keys=("num_local_experts",),
    block="block_sparse_moe.",
    routers=("router.",),
    stacks=("input_linear.", "output_linear."),
    unstacked={"input_linear.weight": ("w1", "w3"), "output_linear.weight": ("w2",)},
    aliases=NUMBERED,
)
GRANITE = Family("Granite", ("GraniteForCausalLM",), Gguf("GRANITE"))
GRANITE_MOE = Family(
    "Granite MoE",
    ("GraniteMoeForCausalLM",),
    Gguf("GRANITE_MOE", {".block_sparse_moe.": ".mlp."}),
    MOE,
    on_every_stage=("embedding", "head"),
)
