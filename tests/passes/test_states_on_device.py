"""Hidden states that the device keeps between stages. The CPU stands in for a GPU with room."""

import json
from dataclasses import replace

import pytest
import torch

from helpers import forked
from helpers.logprobs import PROMPTS
from helpers.model_outputs import command, tensors_of
from helpers.processes import write_jsonl
from vllm_calib.planning import stages

pytestmark = pytest.mark.cpu
CRAMPED = "--block-size 16 --num-gpu-blocks-override 6 --no-scheduler-reserve-full-isl"
CRAMPED += " --long-prefill-token-threshold 16 --max-model-len 64"


@pytest.fixture
def words(wide, tmp_path):
    data = write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": p} for p in PROMPTS])
    return "compress", wide("qwen3_moe"), "--data", data, "--scheme", "fp8", "--stream-layers", 1


def keep_on_device(monkeypatch):
    def kept(*arguments, **keywords):
        return replace(planned(*arguments, **keywords), hidden_place=stages.HiddenPlace.DEVICE)

    planned = stages._streamed
    monkeypatch.setattr(stages, "_streamed", kept)


def assert_same_result(one, other):
    ours, theirs = tensors_of(one), tensors_of(other)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(x.float(), theirs[name].float()) for name, x in ours.items())
    first, second = (json.loads((x / "compression.json").read_text()) for x in (one, other))
    assert first == second and "kl" in first["scores"]


@pytest.mark.parametrize(
    "flags", [CRAMPED, "--run-with transformers"], ids=["vllm", "transformers"]
)
def test_a_short_job_saves_none(flags, words, tmp_path, monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler

    def noted(*arguments):  # in the engine, which is a fork
        (tmp_path / "preempted").touch()
        return preempt(*arguments)

    def refuse(*arguments):
        raise AssertionError("hidden states were written")

    preempt = Scheduler._preempt_request
    monkeypatch.setattr(Scheduler, "_preempt_request", noted)
    assert command(*words, *flags.split(), "--out", tmp_path / "saved") == 0
    keep_on_device(monkeypatch)
    for module in "streaming.hidden_states", "on_transformers.states":
        monkeypatch.setattr(f"vllm_calib.worker.{module}.write_at", refuse)
    assert command(*words, *flags.split(), "--out", tmp_path / "kept") == 0
    assert (tmp_path / "preempted").exists() == (flags == CRAMPED)
    assert_same_result(tmp_path / "saved", tmp_path / "kept")


def test_a_job_resumes_from_the_stage_that_it_saved(words, tmp_path, monkeypatch):
    """The first stage's time is not known beforehand, so only the second one is saved."""
    assert command(*words, "--out", tmp_path / "whole") == 0
    keep_on_device(monkeypatch)
    monkeypatch.setattr("vllm_calib.passes.compress.quantizing.SAVE_SECONDS", 0)
    words += "--out", tmp_path / "out", "--resume"
    dying = forked.on_write("open", "state.tmp", 2, forked.kill)
    assert forked.command(*words, before=dying).status == -9
    done = forked.command(*words)
    assert done.status == 0 and "Resuming after layer 1" in done.output
    assert_same_result(tmp_path / "whole", tmp_path / "out")
