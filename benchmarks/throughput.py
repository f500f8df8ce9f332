"""Throughput and GPU memory of imatrix capture, beside stock vLLM on the same card."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "build"))

import upstream  # noqa: E402


def run_yardstick(arguments: argparse.Namespace, stock: bool) -> dict[str, Any]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VLLM_CALIB_")}
    paths = [str(HERE), os.environ.get("PYTHONPATH")]
    if stock:
        paths.insert(0, str(upstream.unpacked()))
    else:
        environment["VLLM_CALIB_CAPTURE_IMATRIX"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryDirectory() as folder:
        environment["VLLM_CACHE_ROOT"] = folder  # compiling takes memory, so both start cold
        file = Path(folder, "result.json")
        command = [str(HERE / "yardstick.py"), str(file), str(arguments.repeats), arguments.engine]
        subprocess.run([sys.executable, *command], env=environment, check=True, stdout=sys.stderr)
        result = json.loads(file.read_text())
    if (result["vllm"] == upstream.VERSION) != stock:
        sys.exit(f"error: the {'stock' if stock else 'capture'} run imported vLLM {result['vllm']}")
    print(result, file=sys.stderr)  # kept in the log if the other engine fails
    return result


def compare(capture: dict[str, Any], stock: dict[str, Any]) -> dict[str, float]:
    """Requests race the scheduler, so a repeat can form a batch for which Triton stops to compile
    vLLM's MoE kernel. Such stalls hit either engine, and can move its median by a fifth. So the
    baseline is always stock's fastest repeat, which can only count against capture.
    """
    report = {}
    for workload in "prefill", "decode":
        baseline = max(stock[workload])
        report[f"{workload}_median_ratio"] = round(median(capture[workload]) / baseline, 3)
        report[f"{workload}_fastest_ratio"] = round(max(capture[workload]) / baseline, 3)
    return report | {"extra_memory_mib": capture["other_memory_mib"] - stock["other_memory_mib"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--engine", default="{}", help="further LLM keywords for both, as JSON")
    arguments = parser.parse_args()
    capture, stock = (run_yardstick(arguments, stock) for stock in (False, True))
    runs = {"engine": json.loads(arguments.engine), "stock": stock, "capture": capture}
    print(json.dumps(compare(capture, stock) | runs, indent=2))


if __name__ == "__main__":
    main()
