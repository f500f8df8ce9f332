"""The engine core's way in. With several workers, it has a process without a model."""

import os
import threading
import time
from functools import partial
from typing import Any

from vllm_calib.capture import exits, process
from vllm_calib.refusals import FILE_VARIABLE
from vllm_calib.settings import Settings


def engine_call(core: Any, method: str, arguments: list[Any]) -> list[Any]:
    """A worker call, with each worker's result."""
    if method == "shield":
        exits.shield(*arguments)
    return _call_workers(core, method, *arguments)


def _call_workers(core: Any, method: str, *arguments: Any) -> list[Any]:
    return core.collective_rpc("calib_call", args=(method, *arguments))


def end_with_driver() -> None:
    if Settings.from_environment().capturing or FILE_VARIABLE in os.environ:
        exits.end_with_parent()


def engine_started(core: Any) -> None:
    end_with_driver()
    if exits.is_recording() and not process.is_alone(core.vllm_config):
        core.calib_recorder = EngineRecorder(core)


def engine_woken(core: Any) -> None:
    if recorder := getattr(core, "calib_recorder", None):
        recorder.commit_if_due()


def engine_ending(core: Any) -> None:
    if recorder := getattr(core, "calib_recorder", None):
        recorder.close()
    elif core is not None and exits.is_recording():
        engine_call(core, "close", [])


class EngineRecorder:
    """Only the core can stop all workers after the same step. So it commits, in its own loop."""

    def __init__(self, core: Any) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        from vllm_calib.driver.recorder import Recorder
        from vllm_calib.driver.worker_calls import Workers

        call = partial(_call_workers, core)

        def wake_often() -> None:
            while not self.recorder.closed.wait(self.recorder.interval):
                core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

        self.recorder = Recorder(Workers(call), core.vllm_config, Settings.from_environment())
        self.due = 0.0
        call("shield", True)  # Ctrl-C reaches the workers too. They end when the core tells them.
        threading.Thread(target=wake_often, name="calib-commit", daemon=True).start()

    def commit_if_due(self) -> None:
        if time.monotonic() >= self.due:
            pause = self.recorder.commit()
            self.due = time.monotonic() + pause

    def close(self) -> None:
        self.recorder.close()
