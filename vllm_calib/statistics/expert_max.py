"""The largest magnitude in each expert's unweighted output."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("expert outputs",),
    {
        "maxima": Field(("domain", "expert"), "float32", Merge.MAXIMUM, "maxima"),
        "counts": counts("domain", "expert"),
    },
    sidecar=True,
)
