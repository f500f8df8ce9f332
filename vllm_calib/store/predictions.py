"""A model's predictions for some prompts, kept as its last hidden states and its head.

Together they give the log-probability of every word, in a small part of the room.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vllm_calib.system.atomic import writing
from vllm_calib.system.ranges import read_at, write_at

ROWS, HEAD = "hidden-states", "head.safetensors"
PROVEN_POSITIONS = 64
"""Those of the first prompt at which a stored head is compared with the model's own logits."""


@dataclass(frozen=True)
class Head:
    weight: Tensor
    """[word, hidden], in the dtype of the hidden states."""
    bias: Tensor
    scale: float = 1
    cap: float = 0
    """Gemma's limit on a logit. 0 is none."""

    def logprobs(self, rows: Tensor) -> Tensor:
        if rows.is_cuda and rows.itemsize == 2:
            logits = torch.mm(rows, self.weight.T, out_dtype=torch.float32)
        else:
            logits = rows.float() @ self.weight.T.float()
        logits = logits.add_(self.bias).mul_(self.scale)
        return (logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits).log_softmax(1)


@dataclass(frozen=True)
class Predictions:
    """It is a folder. Each prompt has a row for every token but its last."""

    folder: Path
    held_head: Head | None = None
    """A runner in this process hands its head over, and writes none."""

    def write_rows(self, first: int, rows: Tensor) -> None:
        content = rows.contiguous().cpu().view(torch.uint8).numpy()
        write_at(self.folder / ROWS, first * content.shape[1], content.data)

    def read_rows(self, first: int, count: int, head: Head) -> Tensor:
        rows = torch.empty(count, head.weight.shape[1], dtype=head.weight.dtype)
        read_at(self.folder / ROWS, first * rows[0].nbytes, rows.view(torch.uint8).numpy().data)
        return rows.to(head.weight.device)

    def write_head(self, head: Head) -> None:
        tensors = {"weight": head.weight, "bias": head.bias.float()}
        tensors["numbers"] = torch.tensor([head.scale, head.cap], dtype=torch.float64)
        with writing(self.folder):
            save_file(
                {name: x.contiguous().cpu() for name, x in tensors.items()}, self.folder / HEAD
            )

    def read_head(self, device: torch.device) -> Head:
        if self.held_head:
            return self.held_head
        tensors = load_file(self.folder / HEAD, str(device))
        return Head(tensors["weight"], tensors["bias"], *tensors["numbers"].tolist())
