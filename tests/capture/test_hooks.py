"""vllm.calibration_hooks."""

import sys

import pytest
import torch

from helpers import traffic
from helpers.checks.signal_checks import TOLERANCE, assert_signals, row_errors, switches
from helpers.oracles import signal_oracle
from helpers.processes import run
from helpers.workers import hook_probe
from vllm_calib import CalibError, save_run

ROUTER = {"VLLM_CALIB_CAPTURE_ROUTER": 1}


@pytest.fixture
def hooks(monkeypatch):
    from vllm import calibration_hooks

    monkeypatch.setenv("VLLM_CALIB_MAX_LAYER", "")  # so that it is put back
    yield calibration_hooks
    for name in calibration_hooks.VALID_HOOK_NAMES:
        calibration_hooks.register_callback(name, None)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["qwen2_moe", "grouped"])
def test_callbacks_in_the_workers_get_each_real_row(name, tiny, tmp_path, variables):
    variables(hook_probe.SWITCHES | switches())
    workers = {
        "worker_cls": "helpers.workers.probe_workers.NanPaddingCpuWorker",
        "worker_extension_cls": "helpers.workers.hook_probe.Listener",
    }
    with traffic.engine(tiny(name), **traffic.CRAMPED | workers) as llm:
        llm.collective_rpc("listen")
        results = traffic.send(llm)
        llm.collective_rpc("save_heard", args=(str(tmp_path / "heard.pt"),))
        (steps,) = llm.collective_rpc("recorded_steps")
        if name == "qwen2_moe":
            save_run(llm, tmp_path)
    assert traffic.hazards_met(steps, results) == traffic.HAZARDS
    heard, trace = torch.load(tmp_path / "heard.pt"), traffic.oracle_trace(tiny(name), results)
    hook_probe.assert_heard(heard, trace)
    assert hook_probe.worst_recombination(heard, len(trace.moe)) < 1e-6
    if name == "qwen2_moe":
        assert_signals(tmp_path, trace)


def test_the_registry(hooks, variables):
    variables(ROUTER)
    calls = []

    def first(**payload):
        calls.append(("first", payload))

    assert frozenset([*hook_probe.KEYWORDS, "linear_in", "lm_head_in"]) == hooks.VALID_HOOK_NAMES
    for fn in first, lambda **payload: calls.append(("second", payload)), first:
        hooks.register_callback("router", fn)
    hooks.dispatch("router", layer_idx=3)
    hooks.dispatch("no such hook", layer_idx=4)
    hooks.register_callback("router", None)
    hooks.dispatch("router", layer_idx=5)
    assert calls == [("first", {"layer_idx": 3}), ("second", {"layer_idx": 3})]
    with pytest.raises(ValueError, match="unknown hook 'routers'"):
        hooks.register_callback("routers", first)
    with pytest.raises(TypeError, match="must be callable"):
        hooks.register_callback("router", "first")
    with pytest.raises(CalibError, match="set VLLM_CALIB_CAPTURE_EXPERT_MID=1"):
        hooks.register_callback("expert_mid", first)


def test_the_max_layer_setter(hooks):
    for given, read in (3, 3), (0, 0), (-2, None), (5, 5), (None, None):
        hooks.set_calibration_max_layer(given)
        assert hooks.get_calibration_max_layer() == read
    for malformed in "3", 3.0, True:
        with pytest.raises(TypeError, match="must be an int"):
            hooks.set_calibration_max_layer(malformed)


@pytest.mark.cpu
def test_the_wrong_process_is_an_error_before_and_after_start(hooks, tiny, variables):
    variables(ROUTER)
    hooks.register_callback("router", print)
    with pytest.raises(CalibError, match="worker_extension_cls"), traffic.engine(tiny("qwen3_moe")):
        pass
    hooks.register_callback("router", None)
    with traffic.engine(tiny("qwen3_moe")):
        with pytest.raises(CalibError, match=r"never fire.*VLLM_ENABLE_V1_MULTIPROCESSING=0"):
            hooks.register_callback("router", print)
        with pytest.raises(CalibError, match="cannot reach the running model"):
            hooks.set_calibration_max_layer(1)
    hooks.register_callback("router", print)


IN_PROCESS = """
import sys, torch
from vllm import LLM, SamplingParams, calibration_hooks as hooks
from vllm_calib import CalibError

heard = []
hooks.register_callback("block_out", lambda layer_idx, output: heard.append(output.clone()))
hooks.set_calibration_max_layer(1)
llm = LLM(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True)
for layer in 1, 0, 1:
    hooks.set_calibration_max_layer(layer)
    llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=1))
torch.save(heard, sys.argv[2])
misuses = [hooks.set_calibration_max_layer, 2], [hooks.register_callback, "router", id]
for call, *arguments in misuses:
    try:
        call(*arguments)
    except CalibError as error:
        print(error)
"""
FAILING_CALLBACK = """
import sys
from vllm import LLM, calibration_hooks as hooks

llm = LLM(sys.argv[1], skip_tokenizer_init=True)
llm.generate({"prompt_token_ids": [5, 6, 7]})
hooks.register_callback("lm_head_in", lambda x: 1 / 0)
llm.generate({"prompt_token_ids": [5, 6, 7]})
"""


@pytest.mark.cpu
def test_an_engine_in_this_process_calls_back_and_moves_its_exit(tiny, tmp_path):
    model, file = tiny("qwen2_moe"), tmp_path / "heard.pt"
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "VLLM_CALIB_CAPTURE_BLOCK": 1}
    log = run(sys.executable, "-c", IN_PROCESS, model, file, **variables).stdout
    outputs = [layer.output for layer in signal_oracle.trace(model, [[5, 6, 7]]).moe.values()]
    expected = [outputs[index] for index in (0, 1, 0, 0, 1)]
    assert row_errors(torch.stack(torch.load(file)), expected).max() <= TOLERANCE
    assert log.count("Steps run without CUDA graphs") == 1
    assert "layer 2 was not loaded" in log
    assert "set VLLM_CALIB_CAPTURE_ROUTER=1" in log


@pytest.mark.cpu
def test_a_step_that_a_callback_broke_is_never_stored(tiny, tmp_path):
    variables = switches("imatrix") | {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}
    command = sys.executable, "-c", FAILING_CALLBACK, tiny("llama")
    log = run(*command, check=False, VLLM_CALIB_OUTPUT_DIR=tmp_path, **variables).stdout
    assert "ZeroDivisionError" in log
    assert "stopped halfway" in log
    assert not list(tmp_path.glob("calib*"))
