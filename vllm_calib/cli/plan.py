"""The plan subcommand."""

import argparse
import json
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_calib.cli import command, flags
from vllm_calib.config.defaults import GIB, PLANNED_TOKENS
from vllm_calib.config.options import Options
from vllm_calib.config.settings import Selection
from vllm_calib.config.streaming import parse_stream_layers
from vllm_calib.errors import CalibError
from vllm_calib.system.sizes import size_text

if TYPE_CHECKING:
    from vllm_calib.planning.stages import Streamed
    from vllm_calib.planning.verdict import Verdict
# vLLM's own parser takes ten seconds to import, so the usual flags are read here.
ENGINE_FLAGS: list[tuple[tuple[str, ...], type]] = [
    (("--tensor-parallel-size", "-tp"), int),
    (("--pipeline-parallel-size", "-pp"), int),
    (("--data-parallel-size", "-dp"), int),
    (("--enable-expert-parallel", "-ep"), bool),
    (("--enforce-eager",), bool),
    (("--gpu-memory-utilization",), float),
    (("--max-num-seqs",), int),
]


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="say what memory and disk a run or compress needs, before any weights are fetched",
        epilog="It also takes vLLM's engine flags, such as -tp, --max-model-len or --dtype.",
        allow_abbrev=False,
    )
    parser.set_defaults(action=_plan, engine_flags=[])
    parser.add_argument("model", metavar="MODEL", help="a folder, a config.json or a model id")
    parser.add_argument(
        "--memory",
        type=_gibibytes,
        metavar="GIB",
        help="plan for GPUs of this size (default: this machine)",
    )
    parser.add_argument("--out", metavar="RUN", type=Path, help="also check the free disk there")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    flags.add_capture_flags(parser)
    parser.add_argument(
        "--max-new-tokens", type=int, default=0, metavar="N", help="as for run (default: 0)"
    )
    flags.add_stream_flag(parser)
    flags.add_compress_flags(parser)
    flags.add_data_flags(parser, required=False)
    flags.add_verbose_flag(parser)
    flags.add_hub_flags(parser)
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--tokens",
        type=int,
        default=PLANNED_TOKENS,
        metavar="N",
        help=f"the size of the data, if --data is not given (default: {PLANNED_TOKENS})",
    )
    for names, kind in ENGINE_FLAGS:
        how: Any = {"action": "store_const", "const": True} if kind is bool else {"type": kind}
        parser.add_argument(*names, help=argparse.SUPPRESS, **how)


def _gibibytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?(G|GB|GiB)?", text, re.IGNORECASE)
    if not match or not 0 < float(match[1]) < math.inf:
        raise argparse.ArgumentTypeError(f"give GiB, such as 80 or 23.5, not {text!r}")
    return math.ceil(float(match[1]) * GIB)


def _plan(arguments: argparse.Namespace) -> None:
    from vllm_calib.engine import log
    from vllm_calib.planning.answer import Question, answer

    names = [names[0][2:].replace("-", "_") for names, _ in ENGINE_FLAGS]
    names += flags.EARLY_ENGINE_FLAGS
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    question = Question(
        arguments.model,
        Selection.parse(arguments.capture),
        Options.from_environment().changed(vars(arguments)),
        parse_stream_layers(arguments.stream_layers),
        arguments.tokens,
        arguments.max_new_tokens > 0,
        arguments.memory,
        arguments.out,
        flags.recipe_of(arguments),
        flags.pruning_of(arguments),
        given,
    )
    if arguments.engine_flags or arguments.data:
        command.prepare_for_engines()
        with command.only_results_on_stdout(), log.kept(not arguments.verbose):
            from vllm_calib.engine.flags import parse_engine_flags
            from vllm_calib.passes.planning import with_data

            given |= parse_engine_flags(arguments.engine_flags)
            if arguments.data:
                source = flags.source_of(arguments)
                question = with_data(question, source, arguments.text_window, progress=True)
    plan, streamed, verdict = answer(question)
    command.show(json.dumps(plan, indent=2) if arguments.json else _table(plan, streamed, verdict))
    if verdict.fits == "no":
        raise CalibError(str(verdict))


