"""The vllm-calib command. Each subcommand imports what it needs, so --help is quick."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_calib.defaults import CHUNK_SIZE, TEXT_WINDOW
from vllm_calib.errors import CalibError
from vllm_calib.options import FLAGS, Options, flag
from vllm_calib.settings import Selection
from vllm_calib.statistics import STATISTICS
from vllm_calib.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        if arguments.command == "run":
            _run(arguments, rest)
        else:
            _export(arguments)
    except CalibError as error:
        print(f"vllm-calib: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vllm-calib: interrupted", file=sys.stderr)
        return 130
    return 0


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
    run.add_argument("--data", metavar="FILE", required=True, help="a .jsonl or .txt file")
    run.add_argument("--out", metavar="RUN", required=True, help="the folder to write to")
    large = [name for name, entry in STATISTICS.items() if entry.large]
    run.add_argument(
        "--capture",
        metavar="NAMES",
        help=f"comma-separated: {', '.join(STATISTICS)}, or all "
        f"(default: those that the model has, without {', '.join(large)})",
    )
    for name, default, meaning in [
        ("--max-new-tokens", 0, "also capture up to N greedy tokens after each prompt"),
        ("--chunk-size", CHUNK_SIZE, "prompts between two checks of the counts"),
        ("--text-window", TEXT_WINDOW, "tokens in each piece of a plain text file"),
    ]:
        run.add_argument(
            name, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    for option in FLAGS:
        kind, meaning = option.metadata["kind"], option.metadata["meaning"]
        if kind is bool:
            run.add_argument(flag(option), action="store_const", const=True, help=meaning)
        else:
            shown = "all" if option.name == "max_layer" else option.default
            meaning = f"{meaning} (default: {shown})"
            run.add_argument(flag(option), type=kind, metavar="N", help=meaning)
    # These engine flags say where the model is, which is checked before vLLM is imported.
    run.add_argument("--revision", help=argparse.SUPPRESS)
    run.add_argument("--hf-token", "--hf_token", nargs="?", const=True, help=argparse.SUPPRESS)
    run.add_argument("--load-format", "--load_format", help=argparse.SUPPRESS)

    export = commands.add_parser(
        "export", help="write a stored run in another tool's format", allow_abbrev=False
    )
    export.add_argument("target", choices=["imatrix", "sidecars"])
    export.add_argument("run", metavar="RUN", help="a run's folder")
    export.add_argument(
        "--out",
        metavar="PATH",
        type=Path,
        required=True,
        help="a .gguf or .dat file for imatrix, and a new folder for sidecars",
    )
    return parser


def _run(arguments: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # This process computes nothing with torch, so it is safe to fork, which saves an import.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Unwind as for Ctrl-C, or the engine's process would live on and keep the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from vllm_calib.driver.job import Job, run_job
    from vllm_calib.report.summary import summary
    from vllm_calib.store.layout import Layout

    given = {name: getattr(arguments, name) for name in ("revision", "hf_token", "load_format")}
    job = Job(
        model=arguments.model,
        data=Path(arguments.data),
        layout=Layout(Path(arguments.out)),
        selection=Selection.parse(arguments.capture),
        options=Options.from_environment().changed(vars(arguments)),
        max_new_tokens=arguments.max_new_tokens,
        chunk_size=arguments.chunk_size,
        text_window=arguments.text_window,
        progress=True,
        engine_args={name: value for name, value in given.items() if value is not None},
        engine_flags=engine_flags,
    )
    print(summary(run_job(job), job.layout))


def _export(arguments: argparse.Namespace) -> None:
    from vllm_calib.export.imatrix import WRITERS, export_imatrix
    from vllm_calib.store.run import open_run

    if arguments.target == "sidecars":
        from vllm_calib.export.sidecars import export_sidecars

        export_sidecars(open_run(arguments.run), arguments.out)
    elif arguments.out.suffix in WRITERS:
        export_imatrix(open_run(arguments.run), [arguments.out])
    else:
        raise CalibError(f"--out must end in {' or '.join(WRITERS)}, which selects the format")
    print(f"Wrote {arguments.out}")
