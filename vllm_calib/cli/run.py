"""The run subcommand."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm_calib.cli import command, flags
from vllm_calib.config.defaults import CHUNK_SIZE
from vllm_calib.config.options import Options
from vllm_calib.config.settings import Selection
from vllm_calib.config.streaming import parse_stream_layers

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
EARLY_ENGINE_FLAGS = ("revision", "hf_token", "load_format", "seed")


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
    # These engine flags say where the model is, which is checked before vLLM is imported.
    run.add_argument("--revision", help=argparse.SUPPRESS)
    run.add_argument("--hf-token", "--hf_token", nargs="?", const=True, help=argparse.SUPPRESS)
    run.add_argument("--load-format", "--load_format", help=argparse.SUPPRESS)

    run.set_defaults(action=_run, engine_flags=[])


def _run(arguments: argparse.Namespace) -> None:
    from vllm_calib.config.generation import Generation
    from vllm_calib.passes.run.job import Job
    from vllm_calib.store.layout import Layout

    values = vars(arguments) | {"seed": arguments.seed or 0}
    given = {name: getattr(arguments, name) for name in EARLY_ENGINE_FLAGS}
    job = Job(
        model=arguments.model,
        source=flags.source_of(arguments),
        layout=Layout(Path(arguments.out)),
        selection=Selection.parse(arguments.capture),
        options=Options.from_environment().changed(values),
        generation=Generation(**{field.name: values[field.name] for field in fields(Generation)}),
        chunk_size=arguments.chunk_size,
        text_window=arguments.text_window,
        progress=True,
        resume=arguments.resume,
        engine_args={name: value for name, value in given.items() if value is not None},
        engine_flags=arguments.engine_flags,
        checkpoint_every=flags.checkpoint_every(arguments),
        replicas=arguments.replicas,
        ray_address=arguments.ray_address,
        stream_layers=parse_stream_layers(arguments.stream_layers),
    )
    command.run_and_report(job, arguments.words)
