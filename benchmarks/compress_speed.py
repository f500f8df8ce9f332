"""Time `compress` on a GPU, from command to files, on a million tokens."""

import argparse
import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
from gguf import GGMLQuantizationType

import raw_results
import streaming
from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights
from vllm_calib.config.recipe import GGUF_SCHEMES
from vllm_calib.quantization import fitting
from vllm_calib.system import gpus
from vllm_calib.writers.gguf.checkout import find_checkout
from vllm_calib.writers.gguf.sources import SourceReader

CASES = {
    "qwen": (streaming.QWEN, {"num_hidden_layers": 24}, 24),
    "qwen-small": (streaming.QWEN, {"num_hidden_layers": 1}, 24),
    "qwen-whole": (streaming.QWEN, {"num_hidden_layers": 48}, 24),
    "deepseek-v4": (streaming.HERE / "deepseek-v4-flash-shape", {}, 70),
    "deepseek": (streaming.DEEPSEEK, {"num_hidden_layers": 3, "first_k_dense_replace": 0}, 70),
    "deepseek-24": (streaming.DEEPSEEK, {"num_hidden_layers": 3, "first_k_dense_replace": 0}, 24),
}
"""The shape, its changes, and the GiB of the GPU that may be used."""
ANY_TOKENIZER = """

_get_model_class = get_model_class


def get_model_class(*arguments, **keywords):
    kind = _get_model_class(*arguments, **keywords)
    kind.get_vocab_base_pre = lambda *_: "gpt-2"
    return kind
"""
"""llama.cpp's converter takes only tokenizers that it knows, and a drawn model has none of them."""
PEER_LAYERS = 4
ONE_LAYER = {"num_hidden_layers": 1}
CHECKED_EXPERTS = re.compile(r"\.mlp\.experts\.\d*0\.")


def is_for_gguf(job: str) -> bool:
    return job.split()[0].split(",")[0] in (*GGUF_SCHEMES, "gguf")


def command(model: Path, data: Path, out: Path, job: str, checkout: str | None) -> list[Any]:
    """`job` is a scheme, and any further flags. Drawn weights may have any KL."""
    words = ["compress", model, "--data", data, "--out", out, "--scheme", *job.split()]
    words += [] if "--no-check" in job else ["--max-kl", "inf"]
    return words + (["--llama-cpp", checkout] if checkout else [])


@contextmanager
def warming_up(like: Path, changes: dict[str, Any], given: argparse.Namespace) -> Iterator[None]:
    """Run each job on one layer and few tokens, all at once, so that no timed job compiles."""
    if like != streaming.QWEN or given.cold:
        yield
        return
    with TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)

        def run_all() -> None:
            streaming.write_apart(model := folder / "model", like, changes | ONE_LAYER)
            data, checkout = streaming.write_data(folder / "ids.jsonl", 64), None
            if any(map(is_for_gguf, given.schemes)):
                checkout = prepare_for_gguf(model, folder / "llama.cpp", given.llama_cpp)
            jobs = [job for job in given.schemes if "--size" not in job]
            if len(jobs) < len(given.schemes):  # a size may take any type
                types = [name for name in fitting.ERRORS if name in GGUF_SCHEMES]
                jobs += [",".join(types[first::4]) for first in range(4)]
            commands = [
                command(model, data, folder / str(n), job, checkout if is_for_gguf(job) else None)
                for n, job in enumerate(jobs)
            ]
            list(pool.map(lambda words: streaming.watched(words, 12, {}), commands))

        running = pool.submit(run_all)
        yield
        running.result()


