"""The fields of covariance.pt: full matrices, from the record's triangles."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vllm_calib.exports.scratch import scratch_array
from vllm_calib.store.run import Fields

MATRICES = {"gate_up_proj": "gate_proj", "down_proj": "down_proj"}
STRIP = 64
"""Rows mirrored at a time, so that the transpose stays in the cache."""


def covariance_fields(
    sites: Mapping[str, Fields], moe_layers: Mapping[str, int], folder: Path, dtype: Any
) -> dict[str, Any]:
    """Raises OverflowError if a sum does not fit dtype."""
    found: dict[str, Any] = {"n_experts": 0, "n_layers": len(moe_layers)}
    found |= {name: {} for name in ("sigma_in", "token_counts", "sigma_dense", "dense_counts")}
    for site, fields in sites.items():
        triangles, counts = fields["sums"], fields["counts"]
        # No element of a covariance is further from zero than the largest on its diagonal.
        if triangles.max() > np.finfo(dtype).max:
            raise OverflowError(f"the sums of {site} do not fit {np.dtype(dtype)}")
        reached = np.flatnonzero(counts).tolist()
        width = math.isqrt(2 * triangles.shape[1])
        matrices = scratch_array(folder, (len(reached), width, width), dtype)
        lower, kind = np.tri(width, dtype=bool), getattr(torch, matrices.dtype.name)
        layer, _, leaf = site.rpartition(".")
        for expert, matrix in zip(reached, matrices, strict=True):
            # NumPy rounds to float16 at half this speed, and tiny sums at a tenth.
            matrix[lower] = torch.tensor(triangles[expert], dtype=kind).numpy()
            _mirror(matrix)
            if layer in moe_layers:
                key = moe_layers[layer], expert, MATRICES[leaf]
                found["sigma_in"][key], found["token_counts"][key] = matrix, int(counts[expert])
                found["n_experts"] = len(counts)
            else:
                found["sigma_dense"][site], found["dense_counts"][site] = matrix, int(counts[0])
    return found


def _mirror(matrix: np.ndarray) -> None:
    for start in range(0, len(matrix), STRIP):
        strip = slice(start, start + STRIP)
        matrix[:start, strip] = matrix[strip, :start].T
        corner = matrix[strip, strip]
        corner += np.tril(corner, -1).T  # its upper part holds zeros
