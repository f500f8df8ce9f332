"""Time other tools on the job of compress_speed.py."""

import ctypes
import json
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from gguf import GGMLQuantizationType

import streaming

PEER_LAYERS = 4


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


def time_llm_compressor(
    python: str, whole: Path, layers: int, batches: list[int], out_under: str | None
) -> Iterator[dict[str, Any]]:
    """Run it on the first few of the model's layers, and project its time to all of them.

    Each expert gets its own tokens only, which is its fastest setting.
    """
    with TemporaryDirectory(dir=out_under) as name:
        model = streaming.first_layers(whole, whole.with_name("for-the-peer"), PEER_LAYERS)
        data = streaming.write_data(Path(name, "ids.jsonl"), streaming.PROMPTS)
        for batch in batches:
            words = model, data, "w4a16", "default", "false", Path(name, str(batch)), batch
            peer = [python, "-E", str(streaming.HERE / "peer_gptq.py"), *map(str, words)]
            began = time.perf_counter()
            ended = subprocess.run(peer, check=False, stdout=subprocess.PIPE)
            if ended.returncode:  # as when a batch does not fit
                yield {"batch": batch, "exit_status": ended.returncode}
                continue
            found = json.loads(ended.stdout.splitlines()[-1])
            found["seconds_from_command"] = round(time.perf_counter() - began, 1)
            each = round((found["solved_at"][-1] - found["solved_at"][0]) / (PEER_LAYERS - 1), 1)
            total = round(found["seconds_from_command"] + (layers - PEER_LAYERS) * each)
            yield found | {"batch": batch, "seconds_a_layer": each, "projected_seconds": total}
