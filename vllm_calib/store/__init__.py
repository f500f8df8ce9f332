"""A run on disk. It imports neither vLLM nor torch."""
