"""The export subcommand."""

import argparse
from typing import Any

from vllm_calib.cli import flags
from vllm_calib.errors import CalibError

# For each target of export, its own flags and their defaults.
EXPORT_FLAGS: dict[str, dict[str, Any]] = {
    "imatrix": {},
    "sidecars": {},
    "fp8": {"model": None, "kv_cache": False},
    "inc": {"model": None, "tensor_parallel_size": 1, "enable_expert_parallel": False},
    "eplb": {"ranks": None, "redundant_experts": 0, "nodes": 1, "expert_groups": 1},
}


def add_parser(commands: Any) -> None:
    export = flags.add_writer(
        commands,
        "export",
        "write a stored run in another tool's format",
        "a .gguf or .dat file for imatrix, a JSON file for eplb, and otherwise a new folder",
    )
    export.set_defaults(action=_export)
    export.add_argument("target", choices=list(EXPORT_FLAGS))
    export.add_argument("run", metavar="RUN", help="a run's folder")
    groups = "fp8 and inc", "fp8", "inc, for Intel Gaudi", "eplb"
    both, fp8, inc, eplb = map(export.add_argument_group, groups)
    inc.description = (
        "No Gaudi was at hand to test this on, and Intel says that measurements depend on the "
        "device."
    )
    both.add_argument("--model", help=flags.MODEL_HELP)
    fp8.add_argument("--kv-cache", action="store_const", const=True, help="also an FP8 KV cache")
    inc.add_argument(
        "--tensor-parallel-size", "-tp", type=int, metavar="N", help="the server's (default: 1)"
    )
    inc.add_argument(
        "--enable-expert-parallel", action="store_const", const=True, help="if the server has it"
    )
    for flag, meaning in [
        ("--ranks", "expert-parallel ranks"),
        ("--redundant-experts", "extra slots in each layer (default: 0)"),
        ("--nodes", "the nodes that the ranks are on (default: 1)"),
        ("--expert-groups", "the router's groups, which are kept on a node (default: 1)"),
    ]:
        eplb.add_argument(flag, type=int, metavar="N", help=meaning)


def _export(arguments: argparse.Namespace) -> None:
    own = EXPORT_FLAGS[arguments.target]
    for name in (name for names in EXPORT_FLAGS.values() for name in names):
        if name not in own and getattr(arguments, name) is not None:
            targets = " and ".join(
                target for target in EXPORT_FLAGS if name in EXPORT_FLAGS[target]
            )
            raise CalibError(f"--{name.replace('_', '-')} is for export {targets}")
    for name, default in own.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    write: dict[str, Any] = {
        "imatrix": _imatrix,
        "sidecars": _sidecars,
        "fp8": _fp8,
        "inc": _inc,
        "eplb": _eplb,
    }
    closing = write[arguments.target](arguments)
    print(f"Wrote {arguments.out}", *closing or (), sep="\n")


def _run_of(arguments: argparse.Namespace) -> Any:
    from vllm_calib.store.run import open_run

    return open_run(arguments.run)


def _imatrix(arguments: argparse.Namespace) -> None:
    from vllm_calib.exports.imatrix import WRITERS, export_imatrix

    if arguments.out.suffix not in WRITERS:
        raise CalibError(f"--out must end in {' or '.join(WRITERS)}, which selects the format")
    export_imatrix(_run_of(arguments), [arguments.out])


def _sidecars(arguments: argparse.Namespace) -> None:
    from vllm_calib.exports.sidecars import export_sidecars

    export_sidecars(_run_of(arguments), arguments.out)


def _fp8(arguments: argparse.Namespace) -> list[str]:
    from vllm_calib.exports.fp8 import export_fp8

    return export_fp8(_run_of(arguments), arguments.out, arguments.model, arguments.kv_cache)


def _inc(arguments: argparse.Namespace) -> None:
    from vllm_calib.exports.inc import export_inc
    from vllm_calib.exports.inc_ranges import Server

    server = Server(arguments.tensor_parallel_size, arguments.enable_expert_parallel)
    print(export_inc(_run_of(arguments), arguments.out, arguments.model, server))


def _eplb(arguments: argparse.Namespace) -> None:
    from vllm_calib.exports.eplb import export_eplb

    if arguments.ranks is None:
        raise CalibError("export eplb needs --ranks")
    sizes = (getattr(arguments, name) for name in EXPORT_FLAGS["eplb"])
    found = export_eplb(_run_of(arguments), arguments.out, *sizes)
    before, after = found["balancedness_before"], found["balancedness_after"]
    print(
        f"Balancedness: {before:.3f} in vLLM's default order, and {after:.3f} with this placement"
    )
