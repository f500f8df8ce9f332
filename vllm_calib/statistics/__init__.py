"""The registry of statistics. It imports none of them, so that --help needs no torch."""

from typing import NamedTuple


class Entry(NamedTuple):
    switch: str
    implementation: str
    """A class that follows statistics.base.Statistic, as module:name."""


STATISTICS = {
    "imatrix": Entry("VLLM_CALIB_CAPTURE_IMATRIX", "vllm_calib.statistics.imatrix:Imatrix"),
}
