"""Read the names, shapes and positions of the tensors in safetensors files."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from vllm_calib.errors import CalibError, one_line

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Header(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def size(self) -> int:
        """Count the tensor's bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class StoredTensor(NamedTuple):
    """Says where a tensor's bytes lie."""

    file: str
    start: int
    size: int
    name: str
    dtype: torch.dtype
    shape: list[int]

    @property
    def header(self) -> Header:
        return Header(self.dtype, self.shape)


def header_of(name: str, dtype: str, shape: Sequence[int]) -> Header:
    """Make a header from safetensors' own name for a dtype."""
    if dtype not in DTYPES:
        raise CalibError(f"{name} has the dtype {dtype}, which this release cannot read")
    return Header(DTYPES[dtype], shape)


def stored_tensors(files: Iterable[str | Path]) -> list[StoredTensor]:
    """List the files' tensors in their order on disk."""
    tensors = []
    for path in sorted(map(str, files)):
        with _reading(path):
            status = Path(path).stat()
            tensors += _tensors_in(path, status.st_size, status.st_ino, status.st_ctime_ns)
    return tensors


@lru_cache(maxsize=1024)
def _tensors_in(path: str, file_size: int, *version: int) -> list[StoredTensor]:
    """A job opens its model many times. `version` tells a file from an earlier one at its path."""
    with opened(path) as file:
        views = {name: file.get_slice(name) for name in file.offset_keys()}
        headers = {n: header_of(n, v.get_dtype(), v.get_shape()) for n, v in views.items()}
    # The format allows no gaps, and no bytes after the last tensor.
    tensors, start = [], file_size - sum(header.size for header in headers.values())
    for name, header in headers.items():
        tensors.append(
            StoredTensor(path, start, header.size, name, header.dtype, list(header.shape))
        )
        start += header.size
    return tensors


@contextmanager
def opened(shard: str | Path) -> Iterator[Any]:
    with _reading(shard), safetensors.safe_open(shard, "pt") as file:
        yield file


@contextmanager
def _reading(shard: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise CalibError(f"cannot read {shard}: {one_line(error)}") from error
