"""The importance matrix: the sum of squares of each input channel, without routing weights.

Sums and counts of different runs merge by addition.
"""

import torch
from torch import Tensor

from vllm_calib.kernels.expert_square_sum import expert_square_sum
from vllm_calib.kernels.routing import Routing
from vllm_calib.kernels.square_sum import square_sum
from vllm_calib.statistics.base import DenseReader, ExpertReader


class SquareSums:
    """One site's state. Each tensor has its own storage, as torch.compile needs for updates."""

    def __init__(self, row_mask: Tensor, matrices: int, width: int) -> None:
        self.row_mask = row_mask
        self.sums = row_mask.new_zeros(matrices, width, dtype=torch.float64)
        self.counts = row_mask.new_zeros(matrices, dtype=torch.int64)

    def add_dense(self, x: Tensor) -> None:
        square_sum(x, self.row_mask, self.sums, self.counts)

    def add_routed(self, x: Tensor, routing: Routing) -> None:
        expert_square_sum(x, routing, self.row_mask, self.sums, self.counts)


class Imatrix:
    def __init__(self, row_mask: Tensor) -> None:
        self.row_mask = row_mask
        self.sites: dict[str, SquareSums] = {}

    def dense_reader(self, site: str, width: int) -> DenseReader:
        self.sites[site] = SquareSums(self.row_mask, 1, width)
        return self.sites[site].add_dense

    def expert_reader(self, site: str, width: int, experts: int) -> ExpertReader:
        self.sites[site] = SquareSums(self.row_mask, experts, width)
        return self.sites[site].add_routed

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {name: {"sums": s.sums, "counts": s.counts} for name, s in self.sites.items()}
