"""Softmax scores and choices of each expert, apart for sinks: the first token of each sequence."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("router",),
    {
        "scores": Field(("domain", "sink", "expert"), "float64", Merge.SUM, "scores"),
        "counts": counts("domain", "sink", "expert"),
        "tokens": Field(
            ("domain", "sink"),
            "int64",
            Merge.SUM,
            derive=lambda fields, top_k: fields["counts"].sum(2) // top_k,
        ),
    },
    sidecar=True,
)
