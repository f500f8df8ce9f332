"""How often each expert is chosen, and the sum of its routing weights."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("router",),
    {
        "weights": Field(("domain", "expert"), "float64", Merge.SUM, "weights"),
        "counts": counts("domain", "expert"),
    },
    sidecar=True,
)