def measure(model: Path, out: Path, gib: int, job: str, checkout: str | None) -> dict[str, Any]:
    data = streaming.write_data(out.with_suffix(".jsonl"), streaming.PROMPTS)
    words = command(streaming.cold(model), data, out, job, checkout)
    began = time.time()
    found = streaming.watched(words, gib, {})
    records = [json.loads(file.read_text()) for file in sorted(out.glob("compression*.json"))]
    record = records[-1]
    errors = [module for layer in record["layers"].values() for module in layer.values()]
    layers, files = len(record["layers"]), sorted(out.glob("*.safetensors"))
    if len(files) == layers + 1:  # a small result's files are joined, and a GGUF is one
        ends = [round(path.stat().st_mtime - began, 1) for path in files[:-1]]
        found["seconds_at_each_layers_file"] = ends
    is_v4 = "deepseek_v4" in (model / "config.json").read_text()
    if not (checkout or is_v4 or "--prune" in job):
        found["worst_distance_in_last_layer"] = worst_distance(model, out, layers - 1)
    weights = [*files, *(path for path in out.glob("*.gguf") if "imatrix" not in path.name)]
    return found | {
        "seconds_to_the_last_weights": round(max(p.stat().st_mtime for p in weights) - began, 1),
        "seconds_before_the_check": round(out.parent.stat().st_mtime - began, 1),
        "kl": [each.get("scores", {}).get("kl") for each in records],
        "file_bytes": [each["file_bytes"] for each in records],
        "error_over_nearest": round(max(e["error"] / e["nearest_error"] for e in errors), 3),
        "fallbacks": record["fallbacks"],
    }


def worst_distance(model: Path, out: Path, layer: int) -> float:
    """Of a written matrix from its original, over its norm. One of other weights would have 1.4."""

    def reader(folder: Path) -> SourceReader:
        origin = Origin(str(folder), str(folder), "float32")
        return SourceReader(PlainWeights(origin, torch.device("cpu")))

    original = reader(model)
    names = [name for name in original.weights.headers if f"layers.{layer}." in name]
    names = [name for name in names if CHECKED_EXPERTS.search(name)]
    written = reader(out)
    pairs = ((original.read(name).float(), written.read(name).float()) for name in names)
    return round(max(float((was - now).norm() / was.norm()) for was, now in pairs), 3)


