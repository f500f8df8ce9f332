"""Run things as a user would: in a process of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
FOR_TESTS_ONLY = (
    "VLLM_CALIB_CPU_FALLBACK",
    "VLLM_WORKER_MULTIPROC_METHOD",
    "TRITON_INTERPRET",
    "OMP_NUM_THREADS",
)


def run(*command, check=True, cwd=None, timeout=1800, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in FOR_TESTS_ONLY}
    result = subprocess.run(
        [str(word) for word in command],
        env=environment | {key: str(value) for key, value in variables.items()},
        cwd=cwd,
        timeout=timeout,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert not (check and result.returncode), result.stdout[-9000:]
    return result


def vllm_calib(*arguments, **keywords):
    return run(sys.executable, "-m", "vllm_calib", *arguments, **keywords)


def run_traffic(model, out, arguments, capture=True, **variables):
    out.mkdir(parents=True)
    variables.setdefault("VLLM_CALIB_CAPTURE_IMATRIX", int(capture))
    variables["VLLM_LOGGING_LEVEL"] = "INFO"  # tests read the log
    command = sys.executable, TESTS / "helpers/run_traffic.py", model, out, json.dumps(arguments)
    log = run(*command, VLLM_WORKER_MULTIPROC_METHOD="fork", **variables).stdout
    return json.loads((out / "found.json").read_text()) | {"log": log, "out": out}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
