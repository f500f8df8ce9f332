"""Which rows each expert takes in one step."""

from typing import NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    """The router's choices, and the grouping that vLLM made of them for its own GEMMs.

    Pair `token * top_k + choice` goes to expert `topk_ids[token, choice]`.
    """

    topk_ids: Tensor
    sorted_pairs: Tensor | None
    """Pairs in blocks of one expert each, filled up with numbers past the last pair.

    None in very small batches, where block i holds just pair i.
    """
    block_experts: Tensor
    padded_pairs: Tensor
    """One number: how much of sorted_pairs is in use. The rest is uninitialized."""
    block_size: int
