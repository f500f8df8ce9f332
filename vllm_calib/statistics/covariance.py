"""The uncentred covariance Σxxᵀ of each expert's input, as a lower triangle.

Options add the other inputs.
"""

from vllm_calib.statistics.fields import Field, Merge, Statistic, counts

STATISTIC = Statistic(
    ("expert inputs",),
    {
        "sums": Field(("expert", "triangle"), "float32", Merge.SUM),
        "counts": counts("expert"),
    },
    collector="covariance:Covariance",
    sidecar=True,
)
