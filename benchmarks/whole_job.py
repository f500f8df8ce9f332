"""A usual job, from command to files."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from yardstick import MODEL

PROMPTS, LENGTH = 512, 2048


def run_job(folder: Path, environment: dict[str, str], stock: dict[str, Any]) -> dict[str, Any]:
    """With empty caches and again with warm ones, beside stock's cold start and as many tokens."""
    rng, data = random.Random(0), folder / "ids.jsonl"
    rows = ({"prompt_token_ids": rng.choices(range(150_000), k=LENGTH)} for _ in range(PROMPTS))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["-m", "vllm_calib", "run", MODEL, "--data", data, "--load-format", "dummy"]
    words += ["--worker-cls", "yardstick_worker.SeededWorker", "--out"]
    found = {}
    for name in "cold_seconds", "seconds":
        started = time.perf_counter()
        command = [sys.executable, *map(str, words), str(folder / name)]
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
        found[name] = round(time.perf_counter() - started, 1)
    theirs = stock["ready_seconds"] + PROMPTS * LENGTH / max(stock["prefill"])
    ratio = round(found["cold_seconds"] / theirs, 3)
    return found | {"stock_seconds": round(theirs, 1), "time_ratio": ratio}
