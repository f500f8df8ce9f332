"""Phi-3 and Phi-4, whose checkpoints hold q, k and v as one matrix, and gate and up as another."""

from vllm_calib.models.family import Family, Gguf

PHI = Family("Phi-3, Phi-4", ("Phi3ForCausalLM",), Gguf("PHI3"), fused={})
