"""Hold what the kernels know about each row of a step, at addresses that never change."""

import numpy as np
import torch
from torch import Tensor

from vllm_calib.worker.capture.taps.repeated import Repeated
from vllm_calib.worker.capture.taps.step import Step

NO_TOKEN = -2
"""vLLM has -1 for a token that is not known yet."""


class Rows:
    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.mask = torch.zeros(max_rows, dtype=torch.bool, device=device)
        """Real tokens, seen for the first time. False outside a real forward pass."""
        self.domains = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self.positions = torch.zeros_like(self.domains)
        """At most 1. Kernels only look for first tokens, and so decode leaves these as they are."""
        self.keys = torch.zeros_like(self.domains, dtype=torch.int64)
        """The reservoir's."""
        self.first = 0
        """For a chunk of the step's rows, where it starts."""
        self._layout: object = None
        """All that the domains and positions on the device were made from."""
        self._stops: object = None
        """The same for the table of each row's stop tokens."""
        self._tables = 0
        """How many such tables have been made. Each has its own memory."""
        self._armed_mask, self._armed_domains = self.mask[:0], self.domains[:0]
        self._comparing = Repeated(device)

    def arm(self, step: Step, input_ids: Tensor | None = None) -> None:
        """Mark the step's new rows. With `input_ids`, leave out a token that has ended its request.

        Async scheduling runs a step before the host knows the last step's tokens, so a stop
        token gets a forward pass. Only the device can tell in time. A short step waits for the
        host, so a usual one of decode makes one launch, and no tensor.
        """
        domains = [note.domain for note in step.notes]
        if (layout := (domains, step.lengths, step.beginners)) != self._layout:
            self._layout = None
            self.fill(self.domains, step.by_row(domains).astype(np.int32))
            self.fill(self.positions, (step.positions > 0).astype(np.int32))
            self._armed_mask = self.mask[: step.rows]
            self._armed_domains = self.domains[: step.rows]
            self._layout = layout
        may_stop = input_ids is not None and self._prepare_stops(step, input_ids)
        if step.captured != step.starts:
            self.fill(self.mask, step.positions >= step.by_row(step.captured))
            if may_stop:
                self._armed_mask &= self._differs_from_stops().all(1)
        elif may_stop:
            self._comparing.run(self._mark_all_but_stops, self._tables)
        else:
            self._armed_mask.fill_(True)

    def _mark_all_but_stops(self) -> None:
        torch.all(self._differs_from_stops(), 1, out=self._armed_mask)

    def _differs_from_stops(self) -> Tensor:
        return torch.ne(self._ids, self._stop_table, out=self._differs)

    def _prepare_stops(self, step: Step, input_ids: Tensor) -> bool:
        """List the tokens that could have ended each row's request, and tell if there is any."""
        stops = [
            note.stop_tokens if start + length >= note.stoppable_from else ()
            for note, start, length in zip(step.notes, step.starts, step.lengths, strict=True)
        ]
        if not any(stops):
            return False
        if (key := (stops, step.lengths, input_ids.data_ptr())) != self._stops:
            kinds: dict[tuple[int, ...], int] = {}  # most requests have the same
            kind = [kinds.setdefault(tokens, len(kinds)) for tokens in stops]
            most = max(map(len, kinds))
            padded = np.array([[*tokens, *[NO_TOKEN] * (most - len(tokens))] for tokens in kinds])
            table = np.full((step.rows, most), NO_TOKEN, np.int32)
            table[np.cumsum(step.lengths) - 1] = padded[kind]
            self._stop_table, self._ids = self._upload(table), input_ids[: step.rows, None]
            self._differs, self._stops = self.mask.new_empty(table.shape), key
            self._tables += 1
        return True

    def count(self, by_domain: Tensor) -> None:
        """Add the marked rows of the armed step."""
        by_domain.index_add_(0, self._armed_domains, self._armed_mask.long())

    def clear(self) -> None:
        self.mask.zero_()

    def real(self) -> np.ndarray:
        """Return the indices of the marked rows. This waits for the device."""
        return np.flatnonzero(self.mask.cpu().numpy())

    def fill(self, target: Tensor, array: np.ndarray) -> None:
        target[: len(array)].copy_(self._pinned(array), non_blocking=True)

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._pinned(array).to(self.mask.device, non_blocking=True)

    def _pinned(self, array: np.ndarray) -> Tensor:
        # A fresh buffer each time: the last step's copy may still be waiting its turn.
        host = torch.from_numpy(array)
        return host.pin_memory() if self.mask.is_cuda else host
