"""Workers with the troubles of a rented machine."""

import os
import signal
import time
from pathlib import Path

from vllm_calib.cpu.worker import TorchCpuWorker


class Slow(TorchCpuWorker):
    """As a worker is inside a long call into C."""

    def load_model(self, *args, **kwargs):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        Path(os.environ["LOADING_FILE"]).write_text(str(os.getpid()))
        time.sleep(600)


class OutOfMemory(TorchCpuWorker):
    def load_model(self, *args, **kwargs):
        raise MemoryError("the card is full")


class FailingStep(TorchCpuWorker):
    def fail_next_step(self):
        def fail(*_):
            raise RuntimeError("a fault in a kernel")

        self.model_runner.model.register_forward_pre_hook(fail)
