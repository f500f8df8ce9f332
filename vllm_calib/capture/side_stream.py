"""Run the MoE's small kernels beside the model's own. In decode, each would cost its latency."""

from collections.abc import Callable

import torch

Work = Callable[[], None]


def at_once(work: Work) -> None:
    work()


class SideStream:
    """For use within one opaque op: the compiler would reuse memory that is still being read."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.running: list[Work] = []
        """These hold their tensors, or torch would give that memory away."""

    def start(self, work: Work) -> None:
        """After all that the model has launched. Nothing may change its inputs until `join`."""
        if self.stream is None:
            work()
            return
        self.running.append(work)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            work()

    def join(self) -> None:
        if self.stream is not None and self.running:
            torch.cuda.current_stream().wait_stream(self.stream)
            self.running.clear()
