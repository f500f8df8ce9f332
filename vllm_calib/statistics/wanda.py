"""Wanda's scalar row for experts: the sum of (routing weight times input)² in each channel."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("expert inputs",),
    {
        "sums": Field(("expert", "column"), "float64", Merge.SUM, "weighted_squares"),
        "counts": counts("expert"),
    },
    sidecar=True,
)
