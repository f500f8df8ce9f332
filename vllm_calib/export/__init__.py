"""Other tools' formats, made from a stored run. It needs no vLLM, and torch only for sidecars."""
