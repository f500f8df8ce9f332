"""Define the flags that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_calib.config.check import Check
from vllm_calib.config.defaults import CRITERIA, DEFAULT_DATA, MAX_KL, TEXT_WINDOW
from vllm_calib.config.options import FLAGS, flag
from vllm_calib.config.recipe import GGUF_SCHEMES, METHODS, SCHEMES, Recipe
from vllm_calib.config.registry import STATISTICS, checkpoint_flag
from vllm_calib.config.runner import RUN_WITH, RUNNERS
from vllm_calib.config.streaming import parse_stream_layers
from vllm_calib.errors import CalibError

if TYPE_CHECKING:
    from vllm_calib.data.files import Source
    from vllm_calib.passes.run.job import Job
    from vllm_calib.pruning.choosing import Pruning

EARLY_ENGINE_FLAGS = ("revision", "hf_token", "load_format", "seed", RUN_WITH)
MODEL_HELP = "the run's model, if it is no longer where the run found it"
Flag = tuple[str, type, Any, str]
DATA_FLAGS: list[Flag] = [
    ("--split", str, "train", "the split of a hub dataset or a folder"),
    ("--subset", str, None, "its subset, if it has several"),
    ("--max-prompts", int, None, "read only the first N"),
    ("--text-window", int, TEXT_WINDOW, "tokens in each piece of a plain text file"),
    ("--seed", int, None, "for shuffling a mix, for sampling, and for --by random (default: 0)"),
]


def add_flags(parser: argparse.ArgumentParser, flags: Sequence[Flag]) -> None:
    for name, kind, default, meaning in flags:
        shown = "" if default is None else f" (default: {default})"
        metavar = "NAME" if kind is str else "N"
        parser.add_argument(name, type=kind, default=default, metavar=metavar, help=meaning + shown)


def add_capture_flags(parser: argparse.ArgumentParser) -> None:
    large = [name for name, entry in STATISTICS.items() if entry.large]
    parser.add_argument(
        "--capture",
        metavar="NAMES",
        help=f"comma-separated: {', '.join(STATISTICS)}, or all "
        f"(default: those that the model has, without {', '.join(large)})",
    )
    for option in FLAGS:
        kind, meaning = option.metadata["kind"], option.metadata["meaning"]
        if kind is bool:
            parser.add_argument(flag(option), action="store_const", const=True, help=meaning)
        else:
            shown = "all" if option.name == "max_layer" else str(option.default)
            meaning = f"{meaning} (default: {shown})"
            parser.add_argument(flag(option), type=kind, metavar="N", help=meaning)


def add_data_flags(
    parser: argparse.ArgumentParser, required: bool = True, has_default: bool = False
) -> None:
    parser.add_argument(
        "--data",
        action="append",
        metavar="FILE",
        required=required,
        help="a data file, a folder, a glob in quotes, hf:NAME, or a mix; may be repeated"
        + " (default: a built-in mix of open datasets)" * has_default,
    )
    parser.add_argument("--allow-pickle", action="store_true", help="trust a pickled data file")
    add_column_flag(parser)
    add_flags(parser, DATA_FLAGS)


def add_column_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        action="append",
        metavar="[KEY=]NAME",
        help="read this column as text, or as a key such as prompt, answer or domain; KEY= leaves "
        "a key unread; may be repeated",
    )


def source_of(arguments: argparse.Namespace) -> "Source":
    from vllm_calib.data.files import Source, parse_columns
    from vllm_calib.data.places import Names

    return Source(
        Names(arguments.data or [DEFAULT_DATA]),
        parse_columns(arguments.column),
        arguments.split,
        arguments.subset,
        arguments.allow_pickle,
        most=arguments.max_prompts,
        seed=arguments.seed or 0,
    )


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


def add_writer(commands: Any, name: str, meaning: str, out: str) -> argparse.ArgumentParser:
    """Add a command that starts from stored runs, and writes to --out."""
    parser = commands.add_parser(name, help=meaning, allow_abbrev=False)
    parser.add_argument("--out", metavar="PATH", type=Path, required=True, help=out)
    return parser


def add_stream_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stream-layers",
        default="auto",
        metavar="auto|off|N",
        help="load N layers at a time, and pass all the data through them "
        "(default: auto, which does so if the model does not fit)",
    )
    parser.add_argument(
        "--run-with",
        choices=RUNNERS,
        help="whose code runs the model (default: auto, which takes vLLM's where that is right)",
    )


def add_verbose_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="print the engine's log too")


def add_hub_flags(parser: argparse.ArgumentParser) -> None:
    """Add the engine flags that say where the model is.

    They are checked before vLLM is imported.
    """
    parser.add_argument("--revision", help=argparse.SUPPRESS)
    parser.add_argument("--hf-token", "--hf_token", nargs="?", const=True, help=argparse.SUPPRESS)
    parser.add_argument("--load-format", "--load_format", help=argparse.SUPPRESS)


def job_of(arguments: argparse.Namespace, **further: Any) -> "Job":
    from vllm_calib.passes.run.job import Job
    from vllm_calib.store.layout import Layout

    given = {name: getattr(arguments, name) for name in EARLY_ENGINE_FLAGS}
    return Job(
        model=arguments.model,
        source=source_of(arguments),
        layout=Layout(Path(arguments.out)),
        text_window=arguments.text_window,
        resume=arguments.resume,
        engine_args={name: value for name, value in given.items() if value is not None},
        engine_flags=arguments.engine_flags,
        stream_layers=parse_stream_layers(arguments.stream_layers),
        **further,
    )


def add_compress_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say what `compress` makes. `plan` takes them too."""
    parser.add_argument(
        "--scheme",
        metavar="NAMES",
        help=f"the format of the weights. For vLLM: {', '.join(SCHEMES)}. As GGUF, for llama.cpp: "
        f"{', '.join(GGUF_SCHEMES)}. Several, with commas between them, give a result each",
    )
    parser.add_argument(
        "--size",
        metavar="SIZES",
        help="with --scheme gguf or mixed: fit the weights into this, such as 12GB; several, with "
        "commas between them, give a result each",
    )
    parser.add_argument("--method", choices=METHODS, help="(default: gptq)")
    parser.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help="for w4a16 and w8a16 (default: 128, or the largest that fits)",
    )
    parser.add_argument("--only", choices=["experts"], help="quantize only the routed experts")
    parser.add_argument(
        "--ignore",
        action="append",
        metavar="REGEX",
        help="leave matrices whose names hold this as they are; may be repeated",
    )
    parser.add_argument(
        "--serve-gpus",
        type=int,
        metavar="N",
        help="the GPUs that will serve the result, which the groups must suit (default: 1)",
    )
    parser.add_argument(
        "--tensor-type",
        action="append",
        metavar="REGEX=TYPE",
        help="for GGUF or mixed, the type of the tensors whose names hold this; may be repeated",
    )
    add_llama_cpp_flag(parser)
    add_pruning_flags(parser, "--prune", required=False)
    parser.add_argument(
        "--eval-data",
        action="append",
        metavar="FILE",
        help="score the result on this (default: a few prompts that are held out of --data)",
    )
    parser.add_argument(
        "--max-kl",
        type=float,
        metavar="X",
        help=f"fail if the result's KL from the original is larger (default: {MAX_KL:g})",
    )
    parser.add_argument("--no-check", action="store_true", help="do not score the result")