def prepare_for_gguf(model: Path, folder: Path, checkout: str | None) -> str:
    """Give the model a tokenizer of its vocabulary's size, and copy a converter that takes it."""
    size = json.loads((model / "config.json").read_text())["vocab_size"]
    singles = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pairs = list(product(singles, singles))
    longer = (("".join(pair), last) for pair in pairs for last in singles)
    merges = list(islice(chain(pairs, longer), size - len(singles)))
    vocabulary = {token: n for n, token in enumerate([*singles, *map("".join, merges)])}
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.save(str(model / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in "conversion", "gguf-py":
        shutil.copytree(find_checkout(checkout) / name, folder / name)
    with (folder / "conversion" / "__init__.py").open("a") as file:
        file.write(ANY_TOKENIZER)
    return str(folder)


def serve(result: Path, site: str) -> dict[str, Any]:
    """Have the vLLM in `site` start on a result, and score a prompt."""
    variables = os.environ | {"PYTHONPATH": site, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    words = [sys.executable, str(streaming.HERE / "served_result.py"), str(result)]
    printed = subprocess.run(words, env=variables, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(printed.splitlines()[-1])


def time_ggml(library: str, layers: int) -> dict[str, Any]:
    """Time llama-quantize's own rounding on all cores, for an eighth of a layer's experts.

    That is the least that it can take: it must also read and write, and round the other matrices.
    """
    ggml, cores, found = ctypes.CDLL(library), len(os.sched_getaffinity(0)), dict[str, Any]()
    experts, matrices, rows, width = 128, 48, 768, 2048
    weights, importance = torch.randn(matrices, rows, width) / 50, torch.rand(width) + 0.5

    def round_one(kind: int, matrix: torch.Tensor) -> None:
        blocks = torch.empty_like(matrix)
        source, target, imatrix = (
            ctypes.c_void_p(x.data_ptr()) for x in (matrix, blocks, importance)
        )
        ggml.ggml_quantize_chunk(
            kind, source, target, *map(ctypes.c_int64, (0, rows, width)), imatrix
        )

    for name in "q4_k", "iq2_s":
        ggml.ggml_quantize_init(kind := int(GGMLQuantizationType[name.upper()]))
        began = time.perf_counter()
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(partial(round_one, kind), weights))
        seconds = time.perf_counter() - began
        projected = seconds * 3 * experts * layers / matrices
        found[name] = {"seconds": round(seconds, 2), "projected_seconds": round(projected)}
    return found | {"cores": cores, "weights": weights.numel()}


def measure_peer(python: str, batches: list[int], layers: int) -> Iterator[dict[str, Any]]:
    """On a few layers, with each expert on its own tokens only, which is its fastest setting."""
    with TemporaryDirectory() as name:
        model = Path(name, "model")
        streaming.write_apart(model, streaming.QWEN, {"num_hidden_layers": PEER_LAYERS})
        data = streaming.write_data(Path(name, "ids.jsonl"), streaming.PROMPTS)
        for batch in batches:
            words = model, data, "w4a16", "default", "false", Path(name, str(batch)), batch
            peer = [python, "-E", str(streaming.HERE / "peer_gptq.py"), *map(str, words)]
            printed = subprocess.run(peer, check=True, stdout=subprocess.PIPE).stdout
            found = json.loads(printed.splitlines()[-1])
            each = round((found["solved_at"][-1] - found["solved_at"][0]) / (PEER_LAYERS - 1), 1)
            whole = round(found["seconds"] + (layers - PEER_LAYERS) * each)
            yield found | {"batch": batch, "seconds_a_layer": each, "projected_seconds": whole}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["qwen", "deepseek"])
    parser.add_argument(
        "--schemes",
        nargs="+",
        default=["w4a16"],
        help="each gets a job, and may have flags after it",
    )
    parser.add_argument("--llama-cpp", metavar="DIR", help="as for compress")
    parser.add_argument("--peer-python", help="with peer-requirements.txt, to time it on qwen too")
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[32, 128], help="of prompts")
    parser.add_argument("--out-under", help="where results go, if the disk lacks 80 GB")
    parser.add_argument(
        "--cold", action="store_true", help="skip the short jobs that compile kernels"
    )
    parser.add_argument("--libggml", help="llama.cpp's libggml-base.so, to time its rounding too")
    parser.add_argument("--serve-with", metavar="DIR", help="a stock vLLM that serves each result")
    raw_results.add_flag(parser)
    given = parser.parse_args()
    found: dict[str, Any] = {"gpu": gpus.visible()[0].name}
    for (like, changes), names in groupby(given.cases, lambda name: CASES[name][:2]):
        with TemporaryDirectory() as folder:
            with warming_up(like, changes, given):
                streaming.write_apart(model := Path(folder, "model"), like, changes)
            checkout = None
            if any(map(is_for_gguf, given.schemes)):
                checkout = prepare_for_gguf(model, Path(folder, "llama.cpp"), given.llama_cpp)
            for name, job in product(names, given.schemes):
                with TemporaryDirectory(dir=given.out_under) as results:
                    out, own = Path(results, "out"), checkout if is_for_gguf(job) else None
                    row = {"scheme": job} | measure(model, out, CASES[name][2], job, own)
                    found.setdefault(name, []).append(row)
                    print(json.dumps(row), file=sys.stderr)
                    raw_results.write(given, found)
                    if given.serve_with and not own:
                        row["served"] = serve(out, given.serve_with)
                        raw_results.write(given, found)
    layers = CASES["qwen"][1]["num_hidden_layers"]
    if given.libggml:
        found["ggml"] = time_ggml(given.libggml, layers)
        raw_results.write(given, found)
    for row in (
        measure_peer(given.peer_python, given.peer_batches, layers) if given.peer_python else ()
    ):
        found.setdefault("peer", []).append(row)
        raw_results.write(given, found)


if __name__ == "__main__":
    main()
