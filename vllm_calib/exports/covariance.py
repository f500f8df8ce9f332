"""The fields of covariance.pt: full matrices, from the record's triangles."""

import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vllm_calib.exports.scratch import scratch_array
from vllm_calib.store.run import Fields

MATRICES = {"gate_up_proj": "gate_proj", "down_proj": "down_proj"}
THREADS = 8


def covariance_fields(
    sites: Mapping[str, Fields], moe_layers: Mapping[str, int], folder: Path, dtype: Any
) -> dict[str, Any]:
    """Raises OverflowError if a sum does not fit dtype."""
    found: dict[str, Any] = {"n_experts": 0, "n_layers": len(moe_layers)}
    found |= {name: {} for name in ("sigma_in", "token_counts", "sigma_dense", "dense_counts")}
    for site, fields in sites.items():
        triangles, counts = fields["sums"], fields["counts"]
        reached = np.flatnonzero(counts).tolist()
        width = math.isqrt(2 * triangles.shape[1])
        # No element of a covariance is further from zero than the largest on its diagonal.
        if triangles[:, _places(width).diagonal()].max() > np.finfo(dtype).max:
            raise OverflowError(f"the sums of {site} do not fit {np.dtype(dtype)}")
        matrices = scratch_array(folder, (len(reached), width, width), dtype)
        with ThreadPoolExecutor(min(THREADS, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(_expand, (triangles[expert] for expert in reached), matrices))
        layer, _, leaf = site.rpartition(".")
        for expert, matrix in zip(reached, matrices, strict=True):
            if layer in moe_layers:
                key = moe_layers[layer], expert, MATRICES[leaf]
                found["sigma_in"][key], found["token_counts"][key] = matrix, int(counts[expert])
                found["n_experts"] = len(counts)
            else:
                found["sigma_dense"][site], found["dense_counts"][site] = matrix, int(counts[0])
    return found


def _expand(triangle: np.ndarray, matrix: np.ndarray) -> None:
    # NumPy rounds to float16 at half this speed, and tiny sums at a tenth.
    rounded = torch.tensor(triangle, dtype=getattr(torch, matrix.dtype.name)).numpy()
    rounded.take(_places(len(matrix)), out=matrix, mode="wrap")  # the default mode takes a copy


@lru_cache(1)
def _places(width: int) -> np.ndarray:
    """Of each element, in the triangle."""
    each = np.arange(width)
    lower = (each * (each + 1) // 2)[:, None] + each
    return np.maximum(lower, lower.T)
