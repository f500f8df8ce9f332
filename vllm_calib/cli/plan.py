"""The plan subcommand."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_calib.cli import command, flags
from vllm_calib.config.defaults import GIB
from vllm_calib.config.options import Options, require_at_least
from vllm_calib.config.registry import STATISTICS
from vllm_calib.config.settings import Selection, Settings
from vllm_calib.config.spelling import check_spelling
from vllm_calib.config.streaming import parse_stream_layers
from vllm_calib.errors import CalibError

if TYPE_CHECKING:
    from vllm_calib.planning.setup import Setup
    from vllm_calib.planning.stages import Streamed
    from vllm_calib.planning.verdict import Verdict
TOKENS = 1 << 20
# vLLM's own parser takes ten seconds to import, so the usual flags are read here.
ENGINE_FLAGS: list[tuple[tuple[str, ...], type]] = [
    (("--tensor-parallel-size", "-tp"), int),
    (("--pipeline-parallel-size", "-pp"), int),
    (("--data-parallel-size", "-dp"), int),
    (("--enable-expert-parallel", "-ep"), bool),
    (("--enforce-eager",), bool),
    (("--gpu-memory-utilization",), float),
    (("--max-num-seqs",), int),
    (("--revision",), str),
]


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="say what memory, disk and passes a run needs, from config.json alone",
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
    parser.add_argument(
        "--tokens",
        type=int,
        default=TOKENS,
        metavar="N",
        help=f"the size of the data, for a streamed run's hidden states (default: {TOKENS})",
    )
    for names, kind in ENGINE_FLAGS:
        how: Any = {"action": "store_const", "const": True} if kind is bool else {"type": kind}
        parser.add_argument(*names, help=argparse.SUPPRESS, **how)


def _gibibytes(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?(G|GB|GiB)?", text, re.IGNORECASE)
    if not found or not 0 < float(found[1]) < math.inf:
        raise argparse.ArgumentTypeError(f"give GiB, such as 80 or 23.5, not {text!r}")
    return math.ceil(float(found[1]) * GIB)


def _plan(arguments: argparse.Namespace) -> None:
    from vllm_calib.planning import verdict
    from vllm_calib.planning.stages import choose

    require_at_least(1, arguments.tokens, "--tokens")
    (setup, left_out), generates = _setup(arguments), arguments.max_new_tokens > 0
    asked = parse_stream_layers(arguments.stream_layers)
    if streamed := choose(setup, asked, generates, arguments.tokens):
        setup = streamed.setup
    verdicts = [verdict.of_stages(streamed) if streamed else verdict.of_memory(setup, generates)]
    hidden = streamed.disk_bytes if streamed else 0
    verdicts += [verdict.of_disk(setup, arguments.out, 0, hidden)] if arguments.out else []
    verdicts += [] if arguments.memory else [verdict.of_gpus(setup)]
    worst = min(verdicts, key=lambda found: ("no", "maybe", "yes").index(found.fits))
    found = {"model": arguments.model} | _figures(setup, streamed, worst) | {"left_out": left_out}
    print(json.dumps(found, indent=2) if arguments.json else _table(found, streamed, worst))
    if worst.fits == "no":
        raise CalibError(str(worst))


def _setup(arguments: argparse.Namespace) -> tuple["Setup", str | None]:
    """Also returns the line on the statistics that the run would leave out."""
    from vllm_calib.models import abilities
    from vllm_calib.models.files import read_config
    from vllm_calib.models.shape import Shape
    from vllm_calib.planning.setup import Device, Setup, workers_of

    check_spelling()
    selection = Selection.parse(arguments.capture)
    options = Options.from_environment().changed(vars(arguments))
    names = (names[0][2:].replace("-", "_") for names, _ in ENGINE_FLAGS)
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.engine_flags:
        command.prepare_for_engines()
        with command.only_results_on_stdout():
            from vllm_calib.engine.flags import parse_engine_flags

            given |= parse_engine_flags(arguments.engine_flags)
    if not arguments.max_new_tokens and "compilation_config" not in given:
        given.setdefault("enforce_eager", True)  # as `run` does for all but the longest data
    config = read_config(arguments.model, given.get("revision"), given.get("hf_token"))
    for key, value in (given.get("hf_overrides") or {}).items():
        is_nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        config[key] = config[key] | value if is_nested else value

    shape = Shape(config)
    may_stream = arguments.stream_layers != "off" and not arguments.max_new_tokens
    model = shape.architecture, config, shape.has_experts
    lacking = abilities.lacking_statistics(*model, given.get("quantization"), may_stream)
    selection, left_out = abilities.narrowed(selection, lacking)
    settings = Settings.for_driver(selection, shape.has_experts, options)
    for name in settings.capture:
        if STATISTICS[name].needs_experts and not shape.has_experts:
            raise CalibError(f"{name} needs a mixture of experts, and this model has no such layer")
        if name in lacking:
            raise CalibError(f"cannot capture {name}: {lacking[name]}")
    if memory := arguments.memory:
        return Setup(shape, settings, given, Device("GPU", memory, memory)), left_out
    return Setup(shape, settings, given, Device.of_this_machine(workers_of(given))), left_out


def _figures(setup: "Setup", streamed: "Streamed | None", verdict: "Verdict") -> dict[str, Any]:
    from vllm_calib.models.abilities import outputs
    from vllm_calib.planning.disk import disk_of
    from vllm_calib.planning.fit import fit
    from vllm_calib.planning.setup import workers_of

    memory, disk, device = streamed.memory if streamed else fit(setup), disk_of(setup), setup.device
    statistics = {
        name: {
            "memory": memory.statistics.get(name, 0),
            "record": disk.record[name],
            "exports": disk.exports[name],
        }
        for name in setup.settings.capture
    }
    return {
        "architecture": setup.shape.architecture,
        "device": {"name": device.name, "total": device.total, "free": device.free},
        "workers": workers_of(setup.given),
        "max_model_len": setup.context,
        "budget": memory.budget,
        "weights": memory.weights,
        "working": memory.working,
        "statistics": statistics,
        "kv_cache": memory.cache,
        "kv_cache_tokens": memory.cache_tokens,
        "passes": memory.passes,
        "disk": disk.finished,
        "peak_disk": disk.peak + (streamed.disk_bytes if streamed else 0),
        "streaming": streamed
        and {
            "bounds": streamed.bounds,
            "hidden_states": streamed.hidden_bytes,
            "kept": streamed.hidden_place,
            "expanded": bool(streamed.quantization),
        },
        "outputs": outputs(setup.shape.config, setup.shape.has_experts, setup.settings.capture),
        "doubt": setup.doubt,
        **verdict._asdict(),
    }


def _table(found: dict[str, Any], streamed: "Streamed | None", verdict: "Verdict") -> str:
    from vllm_calib.planning.fit import size
    from vllm_calib.reports.document import printable

    device, workers = found["device"], found["workers"]
    rows = [["", "Each worker" if workers > 1 else "Memory", "Disk"]]
    rows.append(["Weights", size(found["weights"]), ""])
    rows.append(["Working memory, roughly", size(found["working"]), ""])
    for name, sizes in found["statistics"].items():
        rows.append([name, size(sizes["memory"]), size(sizes["record"] + sizes["exports"])])
    rows.append([f"KV cache, for {found['kv_cache_tokens']:,} tokens", size(found["kv_cache"]), ""])
    rows.append(["Available", size(found["budget"]), ""])
    lines = [
        printable(f"{found['model']}: {found['architecture']}"),
        f"{workers} x {device['name']} of {size(device['total'])}, "
        f"for requests of up to {found['max_model_len']:,} tokens",
        "",
        *command.aligned(rows),
        "",
        *[str(streamed)] * bool(streamed),
        f"Passes over the data: {found['passes']}",
        f"Disk: {size(found['disk'])} at the end, and up to {size(found['peak_disk'])} before",
    ]
    lines += [printable(found["left_out"])] if found["left_out"] else []
    for output, answer in found["outputs"].items():
        words = filter(None, ["yes" if answer["possible"] else "no", answer["note"]])
        lines.append(printable(f"{output}: {', '.join(words)}"))
    if found["doubt"]:
        lines.append(printable(f"This plan is rough: {found['doubt']}."))
    last = {"yes": ["It fits."], "maybe": [f"Warning: {verdict}"], "no": []}
    return "\n".join(lines + last[verdict.fits])
