"""Statistics on their way to or from a record, in pieces. Workers need no disk in common."""

import threading

import safetensors.torch
from torch import Tensor

from vllm_calib.sites import by_site
from vllm_calib.store.run import PIECE_BYTES


class Transfer(threading.local):
    """One safetensors file at a time, for each thread."""

    def __init__(self) -> None:
        self.outgoing = memoryview(b"")
        self.incoming: list[bytes] = []

    def offer(self, sites: dict[str, dict[str, Tensor]]) -> None:
        tensors = {
            f"{site}.{field}": tensor.cpu()
            for site, fields in sites.items()
            for field, tensor in fields.items()
        }
        self.outgoing = memoryview(safetensors.torch.save(tensors))

    def next_piece(self) -> bytes:
        """Empty at the end."""
        piece = bytes(self.outgoing[:PIECE_BYTES])
        self.outgoing = self.outgoing[PIECE_BYTES:] or memoryview(b"")
        return piece

    def received(self) -> dict[str, dict[str, Tensor]]:
        content, self.incoming = b"".join(self.incoming), []
        return by_site(safetensors.torch.load(content))
