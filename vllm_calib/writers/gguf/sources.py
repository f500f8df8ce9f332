"""Read a checkpoint's plain tensors by name, and take a GGUF tensor's rows out of them."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_calib.checkpoint.plain_weights import PlainWeights
from vllm_calib.checkpoint.quantized.expand import Expansion
from vllm_calib.checkpoint.quantized.layouts import Mxfp4


class SourceReader:
    def __init__(self, weights: PlainWeights) -> None:
        self.weights = weights

    def read(self, name: str) -> Tensor:
        """Read one of `weights.headers`, from all the tensors that it is stored as."""
        ((_, tensor),) = self.weights.read_whole([name])
        return tensor


def mxfp4_sources(expansion: Expansion) -> set[str]:
    """Name the plain tensors that are stored as MXFP4."""
    return {
        matrix.name
        for matrix in expansion.matrices.values()
        if isinstance(matrix.layout, Mxfp4) or matrix.layout.scheme.layout == "gpt-oss"
    }


def are_whole_rows(starts: np.ndarray, columns: np.ndarray, elements: int) -> bool:
    """Tell whether these are plain rows of a source with so many elements."""
    width = len(columns)
    is_in_order = np.array_equal(columns, np.arange(width))
    return is_in_order and not elements % width and not (starts % width).any()


def are_first_rows(starts: np.ndarray, columns: np.ndarray) -> bool:
    """Tell whether these are a source's first elements, in their order."""
    width = len(columns)
    is_in_order = np.array_equal(columns, np.arange(width))
    return is_in_order and np.array_equal(starts, np.arange(len(starts)) * width)


def take_rows(source: Tensor, starts: np.ndarray, columns: np.ndarray) -> Tensor:
    """Give the matrix whose element (r, c) is element `starts[r] + columns[c]` of the source."""
    flat, device = source.flatten(), source.device
    if are_whole_rows(starts, columns, len(flat)):
        return flat.view(-1, len(columns))[torch.tensor(starts // len(columns), device=device)]
    return flat[torch.tensor(starts, device=device)[:, None] + torch.tensor(columns, device=device)]


def put_rows(flat: Tensor, starts: np.ndarray, columns: np.ndarray, rows: Tensor) -> None:
    """Undo `take_rows`, into a flattened source."""
    indices = partial(torch.tensor, device=flat.device)
    if are_whole_rows(starts, columns, len(flat)):
        flat.view(-1, len(columns))[indices(starts // len(columns))] = rows
    else:
        flat[indices(starts)[:, None] + indices(columns)] = rows
