"""Perplexity, KL divergence and top-1 agreement, from log-probabilities."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SMALLEST_REST = 1e-6
"""Below this, one minus a sum of float32 probabilities is rounding."""


class Sums(NamedTuple):
    """Over one prompt's tokens."""

    tokens: int
    loss: float
    kl: float = 0
    agreed: float = 0


def prompt_sums(found: np.ndarray, first: np.ndarray | None, is_whole: bool) -> Sums:
    """Column 0 is the next token. Then `first` has its top k, and `found` its best and those k.

    The other tokens count as one, which can only lower the divergence.
    """
    loss = -found[:, 0].sum(dtype=np.float64)
    if first is None:
        return Sums(len(found), loss)
    log_p, log_q = first[:, 1:].astype(np.float64), found[:, 2:].astype(np.float64)
    p = np.exp(log_p)
    kl = (p * np.subtract(log_p, log_q, out=np.zeros_like(p), where=p > 0)).sum()
    if not is_whole:
        rest_p, rest_q = (np.maximum(1 - x.sum(1), SMALLEST_REST) for x in (p, np.exp(log_q)))
        kl += (rest_p * np.log(rest_p / rest_q)).sum()
    # By value, since two tokens can tie for first place.
    return Sums(len(found), loss, kl, (found[:, 2] == found[:, 1]).sum())


def summarized(sums: Sequence[Sums], first: Sequence[Sums] | None) -> dict[str, Any]:
    tokens, loss, kl, agreed = np.array(sums).T
    found: dict[str, Any] = {"perplexity": float(np.exp(loss.sum() / tokens.sum()))}
    if first is not None:
        added = loss - [prompt.loss for prompt in first]
        for name, totals in ("added_loss", added), ("kl", kl), ("top1_agreement", agreed):
            found[name] = mean = float(totals.sum() / tokens.sum())
            found[f"{name}_error"] = _standard_error(totals - mean * tokens, tokens.sum())
    return found


def _standard_error(residuals: np.ndarray, tokens: float) -> float | None:
    """Over prompts, since the tokens of one are not independent."""
    count = len(residuals)
    return (
        float(np.sqrt((residuals**2).sum() * count / (count - 1)) / tokens) if count > 1 else None
    )
