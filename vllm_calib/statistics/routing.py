"""How often each expert is chosen, and the sum of its routing weights.

Runs merge by addition.
"""

from torch import Tensor

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import ByDomain


class RoutingStats(ByDomain):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for layer in taps.moe:
            self.keep(layer.router, weights="weights")

    def stored(self, site: str, domains: int) -> dict[str, Tensor]:
        # The tap keeps sink tokens apart.
        return {name: tensor.sum(1) for name, tensor in super().stored(site, domains).items()}

    def restore(self, site: str, stored: dict[str, Tensor], tokens: int) -> None:
        # Only the sum matters here. router-logits-stats comes next, and restores the counts apart.
        for name, live in self.sites[site].fields.items():
            live[: len(stored[name]), 0].copy_(stored[name])
