"""Which sites have the covariance's memory in which pass."""

from collections import defaultdict
from itertools import zip_longest

Layer = tuple[list[str], int]
"""Its sites, and the bytes that one worker needs for them."""


def plan_windows(
    rooms: list[tuple[int, list[Layer]]], begun: list[str], done: list[str]
) -> list[list[str]]:
    """`rooms` has each worker's bytes and layers. Pipeline stages go through theirs side by side.

    A checkpoint's window comes first. What no longer fits of it is done again later.
    """
    stages = defaultdict(list)
    for room, layers in rooms:
        stages[tuple(tuple(sites) for sites, _ in layers)].append((room, [n for _, n in layers]))
    plans = []
    for names, workers in stages.items():
        left = [index for index, sites in enumerate(names) if sites[0] not in done]
        windows = [_fitting([i for i in left if names[i][0] in begun], workers)] if begun else []
        left = [index for index in left if not any(index in window for window in windows)]
        while left:
            windows.append(_fitting(left, workers))
            del left[: len(windows[-1])]
        plans.append([[site for index in window for site in names[index]] for window in windows])
    return [
        [site for window in windows for site in window]
        for windows in zip_longest(*plans, fillvalue=[])
    ]


def _fitting(layers: list[int], workers: list[tuple[int, list[int]]]) -> list[int]:
    """The first of them, as many as fit in every worker. One always does."""
    while any(sum(sizes[index] for index in layers) > room for room, sizes in workers):
        layers = layers[:-1]
    return list(layers)
