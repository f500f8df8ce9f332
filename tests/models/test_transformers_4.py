"""The commands under Transformers 4.57, which vLLM also allows."""

import sys
from pathlib import Path

import numpy as np
import pytest

from helpers.checks.signal_checks import assert_signals
from helpers.model_outputs import command, tensors_of
from helpers.oracles import signal_oracle
from helpers.processes import ROOT, run, write_jsonl
from vllm_calib import open_run

pytestmark = pytest.mark.cpu

PACKAGES = "transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"
SCRIPT = """
import transformers
from vllm_calib.cli import main

assert transformers.__version__ == "4.57.6"
assert main(["run", {model!r}, "--data", "rows.jsonl", "--out", "run"]) == 0
assert main(["prune", "run", "--ratio", "0.25", "--out", "pruned"]) == 0
"""


def test_it_calibrates_and_prunes(chat_model, tmp_path):
    older, uv = ROOT / ".work" / "transformers-4", Path(sys.executable).with_name("uv")
    run(uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", older, *PACKAGES)
    model, words = chat_model(False), np.random.default_rng(0).integers(8, 512, (4, 40)).tolist()
    rows = [{"prompt": " ".join(f"w{word}" for word in row)} for row in words]
    write_jsonl(tmp_path / "rows.jsonl", rows)

    forking = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": 1}
    script = SCRIPT.format(model=str(model))
    run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=older, **forking)

    trace = signal_oracle.trace(model, [[6, *row, 7] for row in words])
    assert_signals(tmp_path / "run", trace, open_run(tmp_path / "run").facts.statistics)
    assert command("prune", tmp_path / "run", "--ratio", 0.25, "--out", tmp_path / "newer") == 0
    found, expected = tensors_of(tmp_path / "pruned"), tensors_of(tmp_path / "newer")
    assert found.keys() == expected.keys() and all(found[k].equal(expected[k]) for k in found)
