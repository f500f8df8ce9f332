"""Quantized checkpoints, as they are."""

import pytest

from helpers import traffic
from helpers.checkpoint_forms import as_fp8
from helpers.checks.rounded_checks import assert_near_unrounded
from helpers.checks.signal_checks import assert_signals
from helpers.oracles import signal_oracle
from helpers.processes import write_jsonl
from vllm_calib import CalibError, calibrate

pytestmark = pytest.mark.cpu

PROMPTS = [prompt for batch in traffic.batches() for prompt, _ in batch]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        ("static", {}),
        ("compressed", {}),
        ("on loading", {"quantization": "fp8"}),
        ("block", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_fp8(scheme, layout, tiny, data, tmp_path):
    model = as_fp8(tiny("wide_experts"), tmp_path / "model", scheme)
    run = calibrate(model, data, tmp_path / "run", **layout)
    assert run.manifest["settings"]["quantization"] in ("fp8", "compressed-tensors")
    assert_near_unrounded(tmp_path / "run", signal_oracle.trace(model, PROMPTS))


def test_a_backend_without_expert_taps_gives_the_rest(tiny, data, tmp_path):
    model, worker = (
        tiny("qwen3_moe"),
        {"worker_cls": "helpers.workers.probe_workers.OtherBackendWorker"},
    )
    possible = "routing-stats,router-logits-stats,block-outputs"
    with pytest.raises(CalibError, match=f"runs on OtherExperts, .* can give --capture {possible}"):
        calibrate(model, data, tmp_path, **worker)
    calibrate(model, data, tmp_path, capture=possible, **worker)
    assert_signals(tmp_path, signal_oracle.trace(model, PROMPTS), possible.split(","))
