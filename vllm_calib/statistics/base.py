"""What a statistic is given, and what it must provide."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from vllm_calib.kernels.routing import Routing

DenseReader = Callable[[Tensor], None]
"""Takes a layer's input, [rows, width]. It is traced by torch.compile, so it may only call ops."""

ExpertReader = Callable[[Tensor, Routing], None]
"""Takes an input of the experts: one row a token, or one row a (token, choice) pair."""


class Statistic(Protocol):
    """Allocates its state when asked for a reader, and only updates it in place afterwards.

    A site is one input of one layer, named after the module that takes it.
    """

    def __init__(self, row_mask: Tensor) -> None: ...

    def dense_reader(self, site: str, width: int) -> DenseReader: ...

    def expert_reader(self, site: str, width: int, experts: int) -> ExpertReader: ...

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Tensors by site and field. The field `counts` holds the rows that a site has added."""
