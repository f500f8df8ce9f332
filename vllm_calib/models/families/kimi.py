"""Kimi-K2.5: DeepSeek-V3 with a vision tower. Kimi-K2 is DeepSeek-V3 by name too."""

from dataclasses import replace

from vllm_calib.models.families import deepseek

KIMI_K25 = replace(
    deepseek.DEEPSEEK, name="Kimi-K2.5", architectures=("KimiK25ForConditionalGeneration",)
)
