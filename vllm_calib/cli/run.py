"""The run subcommand."""

import argparse
from dataclasses import fields
from typing import Any

from vllm_calib.cli import command, flags
from vllm_calib.config.defaults import CHUNK_SIZE
from vllm_calib.config.options import Options
from vllm_calib.config.settings import Selection

RUN_FLAGS: list[flags.Flag] = [
    ("--max-new-tokens", int, 0, "also generate, capture and keep up to N tokens after a prompt"),
    ("--temperature", float, 0, "0 is greedy"),
    ("--top-p", float, 1, "sample from the likeliest tokens, up to this probability"),
    ("--reasoning-budget", int, None, "the most tokens of thinking"),
    ("--logits-top-k", int, 0, "log-probabilities to keep for each generated token"),
    ("--chunk-size", int, CHUNK_SIZE, "prompts between two checks of the counts"),
    ("--replicas", int, None, "share the data among N engines, on Ray"),
    ("--ray-address", str, None, "their cluster, such as auto (default: a Ray on this machine)"),
]


def add_parser(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="pass data through a model and write its statistics",
        epilog="Any other flag after MODEL goes to vLLM's engine, such as --dtype, "
        "--max-model-len or --gpu-memory-utilization.",
        allow_abbrev=False,
    )
    run.add_argument("model", metavar="MODEL", help="a folder, or a Hugging Face model id")
    flags.add_data_flags(run)
    run.add_argument("--out", metavar="RUN", required=True, help="the folder to write to")
    flags.add_capture_flags(run)
    flags.add_stream_flag(run)
    run.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    flags.add_flags(run, RUN_FLAGS)
    flags.add_checkpoint_flags(run, "1 for small state, and under 5%% of the time for large")
    flags.add_verbose_flag(run)
    flags.add_hub_flags(run)
    run.set_defaults(action=_run, engine_flags=[])


def _run(arguments: argparse.Namespace) -> None:
    from vllm_calib.config.generation import Generation

    values = vars(arguments) | {"seed": arguments.seed or 0}
    job = flags.job_of(
        arguments,
        selection=Selection.parse(arguments.capture),
        options=Options.from_environment().changed(values),
        generation=Generation(**{field.name: values[field.name] for field in fields(Generation)}),
        chunk_size=arguments.chunk_size,
        checkpoint_every=flags.checkpoint_every(arguments),
        replicas=arguments.replicas,
        ray_address=arguments.ray_address,
    )
    command.run_and_report(job, arguments.words, arguments.verbose)
