"""A model that is cut after a layer."""

import json

import pytest
import torch
import transformers

from helpers import traffic
from helpers.checks.signal_checks import SWITCHES, assert_signals
from helpers.oracles import signal_oracle
from helpers.oracles.imatrix_files import read_gguf
from helpers.processes import write_jsonl
from helpers.tiny_models import COMMON
from vllm_calib import CalibError, calibrate, open_run, save_run
from vllm_calib.reports.summary import summary
from vllm_calib.store.layout import Layout

pytestmark = pytest.mark.cpu

PROMPTS = [list(range(start, start + length)) for start, length in [(1, 70), (100, 1), (300, 45)]]
FOR_DENSE = ["imatrix", "absmax", "input-covariance"]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])


@pytest.mark.parametrize(
    ("name", "last", "names"),
    [("qwen3_moe", 1, SWITCHES), ("granitemoe", 0, SWITCHES), ("llama", 1, FOR_DENSE)],
)
def test_the_first_layers_are_as_in_the_whole_model(name, last, names, tiny, data, tmp_path):
    out = tmp_path / "run"
    run = calibrate(tiny(name), data, out, capture="all", max_layer=last)
    whole = signal_oracle.trace(tiny(name), PROMPTS)
    assert_signals(out, signal_oracle.first_layers(whole, last), names)
    blocks = {tensor.split(".")[1] for tensor in read_gguf(out / "calib.imatrix.gguf")}
    assert blocks == {str(layer) for layer in range(last + 1)}
    assert f"0 to {last} of 3" in summary(run, Layout(out))
    assert "llama-quantize" not in summary(run, Layout(out))


def test_later_layers_get_no_weights_and_no_cache(tiny, variables):
    loaded = {}
    for last in 0, 99:
        variables({"VLLM_CALIB_MAX_LAYER": last})
        with traffic.engine(
            tiny("qwen2_moe"), worker_cls="helpers.workers.probe_workers.CpuWorker"
        ) as llm:
            (loaded[last],) = llm.collective_rpc("loaded")
    assert loaded[99] == [3 * loaded[0][0], 3]
    assert loaded[0][1] == 1


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("gpt_neox", {}),
        # It calls every entry of its list of layers, and loads weights into all of them.
        ("granitemoehybrid", {"layer_types": ["attention"] * 3, "mamba_n_heads": 8}),
    ],
)
def test_a_model_that_nothing_here_knows(model_type, more, tmp_path, variables):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **more)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    saved = tmp_path / "model/config.json"  # with the published names, which vLLM reads
    saved.write_text(json.dumps(json.loads(saved.read_text()) | more))
    found = {}
    for last in -1, 1:
        variables({"VLLM_CALIB_MAX_LAYER": last, "VLLM_CALIB_CAPTURE_ABSMAX": 1})
        with traffic.engine(tmp_path / "model") as llm:
            traffic.read(llm, PROMPTS)
            save_run(llm, tmp_path / str(last))
        maxima = open_run(tmp_path / str(last)).statistic("absmax")
        found[last] = {site: fields["maxima"].tolist() for site, fields in maxima.items()}
    assert found[1] == {s: x for s, x in found[-1].items() if ".0." in s or ".1." in s}


def test_a_cut_model_may_not_generate(tiny, data, tmp_path, variables):
    variables({"VLLM_CALIB_MAX_LAYER": 1})
    with pytest.raises(CalibError, match="cut after layer 1 cannot generate"):
        calibrate(tiny("llama"), data, tmp_path / "run", max_new_tokens=1)
