"""Other tools' formats, made from a stored run. It imports neither vLLM nor torch."""
