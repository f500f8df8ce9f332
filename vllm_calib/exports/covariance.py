"""The content of covariance.pt: full matrices, from the record's triangles."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vllm_calib.exports.hollow import Fill, filling
from vllm_calib.store.run import Fields
from vllm_calib.system.overlap import Threads

MATRICES = {"gate_up_proj": "gate_proj", "down_proj": "down_proj"}
THREADS = 8


class Covariances:
    def __init__(
        self, sites: Mapping[str, Fields], moe_layers: Mapping[str, int], dtype: torch.dtype
    ) -> None:
        self.sites, self.dtype = sites, dtype
        found: dict[str, Any] = {"n_experts": 0, "n_layers": len(moe_layers)}
        found |= {name: {} for name in ("sigma_in", "token_counts", "sigma_dense", "dense_counts")}
        self.fields = found
        """Its matrices are never touched, and so take no memory."""
        of_experts, dense = [], []
        for site, fields in sites.items():
            (layer, _, leaf), counts = site.rpartition("."), fields["counts"]
            for expert in np.flatnonzero(counts).tolist():
                matrix = torch.empty([_width(fields["sums"])] * 2, dtype=dtype)
                if layer in moe_layers:
                    key = moe_layers[layer], expert, MATRICES[leaf]
                    found["sigma_in"][key], found["token_counts"][key] = matrix, int(counts[expert])
                    found["n_experts"] = len(counts)
                    of_experts.append((site, expert))
                else:
                    found["sigma_dense"][site], found["dense_counts"][site] = matrix, int(counts[0])
                    dense.append((site, expert))
        self.places = defaultdict[str, list[tuple[int, int]]](list)
        """By site, each expert and the place of its matrix among those of `fields`."""
        for index, (site, expert) in enumerate(of_experts + dense):
            self.places[site].append((expert, index))

    def write_into(self, path: Path) -> None:
        """Raises OverflowError if a sum does not fit the dtype."""
        threads = min(THREADS, len(os.sched_getaffinity(0)))
        with filling(path) as fill, Threads(threads) as pool:
            for site, places in self.places.items():
                triangles = self.sites[site]["sums"]
                # No element of a covariance is further from zero than the largest on its diagonal.
                diagonals = triangles[:, _places(_width(triangles)).diagonal()]
                if diagonals.max() > torch.finfo(self.dtype).max:
                    name = str(self.dtype).removeprefix("torch.")
                    raise OverflowError(f"the sums of {site} do not fit {name}")
                list(pool.map(partial(self._expand, fill, triangles), places))

    def _expand(self, fill: Fill, triangles: np.ndarray, place: tuple[int, int]) -> None:
        # NumPy rounds to float16 at half this speed, and tiny sums at a tenth.
        rounded = torch.from_numpy(triangles[place[0]]).to(self.dtype).numpy()
        fill(place[1], rounded.take(_places(_width(triangles))))


def _width(triangles: np.ndarray) -> int:
    return math.isqrt(2 * triangles.shape[1])


@lru_cache(1)
def _places(width: int) -> np.ndarray:
    """Of each element, in the triangle."""
    each = np.arange(width)
    lower = (each * (each + 1) // 2)[:, None] + each
    return np.maximum(lower, lower.T)
