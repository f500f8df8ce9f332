"""The compare subcommand."""

import argparse
import json
from pathlib import Path
from typing import Any

from vllm_calib.cli import command, flags
from vllm_calib.config.defaults import COMPARED_TOP_K
from vllm_calib.config.runner import RUN_WITH
from vllm_calib.config.streaming import parse_stream_layers
from vllm_calib.errors import CalibError
from vllm_calib.system import garbage

COLUMNS = (
    ("KL", "kl", ".4f"),
    ("Median", "kl_median", ".4f"),
    ("99th percentile", "kl_p99", ".3f"),
    ("Top-1 agreement", "top1_agreement", ".1%"),
    ("Added loss", "added_loss", ".4f"),
    ("Perplexity", "perplexity", ".3f"),
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="measure how far smaller models are from the original",
        epilog="Any other flag after the models goes to vLLM's engine.",
        allow_abbrev=False,
    )
    parser.set_defaults(action=_compare, engine_flags=[])
    parser.add_argument("model", metavar="MODEL", help="the original")
    parser.add_argument(
        "candidates", metavar="CANDIDATE", nargs="+", help="a folder, an id, or a GGUF file"
    )
    flags.add_data_flags(parser)
    parser.add_argument(
        "--top-k",
        type=int,
        default=COMPARED_TOP_K,
        metavar="N",
        help="take KL over MODEL's N likeliest tokens and the rest as one, which is a lower bound "
        "(default: 0, the whole vocabulary)",
    )
    flags.add_stream_flag(parser)
    flags.add_llama_cpp_flag(parser)
    flags.add_verbose_flag(parser)
    parser.add_argument("--out", metavar="FILE.json", type=Path, help="also write the figures here")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _compare(arguments: argparse.Namespace) -> None:
    from vllm_calib.system.atomic import atomic, refuse_existing

    asked = parse_stream_layers(arguments.stream_layers)
    if arguments.out:
        refuse_existing(arguments.out)
        if not arguments.out.parent.is_dir():
            raise CalibError(f"cannot write {arguments.out}: its folder does not exist")
    command.prepare_for_engines()

    with garbage.importing():
        from vllm_calib.engine import log
        from vllm_calib.engine.flags import parse_engine_flags
        from vllm_calib.passes.scoring.compare import compare

    models, source = [arguments.model, *arguments.candidates], flags.source_of(arguments)
    sizes = arguments.text_window, arguments.top_k
    with command.only_results_on_stdout(), log.kept(not arguments.verbose):
        given = parse_engine_flags(arguments.engine_flags)
        given |= {RUN_WITH: arguments.run_with} if arguments.run_with else {}
        comparison = compare(models, source, *sizes, given, asked, llama_cpp=arguments.llama_cpp)
    text = json.dumps(comparison, indent=2)
    command.show(text if arguments.json else table(comparison))
    if arguments.out:
        with atomic(arguments.out) as draft:
            draft.write_text(text + "\n")
    if failed := [row["model"] for row in comparison["models"] if "error" in row]:
        raise CalibError(f"could not score {', '.join(failed)}")


def table(result: dict[str, Any]) -> str:
    from vllm_calib.reports.scores import SEEN, detail_lines, with_error

    rows, notes = [["Model", *(title for title, _, _ in COLUMNS)]], []
    for row in result["models"]:
        cells = [with_error(row, name, form) for _, name, form in COLUMNS]
        rows.append([row["model"], *(["failed", *cells[1:]] if "error" in row else cells)])
        own = [*detail_lines(row), *[SEEN] * row["was_in_calibration"]] if "kl" in row else []
        own += ["Its inputs were not rounded."] * (row.get("inputs_rounded") is False)
        notes += [f"{row['model']}:", *(f"  {line}" for line in own)] if own else []
    data, top_k = result["data"], result["kl_top_k"]
    cut = f", of which {data['truncated_rows']:,} were cut" if data["truncated_rows"] else ""
    over = "the whole vocabulary"
    if top_k:
        over = f"the first model's top {top_k} tokens and the rest as one, so it is a lower bound"
    return "\n".join(
        [
            *command.aligned(rows),
            "",
            *notes,
            f"{data['scored_tokens']:,} tokens in {data['prompts']:,} prompts{cut}. Loss and KL "
            "are in nats a token, ± one standard error.",
            *["In chats, only the assistant's tokens count."] * bool(data["chats"]),
            f"KL is over {over}.",
        ]
    )
