"""`--prune auto`, on a model of whose experts some add nothing."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import vllm_calib
from helpers import forked
from helpers.logprobs import PROMPTS
from helpers.processes import write_jsonl

pytestmark = pytest.mark.cpu
IDLE = range(1, 16, 4)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])


@pytest.fixture
def with_idle_experts(wide, tmp_path):
    model = shutil.copytree(wide("qwen3_moe"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(tuple(f"experts.{expert}.down_proj.weight" for expert in IDLE)):
            tensor.zero_()
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    return model


def test_it_removes_the_experts_that_add_nothing_even_through_a_kill(
    with_idle_experts, data, tmp_path
):
    out = tmp_path / "out"
    words = "compress", with_idle_experts, "--data", data, "--out", out, "--scheme", "mixed"
    words += "--size", "3.9MB", "--prune", "auto", "--stream-layers", 1, "--resume", "--no-check"
    killed = forked.command(*words, before=forked.on_write("open", "state.tmp", 2, forked.kill))
    assert "--prune auto keeps 12 of the 16 experts" in killed.output
    done = forked.command(*words)
    assert done.status == 0 and "Resuming after layer 0" in done.output
    layers = json.loads((out / "pruning.json").read_text())["layers"].values()
    assert all(layer["removed"] == list(IDLE) for layer in layers)
    assert 0.98 * 3.9e6 <= (out / "model.safetensors").stat().st_size <= 3.9e6


def test_it_removes_none_where_all_are_needed(wide, data, tmp_path):
    given = {"scheme": "mixed", "size": "4.55MB", "prune": "auto", "check": False}
    record = vllm_calib.compress(wide("qwen3_moe"), data, tmp_path / "out", **given)
    assert "pruning" not in record and not (tmp_path / "out/pruning.json").exists()


def test_a_size_that_needs_pruning_is_planned_with_the_least(wide):
    def plan(**given):
        return vllm_calib.plan(wide("qwen3_moe"), **{"scheme": "mixed", "prune": "auto"} | given)

    kept = plan(size="2MB")["experts_kept"]
    assert plan(size="2MB", prune=None, keep=kept)["result_bytes"] <= 2e6
    for given, cause in [
        ({"size": "2MB", "prune": None, "keep": kept + 1}, "cannot be reached"),
        ({"size": "1MB"}, "the least is 1.* more than `auto` removes"),
        ({"size": "3MB,4MB"}, "one scheme and one --size"),
        ({"scheme": "w4a16"}, "one scheme and one --size"),
        ({"size": "3MB", "prune": "best"}, "or auto, not 'best'"),
    ]:
        with pytest.raises(vllm_calib.CalibError, match=cause):
            plan(**given)
