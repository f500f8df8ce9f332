"""Hold what the kernels know about each row of a step, at addresses that never change."""

import numpy as np
import torch
from torch import Tensor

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
        self._armed_mask, self._armed_domains = self.mask[:0], self.domains[:0]

    def arm(self, step: Step, input_ids: Tensor | None = None) -> None:
        """Mark the step's new rows. With `input_ids`, leave out a token that has ended its request.

        Async scheduling runs a step before the host knows the last step's tokens, so a stop
        token gets a forward pass. Only the device can tell in time. A short step waits for the
        host, so a usual one of decode makes two calls of torch, and no tensor.
        """
        domains = [note.domain for note in step.notes]
        if (layout := (domains, step.lengths, step.beginners)) != self._layout:
            self._layout = None
            self.fill(self.domains, step.by_row(domains).astype(np.int32))
            self.fill(self.positions, (step.positions > 0).astype(np.int32))
            self._armed_mask = self.mask[: step.rows]
            self._armed_domains = self.domains[: step.rows]
            self._layout = layout
        differs = None if input_ids is None else self._differs_from_stops(step, input_ids)
        if step.captured != step.starts:
            self.fill(self.mask, step.positions >= step.by_row(step.captured))
            if differs is not None:
                self._armed_mask &= differs.all(1)
        elif differs is not None:
            torch.all(differs, 1, out=self._armed_mask)
        else:
            self._armed_mask.fill_(True)

    def _differs_from_stops(self, step: Step, input_ids: Tensor) -> Tensor | None:
        """Compare each row with each token that could have ended its request, if there is any."""
        stops = [
            note.stop_tokens if start + length >= note.stoppable_from else ()
            for note, start, length in zip(step.notes, step.starts, step.lengths, strict=True)
        ]
        if not any(stops):
            return None
        if (key := (stops, step.lengths, input_ids.data_ptr())) != self._stops:
            kinds: dict[tuple[int, ...], int] = {}  # most requests have the same
            kind = [kinds.setdefault(tokens, len(kinds)) for tokens in stops]
            most = max(map(len, kinds))
            padded = np.array([[*tokens, *[NO_TOKEN] * (most - len(tokens))] for tokens in kinds])
            table = np.full((step.rows, most), NO_TOKEN, np.int32)
            table[np.cumsum(step.lengths) - 1] = padded[kind]
            self._stop_table, self._ids = self._upload(table), input_ids[: step.rows, None]
            self._differs, self._stops = self.mask.new_empty(table.shape), key
        return torch.ne(self._ids, self._stop_table, out=self._differs)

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
