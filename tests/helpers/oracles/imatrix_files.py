"""Readers of llama.cpp's two formats, independent of the product's writers."""

import io
import struct

import numpy as np
from gguf import GGUFReader


def read_gguf(path):
    """Name to (sums [experts, width], counts [experts])."""
    tensors = {t.name: np.array(t.data, dtype=np.float64) for t in GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    assert len(tensors) == 2 * len(names)
    return {
        name: (np.atleast_2d(tensors[f"{name}.in_sum2"]), tensors[f"{name}.counts"].ravel())
        for name in names
    }


def read_dat(path):
    """Name to (ncall, values), then the chunk count and the dataset's name."""
    file = io.BytesIO(path.read_bytes())

    def integer():
        return struct.unpack("<i", file.read(4))[0]

    entries = {}
    for _ in range(integer()):
        name = file.read(integer()).decode()
        entries[name] = integer(), np.frombuffer(file.read(4 * integer()), "<f4")
    chunks, dataset = integer(), file.read(integer()).decode()
    assert not file.read()
    return entries, chunks, dataset


def relative_errors(found, expected):
    """Per tensor, the L2 distance of the sums over the L2 norm of the expected ones."""
    return {
        name: np.linalg.norm(found[name][0] - sums) / np.linalg.norm(sums)
        for name, (sums, _) in expected.items()
    }


def worst_by_kind(errors):
    worst = {}
    for name, error in errors.items():
        kind = "expert input" if "_exps" in name else "dense"
        kind = "expert down" if "down_exps" in name else kind
        worst[kind] = max(worst.get(kind, 0.0), float(error))
    return worst
