"""Wanda's scalar row for experts: the sum of (routing weight times input)² in each channel.

Runs merge by addition.
"""

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.options import Options
from vllm_calib.statistics.base import Statistic


class Wanda(Statistic):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        for layer in taps.moe:
            self.keep(layer.gate_up, sums="weighted_squares")
