"""Granite in 4 bits, by `compress` and by llm-compressor. See docs/shrink/compressing.md.

It prints JSON. What is in --work already is not made again.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import raw_results
import scoring
import vllm_calib
from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights

PEER = ["default-true", "default-false", "imatrix_mse-true", "imatrix_mse-false"]
"""Its observer, and whether every expert gets every token."""
WINDOWS = 12
EXPERT = re.compile(r"model\.layers\.(\d+)\..*experts\.(\d+)\.(\w+)\.weight")


def first_layers(model: str, count: int, folder: Path) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        tensors = {
            k: v for path in Path(model).glob("*.safetensors") for k, v in load_file(path).items()
        }
        layers = {name: re.search(r"layers\.(\d+)", name) for name in tensors}
        kept = {name: tensors[name] for name, at in layers.items() if not at or int(at[1]) < count}
        save_file(kept, folder / "model.safetensors", {"format": "pt"})
        config = json.loads(Path(model, "config.json").read_text()) | {"num_hidden_layers": count}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def rounded(result: Path) -> dict[str, torch.Tensor]:
    if result.suffix:
        return load_file(result)
    weights = PlainWeights(Origin(str(result), str(result), "float32"), torch.device("cpu"))
    return dict(
        weights.read([name for name in weights.stored.entries if re.search(r"_proj|\.w\d", name)])
    )


def put(model: Any, weights: dict[str, torch.Tensor], layers: int) -> None:
    """Each result replaces all that the one before has."""
    config = model.config
    assert len(weights) == layers * (4 + 3 * config.num_local_experts)
    for name, weight in weights.items():
        if match := EXPERT.fullmatch(name):
            stack = model.model.layers[int(match[1])].block_sparse_moe.experts
            gate, up = stack.gate_up_proj[int(match[2])].chunk(2)
            down = stack.down_proj[int(match[2])]
            place = {"w1": gate, "gate_proj": gate, "w3": up, "up_proj": up}.get(match[3], down)
        else:
            place = model.get_parameter(name)
        assert (place - weight).norm() < 0.5 * weight.norm(), name
        place.copy_(weight)


def scores_of(
    model: str, results: Sequence[Path], texts: dict[str, torch.Tensor], work: Path
) -> list[dict[str, Any]]:
    """Score results of all layers. Each one's scores are kept in `work`."""
    judge, found = None, []
    for result in results:
        if not (file := work / f"{result.name}-scores.json").exists():
            judge = judge or scoring.Judge(model, texts, work / "original.pt")
            put(judge.model, rounded(result), judge.model.config.num_hidden_layers)
            file.write_text(json.dumps(judge.scores()))
        found.append(json.loads(file.read_text()))
    return found


def made(name: str, scheme: str, model: Path, data: Path, given: argparse.Namespace) -> Path:
    out = given.work / (scheme if name == "ours" else f"{scheme}-{name}.safetensors")
    words = given.peer_python, Path(__file__).with_name("peer_gptq.py"), model, data, scheme
    command = [*words, *name.split("-"), out]
    if name == "ours":
        command = [sys.executable, "-m", vllm_calib.__name__, "compress", model, "--data", data]
        command += ["--scheme", scheme, "--out", out, "--no-check"]
    if not out.exists():
        subprocess.run(command, check=True, stdout=sys.stderr)
    return out


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder")
    parser.add_argument("book", type=Path)
    parser.add_argument("other", type=Path, help="another kind of text")
    parser.add_argument("--peer-python", required=True, help="with peer-requirements.txt")
    parser.add_argument("--peer-settings", nargs="*", default=PEER, help="as OBSERVER-ALL_EXPERTS")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=24, help="quantize only the first so many")
    parser.add_argument("--schemes", nargs="+", default=["w4a16", "nvfp4a16"])
    raw_results.add_flag(parser)
    return parser.parse_args()


def main() -> None:
    given = parse()
    model = first_layers(given.model, given.layers, given.work / "model")
    data, rows = given.work / "ids.jsonl", scoring.calibration(given.model, given.book, 0)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    texts = {"book": scoring.held_out(given.model, given.book, WINDOWS)}
    texts["other"] = scoring.windows(given.model, given.other.read_text(), WINDOWS)
    judge = scoring.Judge(given.model, texts, given.work / "original.pt")

    def kl_of(name: str, scheme: str) -> dict[str, np.ndarray]:
        if not (scores := given.work / f"{scheme}-{name}.json").exists():
            put(judge.model, rounded(made(name, scheme, model, data, given)), given.layers)
            scores.write_text(json.dumps(judge.scores()))
        return {text: np.array(each["kl"]) for text, each in json.loads(scores.read_text()).items()}

    found = dict[str, Any](layers=given.layers, windows=WINDOWS)
    for scheme in given.schemes:
        kls = {name: kl_of(name, scheme) for name in ["ours", *given.peer_settings]}
        found[scheme] = {n: {t: scoring.with_error(kl[t]) for t in texts} for n, kl in kls.items()}
        ours, found[scheme]["below_the_best"] = kls.pop("ours"), {}
        for text in texts if kls else ():
            best = min((kl[text] for kl in kls.values()), key=np.mean)
            gains = (best - ours[text]) / best.mean()
            found[scheme]["below_the_best"][text] = scoring.with_error(gains)
    raw_results.write(given, found)


if __name__ == "__main__":
    main()
