"""The plan beside real runs that fill a GPU of 80 GiB or more. Nothing else may use the card."""

import json
import random

import pytest

from helpers.processes import ROOT, vllm_calib, write_jsonl
from vllm_calib import open_run

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODEL = ROOT / "benchmarks" / "qwen3-30b-a3b-shape"
LENGTH, MIB = 32_000, 1 << 20
FULL = "--gpu-memory-utilization", 0.95, "--max-model-len", 32768, "--load-format", "dummy"
CASES = {
    "48 layers, eagerly": [],
    "48 layers, with graphs": ["--no-enforce-eager"],
    "24 layers, with graphs for 64 sequences": [
        *("--hf-overrides", '{"num_hidden_layers": 24}', "--max-num-seqs", 64),
        "--no-enforce-eager",
    ],
    "everything, in two passes": [
        *("--capture", "all", "--input-cov-gib", 1.5, "--block-outputs-subset-size", 1),
        *("--hf-overrides", '{"num_hidden_layers": 2}', "--max-new-tokens", 8),
        "--no-enforce-eager",
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan_holds_and_long_prompts_fit(case, tmp_path):
    rng, flags, out = random.Random(0), (*FULL, *CASES[case]), tmp_path / "run"
    rows = [{"prompt_token_ids": rng.choices(range(150_000), k=LENGTH)} for _ in range(4)]
    said = vllm_calib("plan", MODEL, "--json", *flags).stdout
    plan = json.loads(said[said.index("{\n") :])
    vllm_calib(
        *("run", MODEL, "--data", write_jsonl(tmp_path / "ids.jsonl", rows), "--out", out, *flags),
        *("--worker-cls", "helpers.workers.probe_workers.MeasuredGpuWorker"),
        MEASURED=tmp_path / "measured.json",
    )
    run, held = open_run(out), json.loads((tmp_path / "measured.json").read_text())
    assert run.tokens >= 4 * LENGTH

    pairs = {name: (plan[name], held[name]) for name in ("budget", "weights", "kv_cache")}
    pairs["all but the KV cache"] = tuple(x["budget"] - x["kv_cache"] for x in (plan, held))
    pairs["working"] = plan["working"], sum(held["parts"])
    pairs |= {n: (plan["statistics"][n]["memory"], size) for n, size in held["statistics"].items()}
    # The plan has covariance.pt in float32.
    files, sidecar = [*out.rglob("*")], out / "sidecars" / "covariance.pt"
    if sidecar.exists() and sidecar.stat().st_size < 3 << 30:
        files.append(sidecar)
    pairs["disk"] = plan["disk"], sum(file.stat().st_size for file in files)
    print({name: [round(size / MIB, 1) for size in pair] for name, pair in pairs.items()})
    print("activations, libraries and graphs", [size // MIB for size in held["parts"]])
    assert (plan["fits"], plan["passes"]) == ("yes", run.manifest["settings"]["passes"])
    for name, (planned, measured) in pairs.items():
        assert planned == pytest.approx(measured, rel=0.1), name
