"""The texts of the quality benchmarks, and a changed model's scores on them, in Transformers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW, BLOCK_LINES = 512, 40


def windows(model: str, text: str, count: int) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(text[: 12 * WINDOW * count]).input_ids
    found = torch.tensor(ids).unfold(0, WINDOW, WINDOW)[:count]
    if len(found) < count:
        raise SystemExit(f"a text is too short for {count} windows")
    return found


def blocks(book: Path, every: int, which: int) -> str:
    """Some blocks of lines from all over it, as quality.sh takes them."""
    lines = enumerate(book.read_text().splitlines(keepends=True), 1)
    return "".join(line for number, line in lines if number // BLOCK_LINES % every == which)


def calibration(model: str, book: Path, sample: int) -> list[dict[str, list[int]]]:
    """Samples 0 to 2 share no line with each other, or with `held_out`."""
    return [
        {"prompt_token_ids": ids} for ids in windows(model, blocks(book, 6, sample), 32).tolist()
    ]


def held_out(model: str, book: Path, count: int) -> torch.Tensor:
    return windows(model, blocks(book, 12, 3), count)


def with_error(values: Any) -> list[float]:
    """Their mean, and its standard error."""
    values = np.asarray(values)
    return [round(float(x), 5) for x in (values.mean(), values.std(ddof=1) / len(values) ** 0.5)]


class Judge:
    """Change its `model`, and then ask for scores. KL is over the whole vocabulary."""

    def __init__(
        self, folder: str, texts: dict[str, torch.Tensor], kept: Path | None = None
    ) -> None:
        """`kept` is a file for the original's results, which a later run then need not make."""
        torch.set_grad_enabled(False)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.texts, self.original = texts, dict[str, torch.Tensor]()
        if kept and kept.exists():
            self.original, self.original_losses = torch.load(kept)
            return
        self.original_losses = {name: found["loss"] for name, found in self.scores().items()}
        if kept:
            torch.save((self.original, self.original_losses), kept)

    def scores(self, *only: str) -> dict[str, dict[str, list[float]]]:
        """By text, each window's loss and KL."""
        found: dict[str, dict[str, list[float]]] = {}
        for name in only or self.texts:
            found[name] = {"loss": [], "kl": []}
            states = torch.cat([self._states(ids) for ids in self.texts[name].split(4)])
            first = self.original.setdefault(name, states)
            for ids, ours, theirs in zip(self.texts[name], states, first, strict=True):
                q, p = self._logprobs(ours), self._logprobs(theirs)
                found[name]["loss"].append(round(-float(q.gather(1, ids[1:, None]).mean()), 5))
                found[name]["kl"].append(round(float((p.exp() * (p - q)).sum(1).mean()), 6))
        return found

    def _states(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model.model(ids, use_cache=False).last_hidden_state[:, :-1]

    def _logprobs(self, states: torch.Tensor) -> torch.Tensor:
        return (self.model.lm_head(states) / self.model.config.logits_scaling).log_softmax(1)
