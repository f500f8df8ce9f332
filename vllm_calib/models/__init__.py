"""What is known of each model family, and a checkpoint's files. It needs no vLLM."""
