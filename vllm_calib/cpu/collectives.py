"""The two collectives of data-parallel MoE layers that vLLM's CPU communicator lacks."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class TorchCommunicator(CpuCommunicator):
    def all_gatherv(self, parts: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(parts, Tensor):
            return [self.all_gatherv(part, dim, sizes) for part in parts]
        sizes = sizes or [len(parts)] * self.world_size
        padded = parts.new_empty(max(sizes), *parts.shape[1:])
        padded[: len(parts)] = parts
        # As bytes, since Gloo has no FP8.
        gathered = self.all_gather(padded.view(torch.uint8)[None], 0).view(parts.dtype)
        return torch.cat([rows[:size] for rows, size in zip(gathered, sizes, strict=True)])

    def reduce_scatterv(self, x: Tensor, dim: int = 0, sizes: list[int] | None = None) -> Tensor:
        total = self.all_reduce(x.clone())
        return total.split(sizes or len(x) // self.world_size)[self.rank_in_group]
