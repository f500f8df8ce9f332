"""Perplexity of a model pruned in each way, in Transformers. See docs/reference/performance.md.

The text's even windows calibrate and its odd ones are held out, both spread over all of it.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
WAYS = {
    "reap": [],
    "frequency": ["--by", "frequency"],
    **{f"random {seed}": ["--by", "random", "--seed", str(seed)] for seed in range(2)},
}


def command(*words: object) -> None:
    program = Path(sys.executable).with_name("vllm-calib")
    subprocess.run([program, *map(str, words)], check=True, stdout=sys.stderr)


def spread(windows: torch.Tensor, count: int) -> torch.Tensor:
    if count > len(windows):
        sys.exit(f"the text is too short for {count} windows")
    return windows[:: len(windows) // count][:count]


@torch.no_grad()
def losses(folder: str | Path, windows: torch.Tensor) -> np.ndarray:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return np.array([float(model(ids[None], labels=ids[None]).loss) for ids in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--ratio", default="0.25")
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--held-out-windows", type=int, default=8)
    given = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(given.model)(given.text.read_text()).input_ids
    windows = torch.tensor(ids).unfold(0, WINDOW, WINDOW)
    rows = spread(windows[::2], given.calibration_windows).tolist()
    held_out = spread(windows[1::2], given.held_out_windows)

    with tempfile.TemporaryDirectory() as scratch:
        data, run, pruned = (Path(scratch, name) for name in ("ids.jsonl", "run", "pruned"))
        data.write_text("".join(json.dumps({"prompt_token_ids": row}) + "\n" for row in rows))
        command(
            "run", given.model, "--data", data, "--out", run, "--capture=reap-scores,per-expert-max"
        )
        original = losses(given.model, held_out)
        print(f"original: perplexity {np.exp(original.mean()):.2f}", flush=True)
        for way, flags in WAYS.items():
            command("prune", run, "--ratio", given.ratio, "--out", pruned, *flags)
            found = losses(pruned, held_out)
            shutil.rmtree(pruned)
            added = found - original
            print(
                f"{way}: perplexity {np.exp(found.mean()):.2f}, added loss {added.mean():.3f}"
                f" ± {added.std(ddof=1) / len(added) ** 0.5:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
