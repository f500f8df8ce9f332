"""Stock vLLM serves each scheme with its real kernels, as the expanded weights say."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import upstream
from helpers.model_outputs import PROMPTS, transformers_logprobs
from helpers.oracles import oracle
from helpers.oracles.rounding import expand
from helpers.processes import run, vllm_calib, write_jsonl

pytestmark = pytest.mark.gpu

SCHEMES = ["w4a16", "nvfp4a16", "nvfp4", "fp8"]
LOAD = """
import pathlib, sys, json, vllm
from helpers.model_outputs import loaded, vllm_logprobs

sizes = dict(gpu_memory_utilization=0.03, kv_cache_memory_bytes=1 << 24, enforce_eager=True)
with loaded(sys.argv[1], **sizes) as llm:
    found = vllm.__version__, vllm_logprobs(llm).tolist()
pathlib.Path(sys.argv[2]).write_text(json.dumps(found))
"""


@pytest.fixture(scope="module")
def served(wide, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("compress"), wide("qwen3_moe")
    data = write_jsonl(folder / "ids.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])

    def serve(scheme):
        out, file = folder / scheme, folder / f"{scheme}.json"
        flags = "--gpu-memory-utilization", 0.05, "--dtype", "bfloat16"
        vllm_calib("compress", model, "--data", data, "--scheme", scheme, "--out", out, *flags)
        path = os.pathsep.join([str(upstream.unpacked()), os.environ["PYTHONPATH"]])
        run(
            sys.executable,
            "-c",
            LOAD,
            out,
            file,
            PYTHONPATH=path,
            VLLM_WORKER_MULTIPROC_METHOD="fork",
        )
        version, logprobs = json.loads(file.read_text())
        assert version == upstream.VERSION
        return out, np.array(logprobs)

    with ThreadPoolExecutor(len(SCHEMES)) as pool:
        yield {scheme: pool.submit(serve, scheme) for scheme in SCHEMES}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_its_log_probabilities_are_the_expanded_weights(scheme, served, wide, tmp_path):
    out, logprobs = served[scheme].result()
    expected, original = (
        transformers_logprobs(oracle.load(folder))
        for folder in (expand(out, tmp_path / "plain"), wide("qwen3_moe"))
    )
    error, distance = (np.median(abs(logprobs - other)) for other in (expected, original))
    print(f"{scheme}: median error {error:.4f}, and {distance:.4f} from the original")
    # FP8 rounds its inputs too, by about as much as its weights.
    assert error < (0.95 if scheme == "fp8" else 0.25) * distance
    layers = json.loads((out / "compression.json").read_text())["layers"].values()
    assert all(m["error"] < 0.95 * m["nearest_error"] for layer in layers for m in layer.values())
