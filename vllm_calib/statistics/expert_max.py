"""The largest magnitude in each expert's unweighted output.

Runs merge by the larger maximum, and by adding counts.
"""

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import ByDomain


class ExpertMax(ByDomain):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for layer in taps.moe:
            self.keep(layer.output, maxima="maxima")
