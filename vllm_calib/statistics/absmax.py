"""The largest magnitude in each channel of every input, and of the keys and values.

Runs merge by the larger maximum, and by adding counts.
"""

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import Statistic


class Absmax(Statistic):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for tap in taps.inputs():
            self.keep(tap, maxima="maxima")
        for layer in taps.attention:
            self.keep(layer.key, maxima="maxima")
            self.keep(layer.value, maxima="maxima")
