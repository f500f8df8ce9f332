"""The vllm-calib command. Each subcommand imports what it needs, so --help is quick."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm_calib import command, stored_commands
from vllm_calib.defaults import CHUNK_SIZE, TEXT_WINDOW
from vllm_calib.options import FLAGS, Options, flag
from vllm_calib.settings import Selection
from vllm_calib.statistics import STATISTICS
from vllm_calib.version import VERSION

RUN_FLAGS: list[tuple[str, type, Any, str]] = [
    ("--split", str, "train", "the split of a hub dataset"),
    ("--subset", str, None, "its subset, if it has several"),
    ("--max-prompts", int, None, "read only the first N"),
    ("--text-window", int, TEXT_WINDOW, "tokens in each piece of a plain text file"),
    ("--max-new-tokens", int, 0, "also generate, capture and keep up to N tokens after a prompt"),
    ("--temperature", float, 0, "0 is greedy"),
    ("--top-p", float, 1, "sample from the likeliest tokens, up to this probability"),
    ("--seed", int, None, "for sampling, and for shuffling a mix (default: 0)"),
    ("--reasoning-budget", int, None, "the most tokens of thinking"),
    ("--logits-top-k", int, 0, "log-probabilities to keep for each generated token"),
    ("--chunk-size", int, CHUNK_SIZE, "prompts between two checks of the counts"),
    ("--replicas", int, None, "share the data among N engines, on Ray"),
    ("--ray-address", str, None, "their cluster, such as auto (default: a Ray on this machine)"),
]
EARLY_ENGINE_FLAGS = ("revision", "hf_token", "load_format", "seed")


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    arguments, rest = parser.parse_known_args(words)
    if arguments.command == "run":
        return command.exit_status(
            parser.prog, lambda: _run(arguments, rest, [parser.prog, *words])
        )
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return command.exit_status(parser.prog, lambda: arguments.action(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-calib", description="Calibration statistics from one pass through vLLM."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="pass data through a model and write its statistics",
        epilog="Any other flag after MODEL goes to vLLM's engine, such as --dtype, "
        "--max-model-len or --gpu-memory-utilization.",
        allow_abbrev=False,
    )
    run.add_argument("model", metavar="MODEL", help="a folder, or a Hugging Face model id")
    run.add_argument("--data", metavar="FILE", required=True, help="a data file, hf:NAME, or a mix")
    run.add_argument("--out", metavar="RUN", required=True, help="the folder to write to")
    large = [name for name, entry in STATISTICS.items() if entry.large]
    run.add_argument(
        "--capture",
        metavar="NAMES",
        help=f"comma-separated: {', '.join(STATISTICS)}, or all "
        f"(default: those that the model has, without {', '.join(large)})",
    )
    run.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    run.add_argument("--allow-pickle", action="store_true", help="trust a pickled data file")
    run.add_argument(
        "--column",
        action="append",
        metavar="[KEY=]NAME",
        help="read this column as text, or as a key such as prompt or domain; may be repeated",
    )
    for name, kind, default, meaning in RUN_FLAGS:
        shown = "" if default is None else f" (default: {default})"
        metavar = "NAME" if kind is str else "N"
        run.add_argument(name, type=kind, default=default, metavar=metavar, help=meaning + shown)
    command.add_checkpoint_flags(run, "1 for small state, and under 5%% of the time for large")
    for option in FLAGS:
        kind, meaning = option.metadata["kind"], option.metadata["meaning"]
        if kind is bool:
            run.add_argument(flag(option), action="store_const", const=True, help=meaning)
        else:
            shown = "all" if option.name == "max_layer" else str(option.default)
            meaning = f"{meaning} (default: {shown})"
            run.add_argument(flag(option), type=kind, metavar="N", help=meaning)
    # These engine flags say where the model is, which is checked before vLLM is imported.
    run.add_argument("--revision", help=argparse.SUPPRESS)
    run.add_argument("--hf-token", "--hf_token", nargs="?", const=True, help=argparse.SUPPRESS)
    run.add_argument("--load-format", "--load_format", help=argparse.SUPPRESS)

    stored_commands.add_parsers(commands)
    return parser


def _run(arguments: argparse.Namespace, engine_flags: Sequence[str], words: Sequence[str]) -> None:
    from vllm_calib.data.files import Source, parse_columns
    from vllm_calib.driver.job import Generation, Job
    from vllm_calib.store.layout import Layout

    flags = vars(arguments) | {"seed": arguments.seed or 0}
    given = {name: getattr(arguments, name) for name in EARLY_ENGINE_FLAGS}
    job = Job(
        model=arguments.model,
        source=Source(
            arguments.data,
            parse_columns(arguments.column),
            arguments.split,
            arguments.subset,
            arguments.allow_pickle,
            most=arguments.max_prompts,
            seed=flags["seed"],
        ),
        layout=Layout(Path(arguments.out)),
        selection=Selection.parse(arguments.capture),
        options=Options.from_environment().changed(flags),
        generation=Generation(**{field.name: flags[field.name] for field in fields(Generation)}),
        chunk_size=arguments.chunk_size,
        text_window=arguments.text_window,
        progress=True,
        resume=arguments.resume,
        engine_args={name: value for name, value in given.items() if value is not None},
        engine_flags=engine_flags,
        checkpoint_every=command.checkpoint_every(arguments),
        replicas=arguments.replicas,
        ray_address=arguments.ray_address,
    )
    command.run_and_report(job, words)
