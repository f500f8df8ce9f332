"""Split an engine's steps into their parts, to tell a slow device from a slow host."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import mean
from typing import Any

import torch


class HostEvent:
    """A point in the host's time, with the calls of a CUDA event."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later.time - self.time)


class StepTimer:
    """Wraps a runner's calls until `stop`. Unlike a profiler, it hardly slows the host."""

    def __init__(self, runner: Any) -> None:
        self.spans: dict[str, list[tuple[Any, Any]]] = {}
        self.wrappers = ExitStack()
        on_gpu = runner.device.type == "cuda"
        device_event = partial(torch.cuda.Event, enable_timing=True) if on_gpu else HostEvent
        self._time(runner, "_model_forward", "host_forward", HostEvent)
        self._time(runner, "_model_forward", "device_forward", device_event)
        if session := getattr(runner, "calib", None):
            self._time(session, "begin_step", "host_begin_capture", HostEvent)
            self._time(session, "end_step", "host_end_capture", HostEvent)

    def stop(self) -> dict[str, float]:
        """Mean milliseconds, without the first step, which reads the prompts.

        The two on the device add up to a step. Waiting for the host counts as time between
        forward passes, beside sampling and the next step's inputs. Only a wait for the pass's
        own launch, at most `host_forward`, counts as part of the pass.
        """
        self.wrappers.close()
        torch.get_device_module().synchronize()
        spans = {name: calls[1:] for name, calls in self.spans.items()}
        spans["device_between"] = [(a[1], b[0]) for a, b in pairwise(spans["device_forward"])]
        return {
            name: round(mean(start.elapsed_time(end) for start, end in calls), 3)
            for name, calls in spans.items()
        }

    def _time(self, owner: Any, method: str, name: str, event: Callable[[], Any]) -> None:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start, end = event(), event()
            start.record()
            result = original(*arguments, **keywords)
            end.record()
            self.spans[name].append((start, end))
            return result

        original, self.spans[name] = getattr(owner, method), []
        setattr(owner, method, timed)
        self.wrappers.callback(setattr, owner, method, original)
