"""What runs inside vLLM: the patches call into this package."""
