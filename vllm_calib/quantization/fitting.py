"""Spend a number of bytes on a model's matrices, so that the predicted KL is least.

A matrix's KL is taken to be its sensitivity times its format's relative squared error, and the
matrices' KLs to add up. Both figures come from benchmarks/sensitivity.py.
"""

import heapq
import re
from collections.abc import Sequence
from typing import NamedTuple

ERRORS = {
    "iq2_xxs": 0.109,
    "iq2_xs": 0.082,
    "iq2_s": 0.058,
    "iq3_xxs": 0.032,
    "iq3_s": 0.017,
    "iq4_xs": 0.0055,
    "iq4_nl": 0.0054,
    "q4_k": 0.0049,
    "q5_0": 0.0016,
    "q5_k": 0.0012,
    "q6_k": 0.00027,
    "q8_0": 0.000023,
}
"""Of llama.cpp's types. Q2_K, Q3_K and Q4_0 lose to one of these that is no larger."""
INTEGER_ERRORS = {2: 0.136, 3: 0.036, 4: 0.0094, 8: 0.000042, 16: 0}
"""Of vLLM's integers in groups of 128, by their bits."""
SENSITIVITIES = {"q": 0.064, "k": 0.04, "v": 0.35, "o": 0.077, "mlp": 0.17}
"""`mlp` is for the gate, the up or the down of all a layer's experts, which are alike."""
HEAD, EMBEDDING = 4.4, 5.8
OUTER_LAYERS, OUTER_FACTOR = 2, 1.7
"""So many layers at each end of the model count so many times."""
KINDS = {
    r"ffn_|experts|mlp": SENSITIVITIES["mlp"],
    r"qkv": sum(SENSITIVITIES[name] for name in "qkv"),
    r"attn_v|kv_a|\bv_proj": SENSITIVITIES["v"],
    r"attn_k|\bk_proj": SENSITIVITIES["k"],
    r"attn_q|\bq_": SENSITIVITIES["q"],
}
"""By patterns of GGUF's names and of vLLM's. Any other counts as attention's output."""


class Option(NamedTuple):
    size: int
    kl: float
    format: str


def sensitivity_of(name: str, layer: int, layers: int) -> float:
    """Give that of one of a layer's matrices."""
    matching = (value for pattern, value in KINDS.items() if re.search(pattern, name))
    is_outer = min(layer, layers - 1 - layer) < OUTER_LAYERS
    return next(matching, SENSITIVITIES["o"]) * (OUTER_FACTOR if is_outer else 1)


def least_size(choices: Sequence[Sequence[Option]]) -> int:
    return sum(min(options).size for options in choices)


def fit(choices: Sequence[Sequence[Option]], room: int) -> list[Option]:
    """Take an option for each choice: the smallest, and then the steps that gain most a byte."""
    chosen, steps = [min(options) for options in choices], list[tuple[float, int, Option]]()
    room -= least_size(choices)

    def offer_best_step(index: int) -> None:
        now = chosen[index]
        better = (each for each in choices[index] if 0 < each.size - now.size <= room)
        rated = [((each.kl - now.kl) / (each.size - now.size), index, each) for each in better]
        if rated and min(rated)[0] < 0:
            heapq.heappush(steps, min(rated))

    for index in range(len(choices)):
        offer_best_step(index)
    while steps:
        _, index, option = heapq.heappop(steps)
        if (more := option.size - chosen[index].size) <= room:
            chosen[index], room = option, room - more
        offer_best_step(index)
    return chosen
