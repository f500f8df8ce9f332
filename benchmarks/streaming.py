"""Time streamed runs of a million tokens on a GPU, from command to files."""

import argparse
import json
import mmap
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import harmonic_mean, mean
from typing import Any

import numpy as np
import psutil
import pynvml

import raw_results
from vllm_calib import open_run
from vllm_calib.checkpoint.tensors import INDEX
from vllm_calib.config.defaults import GIB
from vllm_calib.models.sites import layer_of
from vllm_calib.system import gpus

HERE = Path(__file__).resolve().parent
QWEN, DEEPSEEK = HERE / "qwen3-30b-a3b-shape", HERE / "deepseek-v3-shape"
PROMPTS, LENGTH = 512, 2048
PIECE = 1 << 24


def write_data(path: Path, prompts: int) -> Path:
    rng = random.Random(0)
    rows = ({"prompt_token_ids": rng.choices(range(120_000), k=LENGTH)} for _ in range(prompts))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def watched(words: list[Any], gib: int, variables: dict[str, str]) -> dict[str, Any]:
    """A command's time and memory. `gib` limits the GPU's."""
    gpu = gpus.visible()[0]
    words = words + (["--gpu-memory-utilization", gib * GIB / gpu.total] if gib else [])
    started, device, host, resident, files = time.perf_counter(), 0, 0, 0, 0
    pynvml.nvmlInit()
    card, shares = pynvml.nvmlDeviceGetHandleByIndex(0), defaultdict[int, list[int]](list)
    command = [sys.executable, "-m", "vllm_calib", *map(str, words)]
    with subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr) as process:
        available = psutil.virtual_memory().available
        while process.poll() is None:
            device = max(device, gpu.free - gpus.visible()[0].free)
            host = max(host, available - psutil.virtual_memory().available)
            second = int(time.perf_counter() - started)
            shares[second].append(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
            with suppress(psutil.Error):
                family = [main := psutil.Process(process.pid), *main.children(recursive=True)]
                resident = max(resident, sum(each.memory_info().rss for each in family))
                files = max(files, sum(each.num_fds() for each in family))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(process.returncode)
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "peak_gpu_gib": round(device / GIB, 1),
        "peak_host_gib_without_cache": round(host / GIB, 1),
        "peak_resident_gib": round(resident / GIB, 1),
        "peak_open_files": files,
        "gpu_busy_seconds": round(sum(mean(each) for each in shares.values()) / 100, 1),
        "gpu_busy_percent_by_second": " ".join(f"{mean(each):.0f}" for each in shares.values()),
    }


def run(
    model: Path, out: Path, *flags: object, gib: int = 0, prompts: int = PROMPTS
) -> dict[str, Any]:
    out.mkdir()
    (loads := out / "loads").touch()
    words = ["run", model, "--data", write_data(out / "ids.jsonl", prompts), "--out", out, *flags]
    words += ["--worker-cls", "streaming_worker.StreamingWorker"]
    path = os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")]))
    found = watched(words, gib, {"PYTHONPATH": path, "LOAD_SECONDS_FILE": str(loads)})
    counts = np.stack([f["counts"][0] for f in open_run(out).statistic("routing-stats").values()])
    return found | {
        "tokens": open_run(out).tokens,
        "load_seconds_by_stage": [round(float(line), 2) for line in loads.read_text().split()],
        "experts_reached": round(float((counts > 0).mean()), 4),
        "busiest_over_mean": round(float((counts.max(1) / counts.mean(1)).mean()), 1),
    }


def write_apart(folder: Path, like: Path, changes: dict[str, Any]) -> None:
    """Draw a model in a process of its own, which then gives the GPU's memory back."""
    config = json.loads((like / "config.json").read_text()) | changes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_write, folder, config).result()


def first_layers(model: Path, folder: Path, count: int) -> Path:
    """Make a shorter model of links to a drawn one's files, each of which has one layer."""
    folder.mkdir()
    index, config = (json.loads((model / name).read_text()) for name in (INDEX, "config.json"))
    places = {n: file for n, file in index["weight_map"].items() if layer_of(f".{n}") < count}
    for file in set(places.values()):
        (folder / file).hardlink_to(model / file)
    (folder / INDEX).write_text(json.dumps(index | {"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
    return folder


def write(folder: Path, like: Path, changes: dict[str, Any]) -> Path:
    """Meanwhile a short run compiles the kernels, so that no timed run does."""
    overrides = json.dumps(changes | {"num_hidden_layers": 1})
    # Without a size for its cache, vLLM would measure the memory that the writer is changing.
    flags = "--load-format", "dummy", "--hf-overrides", overrides, "--kv-cache-memory-bytes", GIB
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write_apart, folder, like, changes)
        run(like, folder.with_name("warm-up"), *flags, gib=35, prompts=32)
        writing.result()
    return folder


def _write(folder: Path, config: dict[str, Any]) -> None:
    from drawn_weights import write_checkpoint

    write_checkpoint(folder, config)


def cold(model: Path) -> Path:
    os.sync()
    for path in model.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return model


def disk_rate(path: Path) -> float:
    """Bytes a second, past the system's cache, with eight readers."""
    descriptor, size = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size

    def read(first: int) -> int:
        buffer = mmap.mmap(-1, PIECE)
        return sum(os.preadv(descriptor, [buffer], at) for at in range(first, size, 8 * PIECE))

    started = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        total = sum(pool.map(read, range(0, 8 * PIECE, PIECE)))
    os.close(descriptor)
    return total / (time.perf_counter() - started)


def qwen(folder: Path) -> dict[str, Any]:
    model = write(folder / "model", QWEN, {"num_hidden_layers": 24})
    streamed = run(cold(model), folder / "streamed", gib=12)
    whole = run(cold(model), folder / "whole", "--stream-layers", "off")
    ratio = round(whole["seconds"] / streamed["seconds"], 3)
    return {"streamed": streamed, "whole": whole, "speed_ratio": ratio}


def disk(folder: Path) -> dict[str, Any]:
    model = write(folder / "model", DEEPSEEK, {"num_hidden_layers": 3, "first_k_dense_replace": 0})
    _, *layers = sorted(cold(model).glob("*.safetensors"))
    rate = harmonic_mean([disk_rate(path) for path in layers[:16]])
    size = sum(path.stat().st_size for path in layers)
    found = run(cold(model), folder / "run", "--stream-layers", 3, gib=70)
    ours = size / sum(found["load_seconds_by_stage"])
    rates = {
        "disk_gb_a_second": rate / 1e9,
        "weights_gb_a_second": ours / 1e9,
        "ratio": ours / rate,
    }
    return found | {name: round(value, 2) for name, value in rates.items()}


def deepseek(folder: Path) -> dict[str, Any]:
    return run(DEEPSEEK, folder / "run", "--load-format", "dummy", gib=70)


def main() -> None:
    cases = {case.__name__: case for case in (qwen, disk, deepseek)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    raw_results.add_flag(parser)
    arguments = parser.parse_args()
    found: dict[str, Any] = {"gpu": gpus.visible()[0].name}
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            found[name] = cases[name](Path(folder))
        raw_results.write(arguments, found)


if __name__ == "__main__":
    main()
