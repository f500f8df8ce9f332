"""Throughput and GPU memory of capture, beside stock vLLM on the same card."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import raw_results

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent / "build"), str(HERE.parent)]

import upstream  # noqa: E402
from vllm_calib.config.registry import STATISTICS  # noqa: E402
from whole_job import run_job  # noqa: E402
from yardstick import FURTHER, WORKLOADS  # noqa: E402

WINDOW = 12
CHEAP = {entry.switch: "1" for entry in STATISTICS.values() if not entry.large}
CUT = {"VLLM_CALIB_MAX_LAYER": str(WINDOW - 1)}
COVARIANCE = {"VLLM_CALIB_CAPTURE_INPUT_COV": "1", "VLLM_CALIB_INPUT_COV_GIB": "16"}
SHORT = {"hf_overrides": {"num_hidden_layers": WINDOW}}
WIDE = {"hf_overrides": {"num_hidden_layers": 16, "num_experts": 256, "moe_intermediate_size": 512}}
# Enough for each workload, and little enough for two engines on one card.
SHARING = {"kv_cache_memory_bytes": 6700 << 20, "gpu_memory_utilization": 0.05}
GEMMA, GPT_OSS = ({"model": str(HERE / f"{name}-shape")} for name in ("gemma-4-26b", "gpt-oss-20b"))
HALF = {"hf_overrides": {"num_hidden_layers": 24}}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8 = {"hf_overrides": SHORT["hf_overrides"] | {"quantization_config": BLOCK_FP8}}
USUAL = ["cheap", "covariance", "early-exit"]


class Case(NamedTuple):
    baseline: str | None
    """None for stock vLLM itself, and empty for a baseline that is our engine with capture off."""
    variables: dict[str, str]
    engine: dict[str, Any]
    workloads: tuple[str, ...] = tuple(WORKLOADS)


CASES = {
    "stock": Case(None, {}, {}),
    "stock-window": Case(None, {}, SHORT),
    "off-window": Case("stock-window", {}, SHORT),
    "cheap": Case("stock", CHEAP, {}),
    "covariance": Case("stock-window", CUT | COVARIANCE, {}),
    "early-exit": Case("stock", CUT, {}),
    "off": Case("stock", {}, {}),
    "stock-256": Case(None, {}, WIDE),
    "cheap-256": Case("stock-256", CHEAP, WIDE),
    "stock-24": Case(None, {}, HALF, (*WORKLOADS, "decode-1")),
    "cheap-24": Case("stock-24", CHEAP, HALF, (*WORKLOADS, "decode-1")),
    "stock-fp8": Case(None, {}, FP8, ("prefill",)),
    "cheap-fp8": Case("stock-fp8", CHEAP, FP8, ("prefill",)),
    "off-gemma": Case("", {}, GEMMA, ("prefill",)),  # stock cannot read it with Transformers 5.17
    "gemma": Case("off-gemma", CHEAP, GEMMA, ("prefill",)),
    "stock-gpt-oss": Case(None, {}, GPT_OSS, ("prefill",)),
    "gpt-oss": Case("stock-gpt-oss", CHEAP, GPT_OSS, ("prefill",)),
}


def clean_environment(stock: bool) -> dict[str, str]:
    """With no switch set, and with stock vLLM first on the path if that is wanted."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VLLM_CALIB_")}
    paths = [str(HERE), os.environ.get("PYTHONPATH")]
    if stock:
        paths.insert(0, str(upstream.unpacked()))
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def cold_environment(stock: bool, folder: Path) -> dict[str, str]:
    """Compiling takes time and memory, so all start with empty caches."""
    caches = {"VLLM_CACHE_ROOT": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}
    return clean_environment(stock) | caches


