"""Softmax scores and choices of each expert, apart for sinks: the first token of each sequence.

Runs merge by addition.
"""

from torch import Tensor

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import ByDomain
from vllm_calib.store.shares import Place


class RouterLogits(ByDomain):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for layer in taps.moe:
            self.keep(layer.router, scores="scores")

    def stored(self, site: str, domains: int) -> dict[str, Tensor]:
        fields = super().stored(site, domains)
        return fields | {"tokens": fields["counts"].sum(2) // self.sites[site].rows_per_token}

    def place(self, site: str, field: str) -> Place:
        return {}  # a worker has all of a router or none, and `tokens` has no experts
