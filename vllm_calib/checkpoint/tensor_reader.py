"""Read some of a checkpoint's tensors at the speed of the disk and in bounded memory.

A MoE has tens of thousands of small tensors. So they go to the device in batches.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from vllm_calib.checkpoint.headers import StoredTensor, stored_tensors
from vllm_calib.models.sites import layer_of
from vllm_calib.system.ranges import read_at

THREADS = 8
PIECE_BYTES, BATCH_BYTES = 1 << 23, 1 << 26
"""A thread reads a piece at a time."""
AHEAD_BYTES = 1 << 28
"""Read before they are asked for. Larger tensors come one at a time, and stay on the host."""
ALIGNMENT = 16
"""Each tensor starts at a multiple of this in its batch, as a GPU's kernels need."""


@dataclass
class Range:
    """Bytes of a file, and their place in a batch."""

    file: str
    start: int
    place: int
    size: int


class Batch(NamedTuple):
    entries: list[StoredTensor]
    places: dict[str, int]
    content: Tensor
    reads: list[Future[None]]


class TensorReader:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(THREADS, "calib-weights")
        self.warmers = ThreadPoolExecutor(THREADS, "calib-warming")
        self.warming: dict[str, list[Future[None]]] = {}

    def read(
        self, entries: Sequence[StoredTensor], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors in this order. Those of a batch share their memory."""
        self.stop_warming(entries)
        ahead = deque[Batch]()
        for some in _in_batches(entries):
            room = AHEAD_BYTES - sum(entry.size for entry in some)
            while ahead and sum(len(batch.content) for batch in ahead) > room:
                yield from _tensors_of(ahead.popleft(), device)
            ahead.append(self._begin(some, pinned=device.type == "cuda" and room >= 0))
        while ahead:
            yield from _tensors_of(ahead.popleft(), device)

    def read_large(self, entry: StoredTensor, device: torch.device) -> Tensor:
        """Read a tensor of any size to the device, a batch at a time."""
        content = torch.empty(entry.size, dtype=torch.uint8, device=device)
        parts = content.split(BATCH_BYTES)
        entries = [
            StoredTensor(
                entry.file, entry.start + n * BATCH_BYTES, len(x), str(n), x.dtype, [len(x)]
            )
            for n, x in enumerate(parts)
        ]
        for part, (_, values) in zip(parts, self.read(entries, device), strict=True):
            part.copy_(values)
        return content.view(entry.dtype).view(entry.shape)

    def warm(self, entries: Sequence[StoredTensor]) -> None:
        """Bring as many of these into the system's cache as it has room for, in the background."""
        room = psutil.virtual_memory().available // 2
        discarded = memoryview(bytearray(PIECE_BYTES))
        for some in _in_batches(entries):
            _, ranges, size = _lay_out(some)
            if (room := room - size) < 0:
                break
            reads = [self.warmers.submit(_discard, piece, discarded) for piece in _pieces(ranges)]
            self.warming[some[0].name] = reads

    def stop_warming(self, entries: Iterable[StoredTensor]) -> None:
        for entry in entries:
            for piece in self.warming.pop(entry.name, ()):
                piece.cancel()

    def _begin(self, entries: list[StoredTensor], pinned: bool) -> Batch:
        places, ranges, size = _lay_out(entries)
        content = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        view = memoryview(content.numpy().data)
        reads = [self.pool.submit(_fill, piece, view) for piece in _pieces(ranges)]
        return Batch(entries, places, content, reads)


@contextmanager
def reading_ahead(files: Iterable[Path], layers: range) -> Iterator[None]:
    """Let the disk read these layers, and what is outside all layers, while an engine starts."""
    tensors = stored_tensors(file for file in files if file.suffix == ".safetensors")
    by_layer = sorted((layer_of(f".{entry.name}"), entry) for entry in tensors)
    entries, reader = [x for layer, x in by_layer if layer < 0 or layer in layers], TensorReader()
    reader.warm(entries)
    try:
        yield
    finally:
        reader.stop_warming(entries)


def _in_batches(entries: Iterable[StoredTensor]) -> Iterator[list[StoredTensor]]:
    batch, size = list[StoredTensor](), 0
    for entry in entries:
        if batch and size + entry.size > BATCH_BYTES - ALIGNMENT * len(batch):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.size
    yield from [batch] if batch else []


def _lay_out(entries: list[StoredTensor]) -> tuple[dict[str, int], list[Range], int]:
    """Give each tensor's place in a batch, the ranges to read, and the batch's size."""
    places, ranges, end = {}, list[Range](), 0
    for entry in sorted(entries, key=lambda entry: (entry.file, entry.start)):
        places[entry.name] = place = -(-end // ALIGNMENT) * ALIGNMENT
        last = ranges[-1] if ranges and place == end else None
        if last and (last.file, last.start + last.size) == (entry.file, entry.start):
            last.size += entry.size
        else:
            ranges.append(Range(entry.file, entry.start, place, entry.size))
        end = place + entry.size
    return places, ranges, -(-end // ALIGNMENT) * ALIGNMENT


def _pieces(ranges: list[Range]) -> Iterator[list[Range]]:
    """Cut and join ranges into lists of PIECE_BYTES each."""
    piece, room = list[Range](), PIECE_BYTES
    for whole in ranges:
        done = 0
        while size := min(whole.size - done, room):
            piece.append(Range(whole.file, whole.start + done, whole.place + done, size))
            done, room = done + size, room - size
            if not room:
                yield piece
                piece, room = [], PIECE_BYTES
    yield from [piece] if piece else []


def _fill(piece: list[Range], batch: memoryview) -> None:
    for each in piece:
        read_at(each.file, each.start, batch[each.place : each.place + each.size])


def _discard(piece: list[Range], scratch: memoryview) -> None:
    for each in piece:
        read_at(each.file, each.start, scratch[: each.size])


def _tensors_of(batch: Batch, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    for read in batch.reads:
        read.result()
    content = batch.content
    if len(content) <= AHEAD_BYTES:
        content = content.to(device, non_blocking=True)
    typed = {dtype: content.view(dtype) for dtype in {entry.dtype for entry in batch.entries}}
    for entry in batch.entries:  # with one call of torch each, since there are so many
        start, strides = batch.places[entry.name] // entry.dtype.itemsize, _strides(*entry.shape)
        yield entry.name, typed[entry.dtype].as_strided(entry.shape, strides, start)


@cache
def _strides(*shape: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
