"""The output of each MoE block, for every token of the first requests."""

from vllm_calib.statistics.fields import Field, Merge, Statistic

STATISTIC = Statistic(
    ("block outputs",),
    {
        "hidden_states": Field(("token", "column"), "the model's", Merge.ROWS),
        "lengths": Field(("prompt",), "int64", Merge.ROW_COUNTS),
    },
    collector="block_outputs:BlockOutputs",
    sidecar=True,
)
