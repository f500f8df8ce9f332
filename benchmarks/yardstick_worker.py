"""A worker that seeds its weights itself, for engines that `vllm-calib run` starts."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from yardstick import WorkerCalls


class SeededWorker(WorkerCalls, Worker):
    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)
        self.seed_weights()