def add_llama_cpp_flag(parser: Any) -> None:
    parser.add_argument(
        "--llama-cpp",
        metavar="DIR",
        help="for GGUF, a checkout of llama.cpp whose converter is run "
        "(default: a tested commit, which is fetched into the cache)",
    )


def add_pruning_flags(parser: argparse.ArgumentParser, ratio_flag: str, required: bool) -> None:
    amount = parser.add_mutually_exclusive_group(required=required)
    kind, meaning = (float, "") if required else (_ratio_or_auto, ", or auto to suit a --size")
    amount.add_argument(
        ratio_flag, type=kind, metavar="RATIO", help=f"the share of experts to remove{meaning}"
    )
    amount.add_argument("--keep", type=int, metavar="N", help="the experts to keep in each layer")
    parser.add_argument(
        "--by", choices=CRITERIA, help="(default: pairs, or total for a run without expert-pairs)"
    )
    parser.add_argument(
        "--domain-weight",
        action="append",
        default=[],
        metavar="NAME=W",
        help="count a domain's tokens W times; may be repeated",
    )


def _ratio_or_auto(text: str) -> float | str:
    """`Pruning` refuses any other word than auto."""
    try:
        return float(text)
    except ValueError:
        return text


def domain_weights_of(arguments: argparse.Namespace) -> dict[str, float]:
    weights = {}
    for given in arguments.domain_weight:
        name, _, weight = given.rpartition("=")
        try:
            weights[name] = float(weight)
        except ValueError:
            raise CalibError(f"--domain-weight takes NAME=NUMBER, not {given!r}") from None
    return weights


def recipe_of(arguments: argparse.Namespace) -> Recipe | None:
    names = "scheme", "method", "group_size", "only", "ignore", "serve_gpus"
    given = (getattr(arguments, name) for name in (*names, "tensor_type", "llama_cpp", "size"))
    return Recipe.of(*given)


def pruning_of(arguments: argparse.Namespace) -> "Pruning | None":
    given = arguments.prune, arguments.keep, arguments.by, domain_weights_of(arguments)
    if given == (None, None, None, {}):
        return None
    from vllm_calib.pruning.choosing import Pruning

    return Pruning.of(*given, arguments.seed or 0)


def check_of(arguments: argparse.Namespace) -> Check | None:
    from vllm_calib.data.files import Source
    from vllm_calib.data.places import Names

    names, trusts = arguments.eval_data, arguments.allow_pickle
    source = Source(Names(names), allow_pickle=trusts) if names else None
    return Check.of(not arguments.no_check, source, arguments.max_kl)
