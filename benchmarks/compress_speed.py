"""Time `compress` on a GPU, from command to files, on a million tokens. It prints JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import streaming
from vllm_calib.system import gpus

CASES = {
    "qwen": (streaming.QWEN, {"num_hidden_layers": 24}, 24),
    "deepseek": (streaming.DEEPSEEK, {"num_hidden_layers": 3, "first_k_dense_replace": 0}, 70),
}
"""The shape, its changes, and the GiB of the GPU that may be used."""


def measure(model: Path, out: Path, gib: int) -> dict[str, Any]:
    data = streaming.write_data(out.with_suffix(".jsonl"), streaming.PROMPTS)
    words = ["compress", streaming.cold(model), "--data", data, "--out", out, "--scheme", "w4a16"]
    began = time.time()
    found = streaming.watched(words, gib, {})
    files = sorted(out.glob("*.safetensors"))[:-1]
    record = json.loads((out / "compression.json").read_text())
    errors = [module for layer in record["layers"].values() for module in layer.values()]
    return found | {
        "seconds_at_each_layers_file": [round(path.stat().st_mtime - began, 1) for path in files],
        "error_over_nearest": round(max(e["error"] / e["nearest_error"] for e in errors), 3),
        "fallbacks": record["fallbacks"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peer-python", help="with peer-requirements.txt, to time it on qwen too")
    given = parser.parse_args()
    found: dict[str, Any] = {"gpu": gpus.visible()[0].name}
    for name in given.cases:
        like, changes, gib = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            model, out = streaming.write(Path(folder, "model"), like, changes), Path(folder, "out")
            found[name] = measure(model, out, gib)
            if given.peer_python and name == "qwen":
                peer = given.peer_python, streaming.HERE / "peer_gptq.py", streaming.cold(model)
                words = *peer, out.with_suffix(".jsonl"), "w4a16", "default", "false", f"{out}-peer"
                printed = subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout
                found[name]["peer_seconds"] = float(printed.split()[-1])
        print(found, file=sys.stderr)
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
