"""Statistics on their way to or from a record, in pieces. Workers need no disk in common."""

import threading

import safetensors.torch
from torch import Tensor

from vllm_calib.models.sites import by_site

PIECE_BYTES = 1 << 24
"""Under 32 MiB, the allocator reuses its memory, and a running engine gets a step in between."""


class Transfer(threading.local):
    """For each thread: a safetensors file of each statistic going out, and one coming in."""

    def __init__(self) -> None:
        self.outgoing: dict[str, memoryview] = {}
        self.incoming: list[bytes] = []

    def offer(self, name: str, sites: dict[str, dict[str, Tensor]]) -> None:
        tensors = {
            f"{site}.{field}": tensor.cpu()
            for site, fields in sites.items()
            for field, tensor in fields.items()
        }
        self.outgoing[name] = memoryview(safetensors.torch.save(tensors))

    def next_piece(self, name: str) -> bytes:
        """Empty at the end."""
        left = self.outgoing.pop(name, memoryview(b""))
        if len(left) > PIECE_BYTES:
            self.outgoing[name] = left[PIECE_BYTES:]
        return bytes(left[:PIECE_BYTES])

    def received(self) -> dict[str, dict[str, Tensor]]:
        content, self.incoming = b"".join(self.incoming), []
        return by_site(safetensors.torch.load(content))
