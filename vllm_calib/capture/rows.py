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
        rows, stops = [], []
        ends, last_rows = step.starts + step.lengths, step.lengths.cumsum() - 1
        for request, end, row in zip(step.requests, ends.tolist(), last_rows.tolist(), strict=True):
            sampling = request.sampling_params
            if end - request.num_prompt_tokens < max(sampling.min_tokens, 1):
                continue
            tokens = [sampling.eos_token_id, *(sampling.stop_token_ids or ())]
            if tokens := [token for token in tokens if token is not None]:
                rows.append(row)
                stops.append(tokens)
        if rows:
            most = max(map(len, stops))
            table = self._upload(np.array([row + [-1] * (most - len(row)) for row in stops]))
            index = self._upload(np.array(rows))
            self.mask[index] &= (input_ids[index, None] != table).all(1)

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
