"""`vllm-calib run`: all the data through a model, with checkpoints."""
