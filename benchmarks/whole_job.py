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
    """Beside stock's start-up and its time for as many tokens."""
    rng, data = random.Random(0), folder / "ids.jsonl"
    rows = ({"prompt_token_ids": rng.choices(range(150_000), k=LENGTH)} for _ in range(PROMPTS))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["-m", "vllm_calib", "run", MODEL, "--data", data, "--out", folder / "run"]
    words += ["--load-format", "dummy", "--worker-cls", "yardstick_worker.SeededWorker"]
    started = time.perf_counter()
    command = [sys.executable, *map(str, words)]
    subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - started
    theirs = stock["ready_seconds"] + PROMPTS * LENGTH / max(stock["prefill"])
    found = {"seconds": round(seconds, 1), "stock_seconds": round(theirs, 1)}
    return found | {"time_ratio": round(seconds / theirs, 3)}
