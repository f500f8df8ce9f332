"""Covariance that does not fit: in memory, or in float16."""

import random

import pytest
import torch

from helpers import traffic
from helpers.checks.signal_checks import SWITCHES, assert_signals, load_sidecar
from helpers.oracles import oracle, signal_oracle
from helpers.processes import write_jsonl
from helpers.tiny_models import VOCABULARY
from vllm_calib import CalibError, calibrate
from vllm_calib.statistics.layer_groups import split_evenly

rng = random.Random(2)
PROMPTS = [rng.choices(range(VOCABULARY), k=length) for length in (1, 40, 9, 55, 23)]
DOMAINS = ["web", "code", "web", "7", "unknown"]


@pytest.fixture
def data(tmp_path):
    given = ["web", " code", "web", 7, None]
    rows = [{"prompt_token_ids": p, "Domain": d} for p, d in zip(PROMPTS, given, strict=True)]
    return write_jsonl(tmp_path / "ids.jsonl", rows)


@pytest.mark.cpu
def test_windows_replay_prompts_and_answers(tiny, data, tmp_path):
    model = tiny("qwen2_moe")
    run = calibrate(
        *(model, data, tmp_path / "run"),
        capture="all",
        max_new_tokens=6,
        chunk_size=2,
        input_cov_down=True,
        input_cov_dense=True,
        input_cov_gib=0.008,
        stream_layers="off",
        block_outputs_subset_size=3,
        max_num_batched_tokens=32,
    )
    assert run.manifest["settings"]["passes"] == 3
    reference = oracle.load(model)
    sequences = [prompt + oracle.greedy(reference, prompt, 6, [2])[:-1] for prompt in PROMPTS]
    assert_signals(tmp_path / "run", signal_oracle.trace(model, sequences, DOMAINS))


@pytest.mark.cpu
def test_sums_beyond_float16_widen_the_sidecar(tiny, data, tmp_path, capfd):
    loud = oracle.load(tiny("qwen3_moe")).float()
    loud.model.layers[2].post_attention_layernorm.weight.data[5] = 200
    loud.model.layers[2].mlp.gate.weight.data[:, 5] = 0
    loud.model.layers[2].mlp.experts.gate_up_proj.data[..., 5] = 0
    loud.save_pretrained(tmp_path / "model")
    calibrate(tmp_path / "model", data, tmp_path / "run", capture="input-covariance")
    assert "covariance.pt is float32, since the sums of model.layers.2" in capfd.readouterr().err
    payload = load_sidecar(tmp_path / "run/sidecars/covariance.pt", 2)
    assert {sigma.dtype for sigma in payload.sigma_in.values()} == {torch.float32}
    trace = signal_oracle.trace(tmp_path / "model", PROMPTS, DOMAINS)
    assert_signals(tmp_path / "run", trace, ["input-covariance"])


@pytest.mark.cpu
def test_too_little_memory_is_refused_at_start(tiny, data, tmp_path, variables, engine_log):
    options = {"capture": "all", "input_cov_gib": 1e-4}
    with pytest.raises(CalibError, match=r"^the run does not fit: covariance .* --input-cov-gib 0"):
        calibrate(tiny("qwen3_moe"), data, tmp_path, **options)
    # The plan leaves a run with this setting to the engine.
    with pytest.raises(CalibError, match=r"^covariance needs .* GiB for one layer"):
        calibrate(tiny("qwen3_moe"), data, tmp_path, **options, num_gpu_blocks_override=99)
    assert "GiB for one layer" in engine_log.read_text()

    # Only the driver can send the tokens again.
    variables({SWITCHES["input-covariance"]: 1, "VLLM_CALIB_INPUT_COV_GIB": 0.005})
    with pytest.raises(RuntimeError), traffic.engine(tiny("qwen3_moe"), **traffic.CRAMPED):
        pass
    assert "use `vllm-calib run`" in engine_log.read_text()


def test_windows_are_few_and_even():
    assert split_evenly([1] * 10, 9) == [slice(0, 5), slice(5, 10)]
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.randint(1, 9) for _ in range(rng.randint(1, 12))]
        budget = rng.randint(max(sizes), 40)
        windows = [sizes[span] for span in split_evenly(sizes, budget)]
        assert [size for window in windows for size in window] == sizes
        assert max(map(sum, windows)) <= budget
        fewest = [0]  # for each number of first layers
        for end in range(1, len(sizes) + 1):
            fewest.append(1 + min(fewest[i] for i in range(end) if sum(sizes[i:end]) <= budget))
        assert len(windows) == fewest[-1]
