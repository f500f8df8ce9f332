"""The worker for traces.py. It seeds the weights, and holds its first request until told."""

import time
from pathlib import Path
from typing import Any

import torch

import yardstick_worker
from traces import EOS, GO, READY

EOS_SCALE = 1.68
"""Makes EOS the likeliest of 151,936 random logits about once in 250 tokens."""


class SeededWorker(yardstick_worker.SeededWorker):
    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)
        self.model_runner.get_model().lm_head.weight.data[EOS] *= EOS_SCALE
        self.is_held = True

    def execute_model(self, *arguments: Any) -> Any:
        if self.is_held:
            self.is_held, folder = False, Path(self.model_config.model)
            (folder / READY).write_text(
                torch.cuda.get_device_name() if torch.cuda.is_available() else ""
            )
            while not (folder / GO).exists():
                time.sleep(0.005)
        return super().execute_model(*arguments)
