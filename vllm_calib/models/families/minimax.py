"""MiniMax-M2, whose checkpoints are named as Mixtral's."""

from vllm_calib.models.families.mistral import NUMBERED
from vllm_calib.models.family import Family, Gguf, Moe

MOE = Moe(
    count_keys=("num_local_experts", "num_experts"),
    width_keys=("intermediate_size",),
    block="block_sparse_moe.",
    routers=("gate.", "e_score_correction_bias"),
    aliases=NUMBERED,
)
MINIMAX_M2 = Family(
    "MiniMax-M2", ("MiniMaxM2ForCausalLM",), Gguf("MINIMAXM2", {".block_sparse_moe.": ".mlp."}), MOE
)
