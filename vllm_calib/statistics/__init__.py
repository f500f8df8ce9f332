"""The registry of statistics. It imports none of them, so that --help needs no torch."""

from collections.abc import Iterable
from typing import NamedTuple


class Entry(NamedTuple):
    variable: str
    """Its switch, after VLLM_CALIB_CAPTURE_."""
    implementation: str
    """A subclass of statistics.base.Statistic, as module:name."""
    taps: tuple[str, ...] = ()
    """Tap switches that it makes unnecessary. Set beside it, they are not bare."""
    needs_experts: bool = True
    large: bool = False
    """Off by default, and stored one site to a file."""
    by_domain: bool = False
    sidecar: bool = True
    options: tuple[str, ...] = ()
    """Those that say what it holds. The manifest records them."""

    @property
    def switch(self) -> str:
        return f"VLLM_CALIB_CAPTURE_{self.variable}"


COVARIANCE = "input-covariance"
_INPUTS, _OUTPUTS = ("EXPERT", "EXPERT_MID"), ("EXPERT_UNWEIGHTED",)

STATISTICS = {
    "imatrix": Entry("IMATRIX", "imatrix:Imatrix", _INPUTS, needs_experts=False, sidecar=False),
    "reap-scores": Entry("REAP_SCORES", "reap:Reap", ("ROUTER", *_OUTPUTS), by_domain=True),
    "routing-stats": Entry("ROUTING_STATS", "routing:RoutingStats", ("ROUTER",), by_domain=True),
    "router-logits-stats": Entry(
        "ROUTER_LOGITS_STATS", "router_logits:RouterLogits", ("ROUTER",), by_domain=True
    ),
    "per-expert-max": Entry("PER_EXPERT_MAX", "expert_max:ExpertMax", _OUTPUTS, by_domain=True),
    "wanda-scalar-row": Entry("WANDA_SCALAR_ROW", "wanda:Wanda", ("ROUTER", "EXPERT")),
    "absmax": Entry("ABSMAX", "absmax:Absmax", _INPUTS, needs_experts=False, sidecar=False),
    "output-reservoir": Entry(
        "OUTPUT_RESERVOIR",
        "reservoir:Reservoir",
        _OUTPUTS,
        large=True,
        options=("output_reservoir_cap", "output_reservoir_seed"),
    ),
    "block-outputs": Entry(
        "BLOCK_OUTPUTS",
        "block_outputs:BlockOutputs",
        ("BLOCK",),
        large=True,
        options=("block_outputs_subset_size",),
    ),
    COVARIANCE: Entry(
        "INPUT_COV",
        "covariance:Covariance",
        _INPUTS,
        needs_experts=False,
        large=True,
        options=("input_cov_down", "input_cov_dense"),
    ),
}


def has_sidecar(names: Iterable[str]) -> bool:
    return any(STATISTICS[name].sidecar for name in names if name in STATISTICS)


def reads_experts(taps: Iterable[str]) -> bool:
    """Whether any of these tap switches is inside the experts."""
    return any(tap.startswith("EXPERT") for tap in taps)


def checkpoint_flag(name: str) -> str:
    return f"--{STATISTICS[name].variable.lower().replace('_', '-')}-checkpoint-every-chunks"