def run_yardsticks(
    cases: list[tuple[Case, list[str]]], repeats: int, engine: dict[str, Any]
) -> list[dict[str, Any]]:
    """Each case has flags for yardstick.py. All start at once, and are timed in turn."""
    engines, results, started = [], [], time.time()
    with ExitStack() as stack:
        for case, flags in cases:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            words = [HERE / "yardstick.py", folder / "result.json", repeats]
            words += [json.dumps(case.engine | engine), "--ready", folder / "ready"]
            words += ["--workloads", *case.workloads, *flags]
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                env=cold_environment(case.baseline is None, folder) | case.variables,
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
            )
            stack.callback(process.terminate)
            engines.append((process, folder, "stock" if case.baseline is None else "capture"))
        while any(p.poll() is None and not (at / "ready").exists() for p, at, _ in engines):
            time.sleep(0.2)
        for process, folder, kind in engines:
            process.communicate(b"\n")
            if process.returncode:
                sys.exit(f"error: the {kind} run ended with status {process.returncode}")
            results.append(result := json.loads((folder / "result.json").read_text()))
            if (result["vllm"] == upstream.VERSION) != (kind == "stock"):
                sys.exit(f"error: the {kind} run imported vLLM {result['vllm']}")
            result["ready_seconds"] = round((folder / "ready").stat().st_mtime - started)
            if len(cases) > 1:
                result.pop("other_memory_mib", None)  # it would count the other engine's
            print(result, file=sys.stderr)  # kept if a later engine fails
    return results


def run_yardstick(case: Case, repeats: int, engine: dict[str, Any]) -> dict[str, Any]:
    return run_yardsticks([(case, [])], repeats, engine)[0]


def run_peer(
    python: str, repeats: int, folder: Path, ours: dict[str, Any], name: str = "peer"
) -> dict[str, Any]:
    command = [python, "-E", str(HERE / f"{name}.py"), str(folder / "peer.json"), str(repeats)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    result = json.loads((folder / "peer.json").read_text())
    return result | {"ours_over_peer": compare(ours, result)["prefill_ratio"]}


def compare(capture: dict[str, Any], stock: dict[str, Any]) -> dict[str, float]:
    """The baseline is stock's fastest repeat, so noise can only count against capture."""
    found = {
        f"{workload}_ratio": round(median(capture[workload]) / max(stock[workload]), 3)
        for workload in WORKLOADS | FURTHER
        if workload in capture and workload in stock
    }
    for ours, name in (
        ("extra_memory_mib", "other_memory_mib"),
        ("extra_allocated_mib", "allocated_mib"),
    ):
        if name in capture and name in stock:
            found[ours] = capture[name] - stock[name]
    return found


def parse() -> argparse.Namespace:
    ours = [name for name, case in CASES.items() if case.baseline]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=[*ours, "job"], default=USUAL)
    add("--repeats", type=int, default=5)
    add("--engine", default="{}", help="further LLM keywords for all but the job, as JSON")
    add("--thorough", action="store_true", help="small batches, skew and a profile, for cheap")
    add("--profile", action="store_true", help="step and kernel times, for every case")
    add("--side-by-side", action="store_true", help="start two engines at once; needs 140 GiB")
    add("--all-at-once", action="store_true", help="the same for all cases, if they fit together")
    add("--peer-python", help="also time the peer, with this interpreter that has Transformers 5")
    add("--compressor-python", help="also time llm-compressor, with this interpreter that has it")
    raw_results.add_flag(parser)
    return parser.parse_args()


def main() -> None:
    given = parse()
    given.side_by_side |= given.all_at_once
    engine = (SHARING if given.side_by_side else {}) | json.loads(given.engine)
    results: dict[str, Any] = {"engine": engine}
    thorough = ["--profile", "--workloads", *WORKLOADS, *FURTHER] if given.thorough else []
    plain = ["--profile"] if given.profile else []

    def run(*names: str) -> None:
        left = [name for name in names if name not in results]
        for group in filter(None, [left] if given.side_by_side else ([name] for name in left)):
            cases = [(CASES[n], plain + thorough * (n in ("cheap", "stock"))) for n in group]
            results.update(zip(group, run_yardsticks(cases, given.repeats, engine), strict=True))

    if given.all_at_once:
        pairs = ((name, str(CASES[name].baseline)) for name in given.cases if name != "job")
        run(*dict.fromkeys(name for pair in pairs for name in pair))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in given.cases:
            if name == "job":
                run("stock")
                results[name] = run_job(folder, cold_environment(False, folder), results["stock"])
                print(results[name], file=sys.stderr)
            else:
                run(name, baseline := str(CASES[name].baseline))
                results[name] |= {"baseline": baseline} | compare(results[name], results[baseline])
            raw_results.write(given, results)
        peers = {"peer": given.peer_python, "peer_compressor": given.compressor_python}
        for name, python in peers.items():
            if python:
                run("cheap")
                results[name] = run_peer(python, given.repeats, folder, results["cheap"], name)
                print(results[name], file=sys.stderr)
                raw_results.write(given, results)


if __name__ == "__main__":
    main()
