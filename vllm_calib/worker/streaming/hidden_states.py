"""Store every token's hidden state between one stage and the next.

They go to a file, so that a run can resume and any replica can read them. The system's cache keeps
that in host memory if it can. A device with room keeps them too, and then not every stage needs
the file.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_calib.config.defaults import PLACE_ARGUMENT
from vllm_calib.system.atomic import sync_one, writing
from vllm_calib.system.ranges import read_at, write_at
from vllm_calib.worker.calls import Checksums

THREADS = 4
PENDING_STEPS = 4


class RequestRows(NamedTuple):
    """Locates one request's rows."""

    in_step: slice
    first: int
    """Its first row among all tokens."""


class StepRows(NamedTuple):
    spans: list[RequestRows]
    new_spans: list[RequestRows]
    """Without rows that have passed this stage before, as after a preemption."""
    rows: Tensor
    """Each row's place among all tokens."""
    is_new: Tensor


class HiddenStates:
    def __init__(
        self, row_bytes: int, device: torch.device, writes: bool, keeps: bool, syncs: bool
    ) -> None:
        """Set up the store.

        All tensor-parallel ranks have the same states, so only one `writes`.
        """
        self.row_bytes, self.device, self.writes, self.keeps = row_bytes, device, writes, keeps
        self.readers = ThreadPoolExecutor(THREADS, "calib-hidden-in")
        self.writers = ThreadPoolExecutor(THREADS, "calib-hidden-out")
        """They wait for the device to end a step. A read behind them would leave it idle."""
        self.pending: deque[list[Future[None]]] = deque()
        self.kept: Tensor | None = None
        self.syncs, self.syncer = syncs, ThreadPoolExecutor(1, "calib-syncing")
        self.syncing: Future[None] | None = None

    def begin_stage(
        self, lengths: list[int], source: Path, target: Path | None, saves: bool
    ) -> None:
        self.source, self.target, self.saves = source, target, saves
        self.firsts = np.cumsum([0, *lengths])
        self.passed = np.zeros(len(lengths), np.int64)
        self.checksums = torch.zeros(2, dtype=torch.int64, device=self.device)
        self.has_input = self.kept is not None
        self.inputs_of_unfinished: dict[int, Tensor] = {}
        """By prompt. Its output replaces its kept input, which a preemption would need again."""
        if self.keeps and self.kept is None and target is not None:
            shape = int(self.firsts[-1]), self.row_bytes
            self.kept = torch.empty(shape, dtype=torch.uint8, device=self.device)

    def has_whole_input(self) -> bool:
        size = int(self.firsts[-1]) * self.row_bytes
        return self.has_input or (self.source.is_file() and self.source.stat().st_size == size)

    def places(self, runner: Any) -> StepRows:
        """Locate the rows of the step that is about to run."""
        batch, edges = runner.input_batch, runner.query_start_loc.np.tolist()
        spans, new_spans = [], []
        self.replaced_inputs: list[tuple[slice, Tensor]] = []
        rows = np.empty((2, edges[batch.num_reqs]), np.int64)
        for index, name in enumerate(batch.req_ids):
            number = runner.requests[name].sampling_params.extra_args[PLACE_ARGUMENT][0]
            (start, stop), position = edges[index : index + 2], batch.num_computed_tokens_cpu[index]
            first = int(self.firsts[number] + position)
            old = min(max(int(self.passed[number] - position), 0), stop - start)
            self.passed[number] += stop - start - old
            if (whole := self._input_while_unfinished(number)) is not None and old:
                self.replaced_inputs.append((slice(start, start + old), whole[position:][:old]))
            spans.append(RequestRows(slice(start, stop), first))
            if start + old < stop:
                new_spans.append(RequestRows(slice(start + old, stop), first + old))
            rows[0, start:stop] = np.arange(first, first + stop - start)
            rows[1, start:stop] = np.arange(stop - start) >= old
        uploaded = self._on_host(rows.shape, torch.int64).copy_(torch.from_numpy(rows))
        return StepRows(spans, new_spans, *uploaded.to(self.device, non_blocking=True))

    def read(self, places: StepRows) -> Tensor:
        """Read the hidden states of these rows as bytes, [rows, row_bytes]."""
        if self.kept is not None and self.has_input:
            states = self.kept[places.rows]
            for rows, inputs in self.replaced_inputs:
                states[rows] = inputs
        else:
            host = self._on_host((len(places.rows), self.row_bytes), torch.uint8)
            for done in [self.readers.submit(self._read, host, span) for span in places.spans]:
                done.result()
            states = host.to(self.device, non_blocking=True)
        self.checksums[0] += _checksum(states, places)
        return states

    def write(self, places: StepRows, states: Tensor) -> None:
        if self.kept is not None and places.spans == places.new_spans:
            self.kept.view(torch.int64)[places.rows] = states.view(torch.int64)  # bytes are slow
        elif self.kept is not None:
            for rows, first in places.new_spans:
                self.kept[first : first + rows.stop - rows.start] = states[rows]
        self.checksums[1] += _checksum(states, places)
        if self.writes and self.saves and places.new_spans:
            host = self._on_host(states.shape, torch.uint8).copy_(states, non_blocking=True)
            copied = torch.cuda.current_stream().record_event() if states.is_cuda else None
            work = (self.writers.submit(self._write, host, s, copied) for s in places.new_spans)
            self.pending.append(list(work))
            self._wait(PENDING_STEPS)
            if self.syncs and (self.syncing is None or self.syncing.done()):
                self._begin_sync()  # so that little is left for the end of the stage

    def end_stage(self) -> Checksums:
        """Wait until the output is on the disk. Only then may the stage's input be deleted."""
        self._wait(0)
        if self.syncing is not None:
            self._begin_sync().result()
            self.syncing = None
        return Checksums(*(self.checksums.tolist() if self.writes else (0, 0)))

    def replay(self) -> None:
        """Prepare for all tokens to pass again. What was written stays."""
        self.passed, self.has_input = np.diff(self.firsts), False

    def _input_while_unfinished(self, number: int) -> Tensor | None:
        """Give a copy of a prompt's input, if it takes several steps. Call it in each of them."""
        first, end = self.firsts[number : number + 2]
        if self.kept is None or not self.has_input or self.passed[number] == end - first:
            return self.inputs_of_unfinished.pop(number, None)
        if number not in self.inputs_of_unfinished:
            self.inputs_of_unfinished[number] = self.kept[first:end].clone()
        return self.inputs_of_unfinished[number]

    def _begin_sync(self) -> Future[None]:
        """Have the disk take all that is being written by now."""
        target, writes = self.target, [done for step in self.pending for done in step]
        assert target is not None

        def sync() -> None:
            wait(writes)
            with writing(target):
                sync_one(target)
                sync_one(target.parent)

        if self.syncing is not None:
            self.syncing.result()
        self.syncing = self.syncer.submit(sync)
        return self.syncing

    def _wait(self, left: int) -> None:
        while len(self.pending) > left:
            for done in self.pending.popleft():
                done.result()

    def _on_host(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def _read(self, host: Tensor, span: RequestRows) -> None:
        read_at(self.source, span.first * self.row_bytes, host.numpy()[span.in_step].data)

    def _write(self, host: Tensor, span: RequestRows, copied: Any) -> None:
        assert self.target is not None
        if copied is not None:
            copied.synchronize()
        write_at(self.target, span.first * self.row_bytes, host.numpy()[span.in_step].data)


def _checksum(rows: Tensor, places: StepRows) -> Tensor:
    """Sum a checksum of the rows, modulo 2⁶⁴.

    It depends on each row's place, and not on the order or the worker.
    """
    return (rows.view(torch.int64).sum(1) * (2 * places.rows + 1) * places.is_new).sum()
