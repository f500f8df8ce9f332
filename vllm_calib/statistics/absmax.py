"""The largest magnitude in each channel of every input, and of the keys and values."""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("inputs", "cache"),
    {
        "maxima": Field(("expert", "column"), "float32", Merge.MAXIMUM, "maxima"),
        "counts": counts("expert"),
    },
)
