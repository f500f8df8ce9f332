"""Keep what each prompt hands from one stage to the next, in a file that a resume can read.

The file has a record for each prompt, in any order: the length of a header, that header in JSON,
and the tensors' bytes. The header has the prompt's number, and each tensor's dtype and shape.
"""

import json
import math
import zlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_calib.system.atomic import sync_one, writing
from vllm_calib.system.ranges import read_at, write_at
from vllm_calib.worker.calls import Checksums

THREADS, PENDING_RECORDS = 4, 32
WORD = 8
"""Each tensor is padded to a multiple of so many bytes, which the checksum adds up as integers."""


class StoredState(NamedTuple):
    start: int
    """Of its tensors' bytes."""
    header: bytes

    @property
    def kinds(self) -> list[tuple[torch.dtype, list[int]]]:
        return [(getattr(torch, dtype), shape) for dtype, shape in json.loads(self.header)[1]]

    @property
    def sizes(self) -> list[int]:
        return [-(-math.prod(shape) * dtype.itemsize // WORD) * WORD for dtype, shape in self.kinds]


class PromptStates:
    def __init__(self, device: torch.device, keeps: bool, syncs: bool) -> None:
        """`keeps` says whether the device has room for a copy."""
        self.device, self.keeps, self.syncs = device, keeps, syncs
        self.readers = ThreadPoolExecutor(THREADS, "calib-hidden-in")
        self.writers = ThreadPoolExecutor(THREADS, "calib-hidden-out")
        """They wait for the device to end a step. A read behind them would leave it idle."""
        self.writes: deque[Future[None]] = deque()
        self.on_device: dict[int, tuple[StoredState, Tensor]] = {}
        self.own_memory = torch.cuda.Stream() if keeps and device.type == "cuda" else None
        """Nothing runs on it. torch keeps each stream's memory apart, and a state that lay in a
        freed block of attention scores would make the next step take a new block."""

    def begin_stage(
        self, lengths: list[int], source: Path, target: Path | None, saves: bool
    ) -> None:
        self.source, self.target, self.firsts = source, target, np.cumsum([0, *lengths])
        self.saves = saves
        self.has_passed, self.end = [False] * len(lengths), 0
        self.reads: dict[int, Future[Tensor]] = {}
        self.checksums = torch.zeros(2, dtype=torch.int64, device=self.device)

    def has_whole_input(self) -> bool:
        return self._find_records() or len(self.on_device) == len(self.has_passed)

    def _find_records(self) -> bool:
        """Find each prompt's record in the file, and tell whether all are there."""
        self.records: dict[int, StoredState] = {}
        try:
            with self.source.open("rb") as file:
                while length := int.from_bytes(file.read(2), "little"):
                    header = file.read(length)
                    self.records[json.loads(header)[0]] = record = StoredState(file.tell(), header)
                    file.seek(sum(record.sizes), 1)
                is_whole = file.tell() == self.source.stat().st_size
        except (OSError, ValueError, TypeError, AttributeError, LookupError):
            return False
        return is_whole and self.records.keys() == set(range(len(self.has_passed)))

    def read_ahead(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number not in self.reads and not self._has_copy(number):
                self.reads[number] = self.readers.submit(self._read, self.records[number])

    def read(self, number: int) -> list[Tensor]:
        self.read_ahead([number])
        if self._has_copy(number):
            record, content = self.on_device.pop(number)
        else:
            record = self.records[number]
            content = self.reads.pop(number).result().to(self.device, non_blocking=True)
        self._add_to_checksum(0, number, record, content)
        return [
            piece.view(dtype)[: math.prod(shape)].view(shape)
            for piece, (dtype, shape) in zip(content.split(record.sizes), record.kinds, strict=True)
        ]

    def write(self, number: int, tensors: Sequence[Tensor]) -> None:
        if self.has_passed[number] or self.target is None:
            return
        kinds = [[str(x.dtype).removeprefix("torch."), list(x.shape)] for x in tensors]
        header = json.dumps([number, kinds]).encode()
        record = StoredState(self.end + 2 + len(header), header)
        with torch.cuda.stream(self.own_memory):
            content = torch.empty(sum(record.sizes), dtype=torch.uint8, device=self.device)
        content.zero_()
        for piece, tensor in zip(content.split(record.sizes), tensors, strict=True):
            piece.view(tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)
        self._add_to_checksum(1, number, record, content)
        if self.keeps:
            self.on_device[number] = record, content
        if not self.saves:
            return
        host = self._on_host(len(content)).copy_(content, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if content.is_cuda else None
        self.writes.append(self.writers.submit(self._write, self.target, record, host, copied))
        self.end = record.start + len(content)
        while len(self.writes) > PENDING_RECORDS:
            self.writes.popleft().result()

    def end_stage(self) -> Checksums:
        """Wait until the output is on the disk. Only then may the stage's input be deleted."""
        while self.writes:
            self.writes.popleft().result()
        if self.target is not None and self.saves and self.syncs:
            with writing(self.target):
                sync_one(self.target)
                sync_one(self.target.parent)
        return Checksums(*self.checksums.tolist())

    def replay(self) -> None:
        """All prompts pass again, and what was written stays."""
        self.has_passed = [True] * len(self.has_passed)

    def _has_copy(self, number: int) -> bool:
        """Once a prompt has passed, the device's copy is this stage's output."""
        return number in self.on_device and not self.has_passed[number]

    def _add_to_checksum(
        self, which: int, number: int, record: StoredState, content: Tensor
    ) -> None:
        if not self.has_passed[number]:
            total = content.view(torch.int64).sum() + zlib.crc32(record.header)
            self.checksums[which] += total * (2 * number + 1)

    def _on_host(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def _read(self, record: StoredState) -> Tensor:
        content = self._on_host(sum(record.sizes))
        read_at(self.source, record.start, content.numpy().data)
        return content

    def _write(self, target: Path, record: StoredState, content: Tensor, copied: Any) -> None:
        if copied is not None:
            copied.synchronize()
        header = len(record.header).to_bytes(2, "little") + record.header
        write_at(target, record.start - len(header), memoryview(header))
        write_at(target, record.start, content.numpy().data)
