"""Other tools' formats, made from a stored run. It imports vLLM only for EPLB's policy."""
