"""The importance matrix: the sum of squares of each input channel, without routing weights.

Sums and counts of different runs merge by addition.
"""

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import Statistic


class Imatrix(Statistic):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for tap in taps.inputs():
            self.keep(tap, sums="squares")
