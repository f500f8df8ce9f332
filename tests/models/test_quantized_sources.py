"""4-bit checkpoints, beside the same ones expanded beforehand by other tools."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from helpers.checkpoint_forms import as_fp8
from helpers.checks.stream_checks import assert_same_statistics, write_rows
from helpers.model_outputs import command, tensors_of
from helpers.quantized_forms import FORMS, as_4_bit
from vllm_calib import calibrate
from vllm_calib.models.quantized import not_expandable
from vllm_calib.models.quantized.expand import expanded
from vllm_calib.models.tensor_reader import TensorReader, entries_of

pytestmark = pytest.mark.cpu


def checkpoint(form, tiny, folder):
    if form in FORMS:
        return as_4_bit(tiny("gpt_oss" if form == "mxfp4" else "qwen3_moe"), folder, form)
    return as_fp8(tiny("deepseek_v3"), folder, form)  # its matrices end in short blocks


@pytest.mark.parametrize("form", [*FORMS, "block", "static", "compressed"])
def test_every_weight(form, tiny, tmp_path):
    model = checkpoint(form, tiny, tmp_path)
    stored = json.loads((model / "config.json").read_text())["quantization_config"]
    assert not_expandable(stored) is None
    entries = entries_of([str(model / "model.safetensors")])
    names, tensors = [entry.name for entry in entries], TensorReader(False).read(entries)
    found = dict(expanded(names, tensors, stored, torch.float32, torch.device("cpu")))
    torch.testing.assert_close(found, load_file(model / "plain/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["int4", "modelopt", "gptq", "awq", "mxfp4"])
def test_statistics_and_pruning(form, tiny, tmp_path):
    model, data = checkpoint(form, tiny, tmp_path / "model"), write_rows(tmp_path)
    run = calibrate(model, data, tmp_path / "run")
    assert run.manifest["settings"]["quantization"] is not None
    calibrate(model / "plain", data, tmp_path / "plain")
    assert_same_statistics(tmp_path / "run", tmp_path / "plain")

    assert command("prune", tmp_path / "run", "--ratio", 0.5, "--out", tmp_path / "out") == 0
    layers = json.loads((tmp_path / "out/pruning.json").read_text())["layers"]
    before, checked = load_file(model / "model.safetensors"), 0
    for name, tensor in tensors_of(tmp_path / "out").items():
        if match := re.fullmatch(r"(model.layers.(\d+).mlp.experts.)(?:(\d+)\.)?(.+)", name):
            kept, checked = layers[match[2]]["kept"], checked + 1
            old = (
                before[f"{match[1]}{kept[int(match[3])]}.{match[4]}"]
                if match[3]
                else before[name][kept]
            )
            assert old.dtype == tensor.dtype and torch.equal(old.float(), tensor.float())
    assert checked * (1 if form == "mxfp4" else 2) == sum(".experts." in name for name in before)


@pytest.mark.parametrize(
    "stored",
    [
        {"quant_method": "bitsandbytes"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "awq", "version": "gemv"},
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "transform_config": {1: 2},
        },
    ],
)
def test_what_would_come_out_wrong_is_refused(stored):
    assert "cannot be expanded" in not_expandable(stored)
