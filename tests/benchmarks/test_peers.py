"""The benchmark's peers gather the same numbers as a run, so their speeds can be compared."""

import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import tiny_models
from helpers.processes import ROOT, TESTS, run, write_jsonl
from vllm_calib import calibrate

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

LAYERS = 3
ARRAYS_PER_LAYER = {"transformers": 18, "llm-compressor": 6}


@pytest.fixture(scope="module")
def peer_python():
    uv, folder = Path(sys.executable).with_name("uv"), ROOT / ".work" / "peers"
    run(uv, "venv", "--allow-existing", "--python", sys.executable, folder)
    run(uv, "pip", "install", "--python", folder, "-r", ROOT / "benchmarks/peer-requirements.txt")
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def ours(tmp_path_factory, imports_done):
    folder = tmp_path_factory.mktemp("peers")
    model = tiny_models.save("qwen3_moe", folder / "model", mlp_only_layers=[])
    batches = np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=(3, 4, 48))
    np.save(folder / "batches.npy", batches)
    rows = ({"prompt_token_ids": ids} for ids in np.concatenate(batches).tolist())
    return folder, calibrate(model, write_jsonl(folder / "ids.jsonl", rows), folder / "run")


@pytest.mark.parametrize("peer", ARRAYS_PER_LAYER)
def test_a_peer_gathers_the_same_numbers(peer, peer_python, ours):
    folder, record = ours
    files = folder / "model", folder / "batches.npy", folder / f"{peer}.npz"
    run(
        peer_python,
        TESTS / "helpers/oracles/peer_statistics.py",
        peer,
        *files,
        PYTHONPATH=ROOT / "benchmarks",
    )
    errors = {}
    for key, theirs in np.load(files[-1]).items():
        statistic, site, field = key.split()
        mine = record.statistic(statistic)[site][field].reshape(theirs.shape)
        if field == "counts":
            assert (mine == theirs).all(), key
        # Of each vector, or of each expert's number.
        norm = np.abs if site.endswith("experts") else lambda x: np.linalg.norm(x, axis=-1)
        errors[key] = np.max(norm(mine - theirs) / norm(mine))
    print(peer, "worst error", max(errors.values()))
    assert len(errors) == LAYERS * ARRAYS_PER_LAYER[peer]
    assert all(error < 2e-5 for error in errors.values()), errors
