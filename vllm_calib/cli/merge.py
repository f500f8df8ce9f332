"""The merge subcommand."""

import argparse
from typing import Any

from vllm_calib.cli import command, flags


def add_parser(commands: Any) -> None:
    merge = flags.add_writer(
        commands, "merge", "add up runs of one model over different data", "a new run"
    )
    merge.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    merge.add_argument(
        "--weights",
        metavar="W",
        nargs="+",
        help="how many times each run's tokens count, such as 1,3 (default: once)",
    )

    merge.set_defaults(action=_merge)


def _merge(arguments: argparse.Namespace) -> None:
    from vllm_calib.passes.merging import merge_runs
    from vllm_calib.reports.summary import summary
    from vllm_calib.store.layout import Layout

    weights = arguments.weights and " ".join(arguments.weights).replace(",", " ").split()
    merged = merge_runs(arguments.runs, arguments.out, weights=weights)
    command.show(summary(merged, Layout(arguments.out)))
