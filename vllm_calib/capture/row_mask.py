"""The one mask that says which rows of a step are real tokens, seen for the first time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_calib.errors import CalibError


class RowMask:
    """False except during a real forward pass, so warm-up and graph capture add nothing."""

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.tensor = torch.zeros(max_rows, dtype=torch.bool, device=device)

    def arm(self, runner: Any, lengths: np.ndarray) -> None:
        """Mark this step's rows. Request i of the runner's batch has lengths[i] of them."""
        requests = [runner.requests[name] for name in runner.input_batch.req_ids]
        starts = runner.input_batch.num_computed_tokens_cpu[: len(requests)]
        ends = starts + lengths
        captured = np.array([request.num_captured_tokens for request in requests])
        if (starts > captured).any():
            raise CalibError("a request's first tokens came from a cache, and cannot be captured")
        for request, end in zip(requests, np.maximum(captured, ends).tolist(), strict=True):
            request.num_captured_tokens = end

        # A preempted request starts again at position 0: its first rows are repeats.
        repeats = np.minimum(captured - starts, lengths)
        runs = np.stack([repeats, lengths - repeats], axis=1).ravel()
        fresh = np.repeat(np.tile([False, True], len(requests)), runs)
        self.tensor[: len(fresh)] = self._upload(fresh)
        if runner.use_async_scheduling:
            self._drop_stop_tokens(requests, ends, lengths.cumsum() - 1, runner.input_ids.gpu)

    def clear(self) -> None:
        self.tensor.zero_()

    def _drop_stop_tokens(
        self, requests: list[Any], ends: np.ndarray, last_rows: np.ndarray, input_ids: Tensor
    ) -> None:
        """Unmark each generated token that has ended its request.

        Async scheduling runs a step before the host knows the last step's tokens, so a stop
        token gets a forward pass. Only the device can tell in time.
        """
        rows, stops = [], []
        for request, end, row in zip(requests, ends.tolist(), last_rows.tolist(), strict=True):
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
            self.tensor[index] &= (input_ids[index, None] != table).all(1)

    def _upload(self, array: np.ndarray) -> Tensor:
        # A fresh pinned buffer each time: the last step's copy may still be waiting its turn.
        host = torch.from_numpy(array)
        if self.tensor.is_cuda:
            return host.pin_memory().to(self.tensor.device, non_blocking=True)
        return host
