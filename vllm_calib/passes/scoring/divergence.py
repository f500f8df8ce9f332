"""KL divergence, perplexity and top-1 agreement, from the predictions that models have left."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_calib.data.spool import Spool
from vllm_calib.errors import CalibError
from vllm_calib.store.predictions import PROVEN_POSITIONS, Predictions

PIECE_LOGITS = {True: 1 << 27, False: 1 << 24}
"""The logits that are held at a time, on a GPU or not."""
LONG_PROMPT, FIRST_POSITIONS = 1024, 256
"""With prompts this long, KL is also given for the first positions and for each doubling."""


class Scorer:
    """Each array has an entry for each scored token."""

    def __init__(self, spool: Spool, first: Predictions, top_k: int, device: torch.device) -> None:
        self.first, self.top_k, self.device = first, top_k, device
        self.first_head = first.read_head(device)
        marks, ids, domains = zip(*((p.scored, p.ids[1:], p.domain) for p in spool), strict=True)
        self.rows = np.flatnonzero(np.concatenate(marks))
        self.targets = torch.from_numpy(np.concatenate(ids)[self.rows]).long().to(device)
        self.positions = np.concatenate([np.flatnonzero(each) + 1 for each in marks])
        self.prompts = np.repeat(np.arange(len(marks)), [each.sum() for each in marks])
        self.domains = np.array(list(map(spool.pooled, domains)))[self.prompts]

    def perplexity(self) -> float:
        losses = torch.cat([_losses(p, targets) for p, targets in self._pieces(self.first)])
        return float(losses.double().mean().exp())

    def score(self, other: Predictions) -> dict[str, Any]:
        pieces = []
        for (p, targets), (q, _) in zip(self._pieces(self.first), self._pieces(other), strict=True):
            # By value, since two tokens can tie for first place.
            agrees = q.gather(1, p.argmax(1, keepdim=True))[:, 0] == q.amax(1)
            each = _losses(p, targets), _losses(q, targets), self._kl(p, q), agrees.float()
            pieces.append(torch.stack(each))
        first_loss, loss, kl, agrees = torch.cat(pieces, 1).double().cpu().numpy()
        if not (np.isfinite(kl).all() and np.isfinite(loss).all()):
            raise CalibError("it predicts NaN or infinity")
        everything = np.ones(len(kl), bool)
        return {
            **self._mean("kl", kl, everything),
            "kl_median": float(np.median(kl)),
            "kl_p99": float(np.quantile(kl, 0.99)),
            **self._mean("top1_agreement", agrees, everything),
            **self._mean("added_loss", loss - first_loss, everything),
            "perplexity": float(np.exp(loss.mean())),
            "domains": {
                name: self._kl_of(kl, self.domains == name)
                for name in dict.fromkeys(self.domains.tolist())
            },
            "by_position": list(self._by_position(kl)),
        }

    def _pieces(self, predictions: Predictions) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the log-probabilities of some scored tokens at a time, and those tokens."""
        head = self.first_head if predictions is self.first else predictions.read_head(self.device)
        size = max(PIECE_LOGITS[self.device.type == "cuda"] // len(head.weight), 1)
        for start in range(0, len(self.rows), size):
            wanted = self.rows[start : start + size]
            rows = predictions.read_rows(int(wanted[0]), int(wanted[-1] - wanted[0]) + 1, head)
            yield head.logprobs(rows[wanted - wanted[0]]), self.targets[start : start + size]

    def _kl(self, p: Tensor, q: Tensor) -> Tensor:
        """With a top k, the other tokens count as one, which can only lower the divergence."""
        if 0 < self.top_k < p.shape[1]:
            top = p.topk(self.top_k).indices
            rests = (x.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True) for x in (p, q))
            p, q = (torch.cat([x.gather(1, top), r], 1) for x, r in zip((p, q), rests, strict=True))
        return torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(1)

    def _kl_of(self, kl: np.ndarray, chosen: np.ndarray) -> dict[str, Any]:
        return self._mean("kl", kl, chosen) | {"scored_tokens": int(chosen.sum())}

    def _by_position(self, kl: np.ndarray) -> Iterator[dict[str, Any]]:
        start, stop = 0, FIRST_POSITIONS
        while max(start, LONG_PROMPT - 1) <= self.positions.max():
            if (chosen := (start <= self.positions) & (self.positions < stop)).any():
                yield {"start": start, "stop": stop} | self._kl_of(kl, chosen)
            start, stop = stop, 2 * stop

    def _mean(self, name: str, values: np.ndarray, chosen: np.ndarray) -> dict[str, float | None]:
        """The standard error is over prompts, since the tokens of one are not independent."""
        values, prompts = values[chosen], self.prompts[chosen]
        residuals, count = np.bincount(prompts, values - values.mean()), len(set(prompts.tolist()))
        error = np.sqrt((residuals**2).sum() * count / max(count - 1, 1)) / len(values)
        return {name: float(values.mean()), f"{name}_error": float(error) if count > 1 else None}


def _losses(logprobs: Tensor, targets: Tensor) -> Tensor:
    return -logprobs.gather(1, targets[:, None])[:, 0]


def require_same_as_own(
    predictions: Predictions, targets: Sequence[int], own: np.ndarray, device: torch.device
) -> None:
    """Check the stored head against what the model itself said of the first prompt's tokens."""
    if not np.isfinite(own).all():
        raise CalibError("it predicts NaN or infinity")
    head, count = predictions.read_head(device), min(len(targets), PROVEN_POSITIONS)
    logprobs = head.logprobs(predictions.read_rows(0, count, head))
    ours = -_losses(logprobs, torch.tensor(targets[:count], device=device)).cpu().numpy()
    if not abs(ours - own[:count]).mean() <= (1e-3 if head.weight.itemsize == 4 else 0.15):
        raise CalibError("its head is more than a product with a matrix, so it cannot be scored")
