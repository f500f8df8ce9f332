"""What the two commands share: how they run a job, and how they end."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm_calib.errors import CalibError
from vllm_calib.statistics import STATISTICS, checkpoint_flag

if TYPE_CHECKING:
    from vllm_calib.driver.job import Job


def exit_status(program: str, action: Callable[[], None]) -> int:
    try:
        action()
    except CalibError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        return 130
    return 0


def run_and_report(job: "Job", words: Sequence[str]) -> None:
    """`words` is the command line, to be shown again if the run can be resumed."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # This process computes nothing with torch, so it is safe to fork, which saves an import.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Unwind as for Ctrl-C, or an engine that is still starting would live on and keep the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from vllm_calib.driver.run import run_job
    from vllm_calib.report.summary import summary

    layout, before = job.layout, _state(job)
    try:
        print(summary(run_job(job), layout))
    except (CalibError, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) or _state(job) != before:
            line = shlex.join([*words, *([] if job.resume else ["--resume"])])
            print(f"To go on from the last checkpoint:\n  {line}", file=sys.stderr)
        raise


def _state(job: "Job") -> list[int]:
    """Changes with each commit."""
    paths = job.layout.checkpoint, job.layout.stats
    return [path.stat().st_mtime_ns for path in paths if os.path.exists(path)]  # noqa: PTH110


def add_checkpoint_flags(parser: argparse.ArgumentParser, default: str) -> None:
    for name in STATISTICS:
        meaning = f"chunks between checkpoints; 0 for none (default: {default}). Each statistic"
        meaning += " has such a flag, and the shortest counts"
        parser.add_argument(
            checkpoint_flag(name),
            dest=f"every {name}",
            type=int,
            metavar="N",
            help=meaning if name == "imatrix" else argparse.SUPPRESS,
        )


def checkpoint_every(arguments: argparse.Namespace) -> dict[str, int | None]:
    return {name: getattr(arguments, f"every {name}") for name in STATISTICS}
