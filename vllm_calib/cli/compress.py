"""The compress subcommand."""

import argparse
from pathlib import Path
from typing import Any

from vllm_calib.cli import command, flags
from vllm_calib.errors import CalibError
from vllm_calib.system import garbage


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compress",
        help="write a quantized or pruned model for stock vLLM or llama.cpp",
        epilog="Any other flag after MODEL goes to vLLM, such as --gpu-memory-utilization.",
        allow_abbrev=False,
    )
    parser.set_defaults(action=_compress, engine_flags=[])
    parser.add_argument("model", metavar="MODEL", help="a folder, or a Hugging Face model id")
    flags.add_data_flags(parser, required=False, has_default=True)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder")
    flags.add_compress_flags(parser)
    flags.add_stream_flag(parser)
    parser.add_argument("--resume", action="store_true", help="go on after the last stage")
    flags.add_verbose_flag(parser)
    flags.add_hub_flags(parser)


def _compress(arguments: argparse.Namespace) -> None:
    from vllm_calib.store.draft import Draft

    recipe, job = flags.recipe_of(arguments), flags.job_of(arguments)
    check = flags.check_of(arguments)
    command.prepare_for_engines()

    with garbage.importing():
        from vllm_calib.engine import log
        from vllm_calib.passes.compress.main import compress_job

    pruning = flags.pruning_of(arguments)
    with (
        command.offering_resume(arguments.words, job.resume, lambda: Draft(arguments.out).commits),
        command.only_results_on_stdout(),
        log.kept(not arguments.verbose),
    ):
        written, fault = compress_job(job, arguments.out, recipe, pruning, check)
    command.show(f"Wrote {arguments.out}", *written.lines)
    if fault:
        raise CalibError(fault)
