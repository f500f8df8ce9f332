"""What `compress --size` gains on a trained model, on the texts of gguf_quality.py.

It can share that benchmark's --work. See docs/shrink/sizes.md.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFReader

import compress_quality
import gguf_quality
import raw_results
import scoring
import vllm_calib
from gguf_quality import compare, compress, write_calibration
from llama_cpp_peer import Peer, make
from vllm_calib.checkpoint.files import read_config
from vllm_calib.config.recipe import Recipe
from vllm_calib.passes.compress.auto_pruning import best_plan
from vllm_calib.planning.compression import plans_that_fit
from vllm_calib.pruning.choosing import Pruning, expert_count
from vllm_calib.reports.size_picture import size_picture

PRESETS = "Q2_K", "IQ3_XXS", "Q3_K_M", "Q4_K_M"
AUTOROUND_PRESET = "Q4_K_M"
RATIOS = 0, 0.125, 0.25
MIXED_OVER_W4A16, MB = 1.06, 10**6
Texts = dict[str, tuple[Path, int]]


def scheme_to_match(file: Path) -> str:
    return f"gguf-{file.stat().st_size // MB}mb"


def beside_presets(given: argparse.Namespace, peer: Peer, texts: Texts) -> dict[str, Any]:
    """The recipe is llama-quantize with the types that `compress` chose for that size."""
    presets = {name: peer.preset(name) for name in PRESETS}
    schemes = {name: scheme_to_match(file) for name, file in presets.items()}
    files, found = compress(given, list(schemes.values())), dict[str, Any]()
    for name, preset in presets.items():
        ours = files[schemes[name]]
        found[name] = {"bytes": {"ours": ours.stat().st_size, "preset": preset.stat().st_size}}
        for kind, other in ("preset", preset), ("recipe", peer.quantize_like(ours)):
            found[name][kind] = {
                text: compare(peer.window_kls(ours, *where), peer.window_kls(other, *where))
                for text, where in texts.items()
            }
    return found


def beside_autoround(given: argparse.Namespace, peer: Peer, texts: Texts) -> dict[str, Any]:
    """AutoRound aims at a preset's size, once with its own choice of types. We match each file."""
    preset, found = peer.preset(AUTOROUND_PRESET), dict[str, Any]()
    script, data = Path(__file__).with_name("peer_autoround.py"), write_calibration(given)
    words = given.autoround_python, script, given.model, data, given.llama_cpp
    files = {
        name: make(given.work / f"autoround-{name}.gguf", *words, wanted, ...)
        for name, wanted in [(AUTOROUND_PRESET, AUTOROUND_PRESET), ("AutoScheme", bits_of(preset))]
    }
    matched = compress(given, [scheme_to_match(file) for file in files.values()])
    for name, theirs in files.items():
        ours = matched[scheme_to_match(theirs)]
        found[name] = {"bytes": {"ours": ours.stat().st_size, "AutoRound": theirs.stat().st_size}}
        for text, where in texts.items():
            kls = (peer.window_kls(file, *where) for file in (ours, theirs))
            found[name][text] = compare(*kls, name="AutoRound")
    return found


def bits_of(file: Path) -> float:
    """Give the mean bits of a quantized weight."""
    tensors = [x for x in GGUFReader(file).tensors if x.tensor_type.name != "F32"]
    return round(8 * sum(x.n_bytes for x in tensors) / sum(int(x.n_elements) for x in tensors), 3)


def draw(found: dict[str, Any], file: Path) -> None:
    points = [
        {"scheme": label, "file_bytes": own["bytes"][kind], "scores": {"kl": kl, "kl_error": error}}
        for name, own in found.items()
        for kind, label, key in [("ours", "--size", "ours"), ("preset", name, "llama-quantize")]
        for kl, error in [own["preset"]["held out"][key]]
    ]
    file.write_text(size_picture(points))


def mixed(given: argparse.Namespace) -> dict[str, Any]:
    """Transformers scores these two, on all positions of the windows."""

    def result(name: str, *scheme: str) -> Path:
        flags = "--scheme", *scheme, "--no-check", "--resume"
        return gguf_quality.run_ours(given, "compress", given.work / name, *flags)

    def size_of(folder: Path) -> int:
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    plain = result("w4a16", "w4a16")
    size = f"{int(MIXED_OVER_W4A16 * size_of(plain)) // MB}mb"
    folders = result(f"mixed-{size}", "mixed", "--size", size), plain
    held = [
        scoring.held_out(given.model, kind, gguf_quality.SCORED_WINDOWS) for kind in given.kinds
    ]
    unseen = scoring.held_out(given.model, given.unseen, gguf_quality.UNSEEN_WINDOWS)
    texts = {"held out": torch.cat(held), "unseen": unseen}
    scores = compress_quality.scores_of(given.model, folders, texts, given.work)
    return {"bytes": list(map(size_of, folders))} | {
        text: compare(*(np.array(each[text]["kl"]) for each in scores), name="w4a16")
        for text in texts
    }


def auto_pruning(given: argparse.Namespace, peer: Peer, texts: Texts) -> dict[str, Any]:
    """A job with `--prune auto` equals the one with the ratio that it chooses."""
    schemes = [f"gguf-{size}mb" for size in given.sizes]
    config = read_config(given.model, None, None)
    files = {ratio: compress(given, schemes, ratio) for ratio in RATIOS}
    run, found = vllm_calib.open_run(given.work / "run"), {}
    for scheme in schemes:
        recipe = Recipe((scheme,), llama_cpp=str(given.llama_cpp))
        plans = plans_that_fit(given.model, config, {}, recipe, Pruning(is_auto=True), "float32")
        kept = expert_count(best_plan(plans, run, given.model)[1].config)
        chosen = 1 - kept / expert_count(config)
        own = {ratio: files[ratio][scheme] for ratio in RATIOS}
        own[chosen] = compress(given, [scheme], chosen)[scheme]
        found[scheme] = {"auto": chosen} | {
            f"{ratio:g}": scoring.with_error(peer.window_kls(file, *texts["held out"]))
            for ratio, file in own.items()
        }
    return found


def main() -> None:
    of_gguf = {"presets": beside_presets, "autoround": beside_autoround, "auto": auto_pruning}
    parser, cases = gguf_quality.parser_with_texts(__doc__), [*of_gguf, "mixed"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[380, 440, 512], help="for auto, in MB"
    )
    parser.add_argument("--autoround-python", default=sys.executable, help="with auto-round")
    parser.add_argument("--picture", type=Path, help="an SVG to draw the presets' case in")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    texts, peer = gguf_quality.write_scored_texts(given), gguf_quality.prepare_peer(given)
    results: dict[str, Any] = {}
    for case in given.cases:
        results[case] = of_gguf[case](given, peer, texts) if case in of_gguf else mixed(given)
        raw_results.write(given, results)
    if given.picture:
        draw(results["presets"], given.picture)


if __name__ == "__main__":
    main()
