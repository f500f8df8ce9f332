"""Which experts to keep. See docs/shrink/pruning.md."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vllm_calib.errors import CalibError
from vllm_calib.store.run import Fields, Run

OUTLYING = 10
"""An expert is protected if its largest output is this many times its layer's median."""
MANY = 32


class Choice(NamedTuple):
    kept: list[int]
    removed: list[int]
    protected: list[int]


def domain_weights(run: Run, given: Mapping[str, float]) -> np.ndarray:
    names = [domain.name for domain in run.facts.domains]
    for name, weight in given.items():
        if name not in names:
            raise CalibError(f"{run.path} has no domain {name!r}: it has {', '.join(names)}")
        if not 0 <= weight < math.inf:
            raise CalibError(f"the weight of {name} must be 0 or more, not {weight}")
    weights = np.array([given.get(name, 1.0) for name in names])
    if given and not weights.any():
        raise CalibError("every domain has the weight 0")
    return weights


def scores(run: Run, by: str, weights: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """By site. An expert that no token reached scores 0."""
    if by == "reap":
        sites = run.statistic("reap-scores")
        return {site: saliency(fields, weights) for site, fields in sites.items()}
    counts = expert_load(run, weights)
    if by == "frequency":
        return counts
    rng = np.random.default_rng(seed)
    return {site: rng.random(len(counts[site])) for site in run.facts.model.moe_layers}


def saliency(fields: Fields, weights: np.ndarray) -> np.ndarray:
    return weights @ fields["sums"] / np.maximum(weights @ fields["counts"], 1e-300)


def expert_load(run: Run, weights: np.ndarray) -> dict[str, np.ndarray]:
    """By site, each expert's tokens."""
    held = run.facts.statistics
    name = (
        "reap-scores" if "reap-scores" in held and "routing-stats" not in held else "routing-stats"
    )
    return {site: weights @ fields["counts"] for site, fields in run.statistic(name).items()}


def outliers(run: Run) -> dict[str, np.ndarray]:
    """By site, each outlying expert's largest output, and 0 for the others.

    A few experts make a model's massive activations. They are chosen rarely, and it fails without.
    """
    found = {}
    for site, fields in run.statistic("per-expert-max").items():
        largest = fields["maxima"].max(0)
        usual = np.median(largest[fields["counts"].any(0)])
        found[site] = np.where(largest >= OUTLYING * usual, largest, 0)
    return found


def top_k(run: Run) -> int:
    """The most experts that a layer chose for a token. config.json may leave it to a default."""
    load = expert_load(run, np.ones(len(run.facts.domains)))
    return max(round(counts.sum() / max(run.tokens, 1)) for counts in load.values())


def count_step(experts: int, groups: int) -> int:
    """Each group loses whole experts, and FlashInfer's router on Blackwell takes them in fours."""
    return math.lcm(groups, 4) if experts >= MANY else groups


def kept_count(experts: int, ratio: float, groups: int) -> int:
    step = count_step(experts, groups)
    odd = experts % step
    return experts - odd - max(round((ratio * experts - odd) / step), 0) * step


def choose(score: np.ndarray, outlying: np.ndarray, kept: int, groups: int) -> Choice:
    """Each group keeps equally many. Of equal experts, the first stays."""
    chosen = []
    for group in np.split(np.arange(len(score)), groups):
        order = np.lexsort([-score[group], -outlying[group]])
        chosen += sorted(group[order[: kept // groups]].tolist())
    removed = sorted(set(range(len(score))).difference(chosen))
    return Choice(chosen, removed, [expert for expert in chosen if outlying[expert]])
