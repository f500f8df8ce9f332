"""A model that is loaded a few layers at a time gives the record of a whole run."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from helpers import forked, tiny_models
from helpers.checks.stream_checks import (
    SIZES,
    assert_same_record,
    assert_same_statistics,
    write_rows,
)
from helpers.model_outputs import command
from helpers.processes import TESTS
from helpers.replicas import QUICK, kill_a_replica
from vllm_calib import CalibError, calibrate, open_run
from vllm_calib.models.families import FAMILIES

pytestmark = pytest.mark.cpu

EVERYTHING = {"capture": "all", "input_cov_down": True, "input_cov_dense": True} | SIZES
EVERYTHING |= {"output_reservoir_cap": 8, "block_outputs_subset_size": 3}


def flags(**keywords):
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in keywords.items())
    return [word for pair in pairs for word in pair if word is not True]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def whole(tiny, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    calibrate(tiny("qwen3_moe"), data, out, stream_layers="off", **EVERYTHING)
    return out


@pytest.fixture
def words(tiny, data, tmp_path):
    return "run", tiny("qwen3_moe"), "--data", data, "--out", tmp_path, *flags(**EVERYTHING)


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_each_family(name, tiny, data, tmp_path):
    for layers in 1, "off":
        calibrate(tiny(name), data, tmp_path / str(layers), stream_layers=layers, **SIZES)
    assert_same_record(tmp_path / "1", tmp_path / "off")


def test_a_kill_loses_only_the_stage_in_hand(words, whole, tmp_path):
    kill = forked.on_write("os.rename", "0001.stats", 1, forked.kill)
    assert forked.command(*words, "--stream-layers", 1, before=kill).status == -9
    refused = forked.command(*words, "--resume", "--stream-layers", "off")
    assert (refused.status, "cannot resume" in refused.output) == (1, True)

    hidden = tmp_path / "calib.stages" / "hidden.0001.bin"
    content = hidden.read_bytes()
    hidden.write_bytes(content[1024:] + content[:1024])  # each token has its neighbour's
    refused = forked.command(*words, "--resume")
    assert (refused.status, f"{hidden} is damaged" in refused.output) == (1, True)

    hidden.write_bytes(content)
    ended = forked.command(*words, "--resume")
    assert ended.status == 0
    assert "Resuming after layer 0" in ended.output and "Layers 1 to 2 of 3: 100%" in ended.output
    assert_same_record(tmp_path, whole)
    for export in ["prune", "--ratio", 0.25], ["export", "fp8"], ["export", "inc"]:
        assert command(*export, tmp_path, "--out", tmp_path / f"out{export[-1]}") == 0


def test_preempted_requests_and_a_stage_with_two_passes(tiny, data, whole, tmp_path, monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler

    def noted(*arguments):  # in the engine, which is a fork
        (tmp_path / "preempted").touch()
        return preempt(*arguments)

    preempt = Scheduler._preempt_request
    monkeypatch.setattr(Scheduler, "_preempt_request", noted)
    cramped = {"block_size": 16, "num_gpu_blocks_override": 6, "scheduler_reserve_full_isl": False}
    cramped |= {"long_prefill_token_threshold": 16, "input_cov_gib": 0.005}
    calibrate(tiny("qwen3_moe"), data, tmp_path, stream_layers=2, **EVERYTHING | cramped)
    assert open_run(tmp_path).manifest["settings"]["passes"] == 2
    assert (tmp_path / "preempted").exists()
    assert_same_statistics(tmp_path, whole)


def test_covariance_that_does_not_fit_is_streamed_on_several_ranks(words, whole, tmp_path):
    ended = forked.command(*words, "-tp", 2, "--input-cov-gib", 0.005)
    assert (ended.status, "since its covariance does not fit" in ended.output) == (0, True)
    assert_same_record(tmp_path, whole)


def test_replicas_of_which_one_is_lost(words, whole, tmp_path, variables):
    variables(QUICK)
    lose = forked.on_write("os.rename", "0001.stats", 1, kill_a_replica)
    more = "--stream-layers", 1, "--replicas", 2, "--chunk-size", 2
    ended = forked.command(*words, *more, before=lose)
    assert (ended.status, "1 go on" in ended.output) == (0, True)
    assert_same_record(tmp_path, whole)


def test_a_family_without_a_description_keeps_its_residual(tiny, data, tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "Qwen3MoeForCausalLM")
    for layers in 1, "off":
        out = tmp_path / str(layers)
        calibrate(tiny("qwen3_moe"), data, out, capture="reap-scores,absmax", stream_layers=layers)
    assert_same_record(tmp_path / "1", tmp_path / "off")


def test_a_stored_checkpoint_resumes(tmp_path):
    """Never regenerate the fixture: it stands for what users have stored."""
    fixtures = TESTS / "fixtures"
    given = fixtures / "checkpoint-v1/model", fixtures / "checkpoint-v2/ids.jsonl"
    out = shutil.copytree(fixtures / "stages-v1", tmp_path / "resumed")
    ended = forked.command("run", given[0], "--data", given[1], "--out", out, "--resume")
    assert (ended.status, "Resuming after layer 0" in ended.output) == (0, True)
    begun_with = list(open_run(fixtures / "stages-v1/calib.stages/0000.stats").facts.statistics)
    calibrate(*given, tmp_path / "whole", capture=begun_with)
    assert_same_statistics(out, tmp_path / "whole")


def test_a_model_that_is_cut(tiny, data, tmp_path):
    for layers in 1, "off":
        out = tmp_path / str(layers)
        calibrate(
            tiny("qwen3_moe"), data, out, capture="reap-scores", max_layer=1, stream_layers=layers
        )
    assert_same_record(tmp_path / "1", tmp_path / "off")


def test_a_missing_tensor_is_no_matrix_of_zeros(tiny, data, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    del weights["model.layers.2.mlp.down_proj.weight"]
    save_file(weights, model / "model.safetensors")
    with pytest.raises(CalibError, match=r"layer 2 of 3.* no tensor for model.layers.2.mlp.down"):
        calibrate(model, data, tmp_path / "run", stream_layers=2)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_new_tokens": 4}, "generating needs every layer"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"stream_layers": 0}, "auto, off or a number"),
    ],
)
def test_refusals(given, cause, tiny, data, tmp_path):
    with pytest.raises(CalibError, match=cause):
        calibrate(tiny("qwen3_moe"), data, tmp_path, **{"stream_layers": 1} | given)
