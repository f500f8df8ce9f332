"""Launch a step's small kernels at one stroke. In decode, the host would take longer than they."""

from collections.abc import Callable

import torch

SAME_STEPS = 16
"""So many steps in a row make it worth a CUDA graph."""


class Repeated:
    """Runs the same work in step after step, and in time replays it from a CUDA graph."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.key: object = None
        self.steps = 0

    def run(self, work: Callable[[], object], key: object) -> None:
        """Steps with an equal `key` must launch the same kernels on the same memory.

        Work with a key of None is never replayed.
        """
        self.key, self.steps = key, self.steps + 1 if key == self.key else 0
        if self.stream is None or key is None or self.steps < SAME_STEPS:
            work()
            return
        if self.graph is None or self.steps == SAME_STEPS:
            self.graph = self._recorded(work)
        self.graph.replay()

    def _recorded(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Record without `torch.cuda.graph`, which waits for the device and empties its cache."""
        graph, memory = torch.cuda.CUDAGraph(), self.graph.pool() if self.graph else None
        with torch.cuda.stream(self.stream):
            graph.capture_begin(memory, capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
        return graph
