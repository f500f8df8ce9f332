"""What a `compress` job holds does not grow with the layers that it has finished."""

import ctypes
import json
import os
import sys

import numpy as np
import psutil
import pytest

from helpers import forked, tiny_models
from helpers.checks.stream_checks import write_rows

pytestmark = pytest.mark.cpu
LAYERS = 16


def noting_at_each_commit(file):
    """Note the open files and the private memory of the command's process and its engine."""
    process = psutil.Process()

    def hook(event, arguments):
        is_commit = event == "os.rename" and str(arguments[1]).endswith("state.json")
        if is_commit and os.getpid() == process.pid:
            every = [process, *process.children(recursive=True)]
            memory = sum(info.rss - info.shared for info in map(psutil.Process.memory_info, every))
            with file.open("a") as notes:
                print(json.dumps([sum(each.num_fds() for each in every), memory]), file=notes)

    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD, so that freed tensors do not count
    sys.addaudithook(hook)


@pytest.mark.parametrize("runner", ["vllm", "transformers"])
def test_memory_and_open_files_stay_level(runner, tmp_path, imports_done):
    model, notes = tmp_path / "model", tmp_path / "notes.jsonl"
    tiny_models.save(
        "qwen3_moe", model, num_hidden_layers=LAYERS, **tiny_models.widened("qwen3_moe")
    )
    layer_bytes = sum(file.stat().st_size for file in model.glob("*.safetensors")) / LAYERS
    words = "compress", model, "--data", write_rows(tmp_path), "--out", tmp_path / "out"
    words += "--scheme", "w8a16", "--stream-layers", 1, "--run-with", runner, "--no-check"
    assert forked.command(*words, before=lambda: noting_at_each_commit(notes)).status == 0
    held = np.array([json.loads(line) for line in notes.read_text().splitlines()])
    assert len(held) == LAYERS
    files, memory = held[4:-1].T  # the first stages fill caches, and the last has the head
    assert files[len(files) // 2 :].min() <= files[: len(files) // 2].max()
    # Keeping a layer's result, which is a quarter of its float32 weights, would be twice too much.
    assert np.polyfit(range(len(memory)), memory, 1)[0] < layer_bytes / 8
