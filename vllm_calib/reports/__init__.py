"""What a stored run says, for people. It imports neither vLLM nor torch."""
