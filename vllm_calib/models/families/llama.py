"""Llama."""

from vllm_calib.models.family import Family, Gguf

LLAMA = Family(("LlamaForCausalLM",), Gguf("LLAMA"))
