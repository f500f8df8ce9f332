"""What the kernels know about each row of a step, at addresses that never change."""

import numpy as np
import torch
from torch import Tensor

from vllm_calib.capture.step import Step


class Rows:
    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.mask = torch.zeros(max_rows, dtype=torch.bool, device=device)
        """Real tokens, seen for the first time. False outside a real forward pass."""
        self.domains = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self.positions = torch.zeros_like(self.domains)
        self.keys = torch.zeros_like(self.domains, dtype=torch.int64)
        """The reservoir's."""
        self.first = 0
        """For a chunk of the step's rows, where it starts."""

    def arm(self, step: Step) -> None:
        self.fill(self.mask, step.positions >= step.by_row(step.starts + step.repeats))
        self.fill(self.positions, step.positions.astype(np.int32))
        domains = np.array([request.calib.domain for request in step.requests], dtype=np.int32)
        self.fill(self.domains, step.by_row(domains))

    def drop_stop_tokens(self, step: Step, input_ids: Tensor) -> None:
        """Unmark each generated token that has ended its request.

        Async scheduling runs a step before the host knows the last step's tokens, so a stop
        token gets a forward pass. Only the device can tell in time.
        """
        notes = [request.calib for request in step.requests]
        kinds: dict[tuple[int, ...], int] = {}  # most requests have the same
        kind = np.array([kinds.setdefault(note.stop_tokens, len(kinds)) for note in notes])
        may_stop = step.starts + step.lengths >= np.array([note.stoppable_from for note in notes])
        if (most := max(map(len, kinds))) and may_stop.any():
            stops = np.array([[*tokens, *[-1] * (most - len(tokens))] for tokens in kinds])
            table = self._upload(
                np.column_stack([step.lengths.cumsum() - 1, stops[kind]])[may_stop]
            )
            index = table[:, 0]
            self.mask[index] &= (input_ids[index, None] != table[:, 1:]).all(1)

    def clear(self) -> None:
        self.mask.zero_()

    def real(self) -> np.ndarray:
        """The indices of the marked rows. This waits for the device."""
        return np.flatnonzero(self.mask.cpu().numpy())

    def fill(self, target: Tensor, array: np.ndarray) -> None:
        target[: len(array)].copy_(self._pinned(array), non_blocking=True)

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._pinned(array).to(self.mask.device, non_blocking=True)

    def _pinned(self, array: np.ndarray) -> Tensor:
        # A fresh buffer each time: the last step's copy may still be waiting its turn.
        host = torch.from_numpy(array)
        return host.pin_memory() if self.mask.is_cuda else host
