"""The worker for traces.py. It seeds the weights, and notes when its first request runs."""

import time
from pathlib import Path
from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from yardstick import WorkerCalls

EOS = 2
EOS_SCALE = 1.68
"""Makes EOS the likeliest of 151,936 random logits about once in 250 tokens."""


class SeededWorker(WorkerCalls, Worker):
    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)
        self.seed_weights()
        self.model_runner.get_model().lm_head.weight.data[EOS] *= EOS_SCALE
        self.note: Path | None = Path(self.model_config.model, "first-step")

    def execute_model(self, *arguments: Any) -> Any:
        if self.note is not None:
            self.note.write_text(str(time.time()))
            self.note = None
        return super().execute_model(*arguments)
