"""Streamed runs beside whole ones on a GPU, with async scheduling and its own kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers.checkpoint_forms import as_fp8
from helpers.checks.stream_checks import assert_same_statistics, write_rows
from helpers.logprobs import PROMPTS
from helpers.processes import vllm_calib, write_jsonl
from helpers.quantized_forms import as_4_bit
from vllm_calib import compare
from vllm_calib.planning import stages

pytestmark = pytest.mark.gpu

SHARING = "--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 1 << 25
SIZES = "--max-num-batched-tokens", 48, "--max-model-len", 64
# In 16 bits, rounding depends on the batch. So these have the same batches.
ROUNDED = "--dtype", "bfloat16", "--max-num-seqs", 1
CASES = {
    "float32": [
        "--dtype",
        "float32",
        "--max-num-seqs",
        4,
        "--capture",
        "all",
        "--input-cov-gib",
        1,
    ],
    "int4": ["--dtype", "float32", "--max-num-seqs", 4],
    "deepseek_v3": ROUNDED,
    "FP8": ROUNDED,
}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-streaming")
    data, int4 = write_rows(folder), as_4_bit(tiny("qwen3_moe"), folder / "int4", "int4")
    models = {"float32": tiny("qwen3_moe"), "int4": int4, "deepseek_v3": tiny("deepseek_v3")}
    models["FP8"] = as_fp8(tiny("wide_experts"), folder / "fp8", "block")

    def launch(case, layers):
        model = int4 / "plain" if (case, layers) == ("int4", "off") else models[case]
        out, flags = folder / f"{case}-{layers}", [*SHARING, *SIZES, *CASES[case]]
        words = "run", model, "--data", data, "--out", out, "--stream-layers", layers, *flags
        vllm_calib(*words, TRITON_F32_DEFAULT="ieee")
        return out

    with ThreadPoolExecutor(2 * len(CASES)) as pool:
        yield {case: [pool.submit(launch, case, n) for n in (1, "off")] for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_streamed_equals_whole(case, runs):
    assert_same_statistics(*(future.result() for future in runs[case]))


def test_stages_that_stay_quantized_score_as_the_whole_result(wide, tmp_path, monkeypatch):
    """As the check does where a GPU cannot hold one expanded layer."""
    model, out = wide("deepseek_v3"), tmp_path / "out"
    data = write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])
    flags = "--scheme", "w4a16", "--no-check", "--dtype", "bfloat16", *SHARING
    vllm_calib("compress", model, "--data", data, "--out", out, *flags)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    monkeypatch.setattr(stages, "expands", lambda setup: None)
    given = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 25}
    given |= {"dtype": "bfloat16", "max_num_seqs": 1, "run_with": "vllm"}
    streamed, whole = (
        compare(model, [out], data, stream_layers=layers, **given)["models"][1]["kl"]
        for layers in (1, "off")
    )
    assert streamed == pytest.approx(whole, rel=0.01) and whole > 0


def test_a_stage_that_loads_reuses_the_memory_of_passing_tensors():
    from vllm.v1.worker.gpu_worker import Worker

    from vllm_calib.worker.streaming.pipeline import reuse_freed_blocks

    def mib_for_50_in_turn():
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for _ in range(50):
            torch.empty(7 << 20, dtype=torch.uint8, device="cuda")
        return (torch.cuda.memory_reserved() - before) >> 20

    with Worker._scoped_allocator_max_split(None, 20):  # as while vLLM loads a model
        assert mib_for_50_in_turn() == 50 * 20
        reuse_freed_blocks()
        assert mib_for_50_in_turn() == 20
