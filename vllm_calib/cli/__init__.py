"""The vllm-calib command. Each subcommand imports what it needs, so --help is quick."""

import argparse
import sys
from collections.abc import Sequence

from vllm_calib.cli import (
    command,
    compare,
    compress,
    doctor,
    export,
    merge,
    plan,
    prune,
    report,
    run,
)
from vllm_calib.version import VERSION

COMMANDS = compress, run, plan, report, merge, export, prune, compare, doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    arguments, rest = parser.parse_known_args(words)
    arguments.words = [parser.prog, *words]
    if "engine_flags" in arguments:
        arguments.engine_flags = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return command.exit_status(parser.prog, lambda: arguments.action(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-calib", description="Calibrate, prune and quantize models through vLLM."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in COMMANDS:
        module.add_parser(commands)
    return parser
