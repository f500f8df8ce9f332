"""Stock vLLM 0.21.0 and the current one serve each family and scheme with their real kernels.

Each gives the predictions of the expanded weights, or fails to start if the card says that it will.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import upstream
from helpers import current_vllm, shrunk_models, tiny_models
from helpers.logprobs import PROMPTS, transformers_logprobs
from helpers.oracles import oracle
from helpers.oracles.rounding import expand_like
from helpers.processes import TESTS, run, write_jsonl

pytestmark = pytest.mark.gpu

FAMILIES = [name for name in [*tiny_models.MODELS, "nemotron_latent"] if name != "gpt_oss"]
NEEDS = {"deepseek_v32": "deep_gemm", "glm_moe_dsa": "deep_gemm", "glm5_next": "deep_gemm"}
NEEDS |= {"qwen4_moe": "cutlass", "minimax_m3_vl": "cutlass"}
UNGROUPED = {"n_group": 1, "topk_group": 1}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
LINEAR_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
LINEAR_HEADS |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
LATENT_HEADS = {"qk_nope_head_dim": 128, "v_head_dim": 128}
FOR_KERNELS = {
    **dict.fromkeys(["qwen3_next", "qwen3_5_moe", "qwen3_5"], LINEAR_HEADS),
    **dict.fromkeys(["glm4_moe_lite", "kimi_k25"], LATENT_HEADS),
    "llama4": {"attention_chunk_size": 64},
    "mimo_v2_flash": {"sliding_window_size": 128},  # Transformers' window is one longer than vLLM's
    "qwen3_vl_moe": {"moe_intermediate_size": 384},  # Transformers would not transpose a square
}
"""Sizes as published models have them, where a kernel takes no others."""
DERIVED = ["mimo_v2_flash", "step3p7", "qwen4_moe", "minimax_m3_vl", "glm5_next"]
SOME_8_BITS = "mixed --size 9MB --tensor-type layers.2=w8a16 --tensor-type .=w4a16"
FEW_BITS = "mixed --size 9MB --tensor-type 0.{0}=w2a16 --tensor-type 1.{0}=w3a16"
FEW_BITS += " --tensor-type 2.{0}=w16a16 --tensor-type .=w4a16"
PRUNE = "w4a16 --prune 0.25 --by random"
CASES = {name: (name, {}, "w4a16") for name in FAMILIES + DERIVED} | {
    **{f"qwen3_moe-{s}": ("qwen3_moe", {}, s) for s in ("w8a16", "nvfp4a16", "nvfp4", "fp8")},
    "qwen3_moe-mixed": ("qwen3_moe", {}, SOME_8_BITS),
    "qwen3_moe-few-bits": ("qwen3_moe", {"mlp_only_layers": []}, FEW_BITS.format("experts")),
    "llama-few-bits": ("llama", {"intermediate_size": 256}, FEW_BITS.format("(self_attn|mlp)")),
    "granitemoe-nvfp4a16": ("granitemoe", {}, "nvfp4a16"),
    "deepseek_v3-nvfp4": ("deepseek_v3", {}, "nvfp4"),
    "llama4-fp8": ("llama4", {}, "fp8"),
    "width-704": ("gemma4", {"moe_intermediate_size": 704, "intermediate_size": 2112}, "w4a16"),
    "width-1408": ("glm4_moe", {"moe_intermediate_size": 1408, "intermediate_size": 1344}, "w4a16"),
    "width-1856": ("nemotron_h", {"moe_intermediate_size": 1856}, "w4a16"),
    "width-576": ("llama", SMOLLM2, "w4a16"),
    "width-576-nvfp4a16": ("llama", SMOLLM2, "nvfp4a16"),
    "kept-192": ("deepseek_v3", {"n_routed_experts": 256, "n_group": 8}, PRUNE),
    "kept-288": ("deepseek_v3", {"n_routed_experts": 384} | UNGROUPED, PRUNE),
}
"""A family, changes to its config, and the words after --scheme."""
CORES = len(os.sched_getaffinity(0))


def can_run(case):
    return case not in NEEDS or find_spec(NEEDS[case])


def side_by_side(function, jobs, at_once, path):
    words = "-m", "helpers.side_by_side", function, json.dumps(jobs), max(at_once, 1)
    run(sys.executable, *words, PYTHONPATH=path, OMP_NUM_THREADS=1, cwd=TESTS)


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """It has a folder for each selected case: its model, its result, and what each vLLM said."""
    folder = tmp_path_factory.mktemp("compress")
    ours = (item for item in request.session.items if item.module is request.module)
    cases = list(filter(can_run, dict.fromkeys(item.callspec.params["case"] for item in ours)))
    data = write_jsonl(folder / "ids.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS * 4])
    jobs = {}
    for case in cases:
        family, changes, words = CASES[case]
        if family in DERIVED:
            model = shrunk_models.save(
                family, folder / case / "model", **FOR_KERNELS.get(family, {})
            )
        else:
            changes = tiny_models.widened(family) | FOR_KERNELS.get(family, {}) | changes
            model = tiny_models.save(family, folder / case / "model", **changes)
        flags = f"--data {data} --out {folder / case / 'out'} --scheme {words}"
        flags += " --gpu-memory-utilization 0.05 --dtype bfloat16 --max-kl inf"
        flags += " --kv-cache-memory-bytes 268435456"  # or vLLM would measure the others' memory
        jobs[str(folder / case / "compress")] = [str(model), *flags.split()]
    side_by_side("compress", jobs, CORES, os.environ["PYTHONPATH"])

    def serve(release, site):
        jobs = {
            str(folder / case / release): [str(folder / case / "out"), arguments(case, release)]
            for case in cases
            if release == "current" or case not in DERIVED
        }
        side_by_side("serve", jobs, CORES, os.pathsep.join([str(site), str(TESTS)]))

    with ThreadPoolExecutor() as pool:
        list(pool.map(serve, ["pinned", "current"], [upstream.unpacked(), current_vllm.folder()]))
    return folder


def arguments(case, release):
    family, _, words = CASES[case]
    given = {"dtype": "bfloat16"}
    if family.startswith("gemma4"):
        given["attention_backend"] = "TRITON_ATTN"
    if family == "mimo_v2_flash":
        given["attention_backend"] = "TRITON_ATTN_DIFFKV"
    if family in ("qwen3_next", "qwen3_5_moe", "qwen3_5", "qwen4_moe") and not find_spec(
        "flashinfer"
    ):
        given["gdn_prefill_backend"] = "triton"
    if (family, words, release) == ("llama4", "w4a16", "current"):
        given["moe_backend"] = "triton"  # as its card says
    return given


@pytest.mark.parametrize("release", ["pinned", "current"])
@pytest.mark.parametrize("case", CASES)
def test_it_is_served_rightly_or_refused(case, release, folder):
    if not can_run(case):
        pytest.skip(f"its kernels need {NEEDS[case]}")
    if case in DERIVED and release == "pinned":
        pytest.skip("its card names only the current release")
    folder, scheme = folder / case, CASES[case][2].split()[0]
    assert (folder / "compress.json").exists(), (folder / "compress.log").read_text()[-3000:]
    record = json.loads((folder / "out/compression.json").read_text())
    log, answer = (folder / f"{release}.log").read_text(), folder / f"{release}.json"
    if not answer.exists():
        print(f"{case}, {release}: {log.splitlines()[-1][:200]}")
        is_announced = "Stock vLLM 0.21.0 refuses it" in " ".join(record["loaders"])
        lacks_config_keys = CASES[case][0] == "gemma4" and "per-layer attribute" in log
        assert release == "pinned" and (is_announced or lacks_config_keys), log[-3000:]
        assert "flashinfer" not in log.splitlines()[-1], log[-3000:]
        return

    served = json.loads(answer.read_text())
    assert (
        served["version"] == {"pinned": upstream.VERSION, "current": current_vllm.VERSION}[release]
    )
    assert release == "current" or "few-bits" not in case
    plain = expand_like(folder / "model", folder / "out", folder / f"{release}-plain")
    expected, original = (transformers_logprobs(oracle.load(x)) for x in (plain, folder / "model"))
    error, distance = (np.median(abs(served["logprobs"] - x)) for x in (expected, original))
    print(f"{case}, {release}: median error {error:.4f}, and {distance:.4f} from the original")
    # 8 bits lose about as much as bfloat16 does, and FP8 rounds its inputs too.
    assert error < {"fp8": 0.95, "w8a16": 0.95}.get(scheme, 0.25) * distance
    assert all(
        m["error"] < m["nearest_error"] for x in record["layers"].values() for m in x.values()
    )
