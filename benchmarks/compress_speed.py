"""Time `compress` on a GPU, from command to files, on a million tokens."""

import argparse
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
from itertools import chain, groupby, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import tokenizers
import torch

import raw_results
import streaming
from compress_baselines import time_ggml, time_llm_compressor
from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights
from vllm_calib.config.recipe import GGUF_SCHEMES
from vllm_calib.quantization import fitting
from vllm_calib.system import gpus
from vllm_calib.writers.gguf.checkout import find_checkout
from vllm_calib.writers.gguf.sources import SourceReader


class Case(NamedTuple):
    shape: Path
    layers: int
    gib: int
    """Of the GPU's memory, that the job may use."""
    flags: str = ""


CASES = {
    "qwen": Case(streaming.QWEN, 24, 24),
    "qwen-small": Case(streaming.QWEN, 1, 24),
    "qwen-whole": Case(streaming.QWEN, 48, 24, " --prune 0.25"),
    "deepseek-v4": Case(streaming.HERE / "deepseek-v4-flash-shape", 3, 70),
    "deepseek": Case(streaming.DEEPSEEK, 3, 70),
    "deepseek-24": Case(streaming.DEEPSEEK, 3, 24),
}
ANY_TOKENIZER = """

_get_model_class = get_model_class


def get_model_class(*arguments, **keywords):
    kind = _get_model_class(*arguments, **keywords)
    kind.get_vocab_base_pre = lambda *_: "gpt-2"
    return kind
"""
"""llama.cpp's converter takes only tokenizers that it knows, and a drawn model has none of them."""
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
def warming_up(like: Path, flags: set[str], given: argparse.Namespace) -> Iterator[None]:
    """Run each job with each of the `flags` on one layer, so that no timed job compiles."""
    if like != streaming.QWEN or given.cold:
        yield
        return
    with TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)

        def run_all() -> None:
            streaming.write_apart(model := folder / "model", like, ONE_LAYER)
            data, checkout = streaming.write_data(folder / "ids.jsonl", 64), None
            if any(map(is_for_gguf, given.schemes)):
                checkout = prepare_for_gguf(model, folder / "llama.cpp", given.llama_cpp)
            jobs = [job for job in given.schemes if "--size" not in job]
            if len(jobs) < len(given.schemes):  # a size may take any type
                types = [name for name in fitting.ERRORS if name in GGUF_SCHEMES]
                jobs += [",".join(types[first::4]) for first in range(4)]
            commands = [
                command(model, data, folder / str(n), job, checkout if is_for_gguf(job) else None)
                for n, job in enumerate(map("".join, product(jobs, flags)))
            ]
            cache = ["--kv-cache-memory-bytes", 1 << 30]  # or vLLM would measure the others' memory
            list(pool.map(lambda words: streaming.watched(words + cache, 12, {}), commands))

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


def rows_of(name: str, drawn: Path, given: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Time a case's jobs, and for `qwen` the other tools too. Each row comes with its heading."""
    case, folder, checkout = CASES[name], drawn.parent, None
    model = streaming.first_layers(drawn, folder / name, case.layers)
    if any(map(is_for_gguf, given.schemes)):
        checkout = prepare_for_gguf(model, folder / f"{name}-llama.cpp", given.llama_cpp)
    for job in (scheme + case.flags for scheme in given.schemes):
        with TemporaryDirectory(dir=given.out_under) as results:
            out, own = Path(results, "out"), checkout if is_for_gguf(job) else None
            yield name, {"scheme": job} | measure(model, out, case.gib, job, own)
            if given.serve_with and name == "qwen-whole" and not own:
                yield "served", {"scheme": job} | serve(out, given.serve_with)
    if name == "qwen" and given.libggml:
        yield "ggml", time_ggml(given.libggml, case.layers)
    if name == "qwen" and given.peer_python:
        peer = given.peer_python, model, case.layers, given.peer_batches, given.out_under
        yield from (("peer", row) for row in time_llm_compressor(*peer))


def host_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")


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
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[32, 64], help="of prompts")
    parser.add_argument("--out-under", help="where results go, if the disk lacks 80 GB")
    parser.add_argument(
        "--cold", action="store_true", help="skip the short jobs that compile kernels"
    )
    parser.add_argument("--libggml", help="llama.cpp's libggml-base.so, to time it on qwen too")
    parser.add_argument(
        "--serve-with", metavar="DIR", help="a stock vLLM that serves qwen-whole's results"
    )
    raw_results.add_flag(parser)
    given = parser.parse_args()
    found: dict[str, Any] = {"gpu": gpus.visible()[0].name, "host": host_name()}
    for shape, same in groupby(given.cases, lambda name: CASES[name].shape):
        names = list(same)
        changes = {"num_hidden_layers": max(CASES[name].layers for name in names)}
        changes |= {"first_k_dense_replace": 0} if shape == streaming.DEEPSEEK else {}
        with TemporaryDirectory() as folder:
            with warming_up(shape, {CASES[name].flags for name in names}, given):
                streaming.write_apart(drawn := Path(folder, "drawn"), shape, changes)
            for name in names:
                for kind, row in rows_of(name, drawn, given):
                    found.setdefault(kind, []).append(row)
                    print(json.dumps(row), file=sys.stderr)
                    raw_results.write(given, found)


if __name__ == "__main__":
    main()
