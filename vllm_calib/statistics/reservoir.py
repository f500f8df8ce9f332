"""A uniform sample of each expert's unweighted outputs."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("expert outputs",),
    {
        "samples": Field(("expert", "slot", "column"), "the model's", Merge.WITH_ITS_KEY),
        "keys": Field(("expert", "slot"), "int64", Merge.SMALLEST_KEYS),
        "counts": counts("expert"),
    },
    collector="reservoir:Reservoir",
    sidecar=True,
)