def _table(plan: dict[str, Any], streamed: "Streamed | None", verdict: "Verdict") -> str:
    from vllm_calib.checkpoint.runner_choice import RunnerChoice
    from vllm_calib.reports.document import printable

    device, workers = plan["device"], plan["workers"]
    rows = [["", "Each worker" if workers > 1 else "Memory", "Disk"]]
    rows.append(["Weights", size_text(plan["weights"]), ""])
    rows.append(["Working memory, roughly", size_text(plan["working"]), ""])
    for name, sizes in plan["statistics"].items():
        rows.append(
            [name, size_text(sizes["memory"]), size_text(sizes["record"] + sizes["exports"])]
        )
    rows.append(
        [f"KV cache, for {plan['kv_cache_tokens']:,} tokens", size_text(plan["kv_cache"]), ""]
    )
    rows.append(["Available", size_text(plan["budget"]), ""])
    lines = [
        printable(f"{plan['model']}: {plan['architecture']}"),
        f"{workers} x {device['name']} of {size_text(device['total'])}, "
        f"for requests of up to {plan['max_model_len']:,} tokens",
        "",
        *command.aligned(rows),
        "",
        str(streamed or RunnerChoice(**plan["runner"])),
        f"Passes over the data: {plan['passes']}",
        f"Disk: {size_text(plan['disk'])} at the end, "
        f"and up to {size_text(plan['peak_disk'])} before",
    ]
    if plan["download_bytes"]:
        lines.append(f"Download: {size_text(plan['download_bytes'])} of weights, beside that")
    lines += [printable(plan["left_out"])] if plan["left_out"] else []
    for output, answer in plan["outputs"].items():
        words = filter(None, ["yes" if answer["possible"] else "no", answer["note"]])
        lines.append(printable(f"{output}: {', '.join(words)}"))
    is_compress = "results" in plan
    subject = "The job" if is_compress else "It"
    lines += {"yes": [f"{subject} fits."], "maybe": [f"Warning: {verdict}"], "no": []}[verdict.fits]
    lines += map(printable, _result_lines(plan)) if is_compress else []
    lines += map(printable, _size_lines(plan)) if "to_serve" in plan else []
    if plan["doubt"]:
        lines.append(printable(f"This plan is rough: {plan['doubt']}."))
    return "\n".join(lines)


def _size_lines(plan: dict[str, Any]) -> Iterator[str]:
    """Give the commands that make the largest model which can be served in that memory."""
    context, sizes = plan["to_serve"]["max_model_len"], plan["to_serve"]["sizes"]
    if any(sizes.values()):
        yield f"To serve it there with {context:,} tokens of context:"
    for scheme, engine in ("gguf", "llama.cpp"), ("mixed", "vLLM"):
        if sizes[scheme]:
            words = f"--scheme {scheme} --size {sizes[scheme] / 1e9:g}GB --out DIR"
            yield f"  vllm-calib compress {shlex.quote(plan['model'])} {words}    # for {engine}"


def _result_lines(plan: dict[str, Any]) -> Iterator[str]:
    from vllm_calib.writers.formats import is_gguf, layout_lines

    for result in plan["results"]:
        yield ""
        if plan["experts_kept"]:
            most = "at most " * plan["may_keep_fewer"]
            yield f"It keeps {most}{plan['experts_kept']} experts in each layer."
        if result["scheme"]:
            yield from layout_lines(result)
            yield from (f"  {sentence}" for sentence in result["loaders"])
        else:
            yield f"The pruned model: {size_text(result['file_bytes'])}"
        serving, device = result["serving"], plan["device"]
        place = f"{serving['gpus']} x {device['name']} of {size_text(device['total'])}"
        if serving["fits"]:
            flag = "--ctx-size" if is_gguf(result) else "--max-model-len"
            context = f"{flag} up to about {serving['max_model_len']:,}"
            yield f"  It can be served on {place}, with {context}."
        elif is_gguf(result) and device["name"] != "CPU":
            yield f"  It does not fit on {place}, but llama.cpp can keep a part in host memory."
        else:
            needed = size_text(serving["weights"] + serving["working"])
            yield f"  It cannot be served on {place}: each would need {needed}, and a KV cache."
