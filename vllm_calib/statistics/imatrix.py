"""The importance matrix: the sum of squares of each input channel, without routing weights."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("inputs",),
    {
        "sums": Field(("expert", "column"), "float64", Merge.SUM, "squares"),
        "counts": counts("expert"),
    },
    halved=True,
)
