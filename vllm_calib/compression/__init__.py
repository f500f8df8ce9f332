"""From statistics to the choices that make a model smaller. It needs no vLLM."""
