"""REAP saliency: the sum of routing weight times the norm of the expert's unweighted output."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("expert outputs",),
    {
        "sums": Field(("domain", "expert"), "float64", Merge.SUM, "saliency"),
        "counts": counts("domain", "expert"),
    },
    halved=True,
    sidecar=True,
)
