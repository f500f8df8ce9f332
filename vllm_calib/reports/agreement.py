"""Is this enough data? How far the two halves of a run agree. See docs/calibrate/reports.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vllm_calib.compression.expert_choice import own_counts
from vllm_calib.errors import CalibError
from vllm_calib.models.sites import layer_of
from vllm_calib.reports.experts import (
    RATIO,
    Absent,
    by_layer,
    criterion,
    is_of_experts,
    pruned,
    require,
)
from vllm_calib.store.halves import Half, both_halves, first_half
from vllm_calib.store.run import Fields, Run

MOST_DIFFERENCE = 0.2
"""For nine matrices in ten. The whole run's own error is about half of its halves' difference."""
LEAST_AGREEMENT = 0.9
RATIOS = RATIO, 0.5
FEWEST_REMOVED = 8
"""Fewer could agree by chance."""


class Halves:
    def __init__(self, run: Run) -> None:
        self.run = run
        try:
            self.found: Half | str = first_half(run)
        except CalibError as error:
            self.found = str(error)

    @property
    def first(self) -> Half:
        if isinstance(self.found, str):
            raise Absent(self.found)
        return self.found

    def facts(self) -> dict[str, Any]:
        tokens = [self.first.tokens, self.run.tokens - self.first.tokens]
        return {"interleaved": self.first.interleaved, "tokens": tokens}

    def imatrix(self) -> dict[str, Any]:
        require(self.run, "imatrix")
        first, whole = self.first.statistics["imatrix"], self.run.statistic("imatrix")
        sites = {
            site: differences(*both_halves(whole[site], first[site]))
            for site in sorted(whole, key=layer_of)
        }
        kinds = {}
        for kind in "dense", "experts":
            rows = (sites[site] for site in sites if is_of_experts(site) == (kind == "experts"))
            if found := [value for row in rows for value in row if value is not None]:
                median, ninth = np.quantile(found, [0.5, 0.9], method="higher").tolist()
                kinds[kind] = {"matrices": len(found), "median": median, "ninth_decile": ninth}
        worst = max((kind["ninth_decile"] for kind in kinds.values()), default=0)
        return {
            "enough": worst <= MOST_DIFFERENCE,
            # Sampling noise falls with the root of the tokens.
            "data_factor": (worst / MOST_DIFFERENCE) ** 2,
            "tokens_needed": round(self.run.tokens * (worst / MOST_DIFFERENCE) ** 2),
            "kinds": kinds,
            "sites": sites,
        }

    def pruning(self) -> dict[str, Any]:
        """At the first ratio, with all of them in `ratios`."""
        by, name = criterion(self.run)
        first, whole = self.first.statistics[name], self.run.statistic(name)
        pairs = {site: both_halves(whole[site], first[site]) for site in whole}
        halves = [{site: pairs[site][i] for site in pairs} for i in (0, 1)]
        found = [self._at(ratio, whole, halves) for ratio in RATIOS]
        brief = [{key: one[key] for key in one if key != "layers"} for one in found]
        return found[0] | {"by": by, "ratios": brief}

    def _at(
        self, ratio: float, whole: Mapping[str, Fields], halves: list[dict[str, Fields]]
    ) -> dict[str, Any]:
        choices, layers, shared, total = [pruned(self.run, ratio, h) for h in halves], [], 0, 0
        for (layer, choice), fields in zip(
            pruned(self.run, ratio, whole).items(), by_layer(whole).values(), strict=True
        ):
            removed = [half[layer].removed for half in choices]
            layers.append({"layer": layer, "removed": choice.removed, "by_halves": removed})
            # Both halves remove an expert that neither has seen, which proves nothing.
            reached = set(np.flatnonzero(own_counts(fields).any(0)).tolist())
            one, other = map(reached.intersection, removed)
            shared, total = shared + 2 * len(one & other), total + len(one) + len(other)
        if total < 2 * FEWEST_REMOVED:
            raise Absent(f"a half would remove under {FEWEST_REMOVED} experts that have tokens")
        factor = ((1 - shared / total) / (1 - LEAST_AGREEMENT)) ** 2
        return {
            "enough": shared / total >= LEAST_AGREEMENT,
            "agreement": shared / total,
            "ratio": ratio,
            "tokens_needed": round(self.run.tokens * factor),
            "layers": layers,
        }


def differences(*halves: Fields) -> list[float | None]:
    """For each matrix of a site, the mean over its channels of |a - b| over the mean of a and b.

    Channels count equally: a few huge ones would decide a norm or a cosine, and always agree.
    It is 2 where only one half has tokens, and None where neither has.
    """
    a, b = (half["sums"] / np.maximum(half["counts"], 1)[:, None] for half in halves)
    both = a + b
    sums = np.divide(2 * abs(a - b), both, out=np.zeros_like(both), where=both > 0).sum(1)
    channels = np.count_nonzero(both, axis=1)
    return [float(s / n) if n else None for s, n in zip(sums, channels, strict=True)]
