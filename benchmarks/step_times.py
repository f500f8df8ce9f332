"""Split an engine's steps into their parts, to tell a slow device from a slow host."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from statistics import mean
from typing import Any

import torch


class HostEvent:
    """In place of a CUDA event, where the host is the device."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later.time - self.time)


class StepTimer:
    """Wraps a runner's calls until `stop`. Unlike a profiler, it hardly slows the host."""

    def __init__(self, runner: Any) -> None:
        self.on_gpu = runner.device.type == "cuda"
        self.forwards: list[tuple[Any, Any]] = []
        self.host_ms: dict[str, list[float]] = defaultdict(list)
        self.wrappers = ExitStack()
        self._time_on_host(runner, "_model_forward", "host_forward")
        self._wrap(runner, "_model_forward", self._forward)
        if session := getattr(runner, "calib", None):
            self._time_on_host(session, "begin_step", "host_begin_capture")
            self._time_on_host(session, "end_step", "host_end_capture")

    def stop(self) -> dict[str, float]:
        """Mean milliseconds, without the first step, which reads the prompts.

        The two on the device add up to a step. Waiting for the host counts as time between
        forward passes, beside sampling and the next step's inputs.
        """
        self.wrappers.close()
        torch.get_device_module().synchronize()
        forwards = self.forwards[1:]
        times = {
            "device_forward": [start.elapsed_time(end) for start, end in forwards],
            "device_between": [a[1].elapsed_time(b[0]) for a, b in pairwise(forwards)],
        } | {name: values[1:] for name, values in self.host_ms.items()}
        return {name: round(mean(values), 3) for name, values in times.items()}

    def _wrap(self, owner: Any, method: str, around: Callable[[Callable[[], Any]], Any]) -> None:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return around(lambda: original(*arguments, **keywords))

        original = getattr(owner, method)
        setattr(owner, method, wrapper)
        self.wrappers.callback(setattr, owner, method, original)

    def _time_on_host(self, owner: Any, method: str, name: str) -> None:
        def timed(call: Callable[[], Any]) -> Any:
            started = time.perf_counter()
            result = call()
            self.host_ms[name].append(1000 * (time.perf_counter() - started))
            return result

        self._wrap(owner, method, timed)

    def _forward(self, call: Callable[[], Any]) -> Any:
        start = self._mark()
        result = call()
        self.forwards.append((start, self._mark()))
        return result

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self.on_gpu else HostEvent()
        event.record()
        return event
