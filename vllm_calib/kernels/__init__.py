"""Triton kernels for the GPU, each beside its plain PyTorch twin for the CPU."""
