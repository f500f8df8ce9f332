"""GLM-4, whose MoE block is DeepSeek's."""

from vllm_calib.models.families import deepseek
from vllm_calib.models.family import Family, Gguf

GLM4_MOE = Family(
    ("Glm4MoeForCausalLM",),
    Gguf("GLM4_MOE"),
    deepseek.MOE,
    draft_keys=deepseek.DEEPSEEK.draft_keys,
)
