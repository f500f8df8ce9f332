"""GGUF files by `compress`, beside llama-quantize's with the same types and the same tokens.

llama-perplexity scores both against the original, on held-out text of the calibration's kinds and
on a kind that it lacks. llama.cpp's programs must be on PATH. What is in --work already is not made
again. See docs/reference/gguf-types.md.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

import raw_results
import scoring
import vllm_calib
from llama_cpp_peer import Peer, make, types_in

CALIBRATION_WINDOWS, SCORED_WINDOWS = 11, 4
"""Of each kind of text."""
UNSEEN_WINDOWS = 6


def write_calibration(given: argparse.Namespace) -> Path:
    texts = (scoring.blocks(kind, 6, 0) for kind in given.kinds)
    by_kind = [scoring.windows(given.model, text, CALIBRATION_WINDOWS).tolist() for text in texts]
    rows = ({"prompt_token_ids": ids} for turn in zip(*by_kind, strict=True) for ids in turn)
    (data := given.work / "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return data


def write_scored_texts(given: argparse.Namespace) -> dict[str, tuple[Path, int]]:
    """Give each text's file and its number of windows."""
    decode, texts = AutoTokenizer.from_pretrained(given.model).decode, {}
    for name, kinds, count in [
        ("held out", given.kinds, SCORED_WINDOWS),
        ("unseen", [given.unseen], UNSEEN_WINDOWS),
    ]:
        # The last window is spare, since llama.cpp may make fewer tokens of the same text.
        counts = [count] * (len(kinds) - 1) + [count + 1]
        parts = (scoring.held_out(given.model, *pair) for pair in zip(kinds, counts, strict=True))
        file = given.work / f"{name.replace(' ', '-')}.txt"
        file.write_text("".join(decode(ids.flatten()) for ids in parts))
        texts[name] = file, count * len(kinds)
    return texts


def run_ours(given: argparse.Namespace, command: str, out: Path, *flags: Any) -> Path:
    """Run one of our commands on the calibration, unless its folder exists. It can be resumed."""
    if not out.exists():
        words = [sys.executable, "-m", vllm_calib.__name__, command, given.model, "--out", out]
        words += ["--data", write_calibration(given), *flags]
        subprocess.run([*map(str, words)], check=True, stdout=sys.stderr)
    return out


def compress(given: argparse.Namespace, schemes: list[str], prune: float = 0) -> dict[str, Path]:
    """Give each scheme's file. Those that --work lacks are solved in one job."""

    def find(scheme: str) -> Path | None:
        files = given.work.glob(f"ours-{prune:g}-*/*-{scheme.upper()}.gguf")
        return next(files, None)

    if missing := [scheme for scheme in schemes if not find(scheme)]:
        flags = ["--scheme", ",".join(missing), "--llama-cpp", given.llama_cpp, "--no-check"]
        flags += ["--resume", *(["--prune", prune] if prune else [])]
        run_ours(given, "compress", given.work / f"ours-{prune:g}-{'-'.join(missing)}", *flags)
    return {scheme: file for scheme in schemes if (file := find(scheme))}


def prepare_peer(given: argparse.Namespace) -> Peer:
    convert = sys.executable, given.llama_cpp / "convert_hf_to_gguf.py", given.model
    original = make(given.work / "f32.gguf", *convert, "--outtype", "f32", "--outfile", ...)
    run = run_ours(given, "run", given.work / "run")
    return Peer(original, run / "calib.imatrix.gguf", given.threads)


def compare(ours: np.ndarray, other: np.ndarray, *, name: str = "llama-quantize") -> dict[str, Any]:
    """Give means and their standard errors over the windows. That of the ratio is paired."""
    ratio = ours.mean() / other.mean()
    return {
        "ours": scoring.with_error(ours),
        name: scoring.with_error(other),
        "lower_by": scoring.with_error(1 - ratio - (ours - ratio * other) / other.mean()),
        "by_window": {"ours": ours.round(4).tolist(), name: other.round(4).tolist()},
    }


def parser_with_texts(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", help="a folder")
    parser.add_argument("kinds", type=Path, nargs="+", help="a file for each kind of text")
    parser.add_argument("--unseen", type=Path, required=True, help="another kind of text")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of its source")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=1, help="for each of llama.cpp's programs")
    raw_results.add_flag(parser)
    return parser


def main() -> None:
    parser = parser_with_texts(__doc__)
    parser.add_argument(
        "--schemes", nargs="+", default=["iq2_s", "q2_k", "iq3_xxs", "q3_k", "q4_k"]
    )
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    texts, peer = write_scored_texts(given), prepare_peer(given)
    results: dict[str, Any] = {}
    for scheme, ours in compress(given, given.schemes).items():
        files = ours, peer.quantize_like(ours)
        results[scheme] = {"types": sorted(set(types_in(ours).values()))}
        for name, text in texts.items():
            results[scheme][name] = compare(*(peer.window_kls(file, *text) for file in files))
        raw_results.write(given, results)


if __name__ == "__main__":
    main()
