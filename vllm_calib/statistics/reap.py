"""REAP saliency: the sum of routing weight times the norm of the expert's unweighted output.

Runs merge by addition.
"""

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import ByDomain


class Reap(ByDomain):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for layer in taps.moe:
            self.keep(layer.output, sums="saliency")
