"""GLM-4 and GLM-5, whose MoE block is DeepSeek's. The later ones have its attention too."""

from dataclasses import replace

from vllm_calib.models.families import deepseek
from vllm_calib.models.family import Family, Gguf

GLM4_MOE = Family(
    "GLM-4.5 to 4.7",
    ("Glm4MoeForCausalLM",),
    Gguf("GLM4_MOE"),
    deepseek.MOE,
    draft_keys=deepseek.DEEPSEEK.draft_keys,
)
GLM4_FLASH = replace(
    deepseek.DEEPSEEK, name="GLM-4.7-Flash", architectures=("Glm4MoeLiteForCausalLM",)
)
GLM5 = replace(
    deepseek.DEEPSEEK_V32, name="GLM-5", architectures=("GlmMoeDsaForCausalLM",), untested={}
)
