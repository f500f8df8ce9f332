"""Every family through `compress`, and each result through vLLM's own loader."""

import pytest

from helpers import tiny_models
from helpers.checks.stream_checks import write_rows
from helpers.model_outputs import command, loaded, tensors_of
from helpers.oracles.rounding import expand

pytestmark = pytest.mark.cpu

NAMES = [*tiny_models.MODELS, *tiny_models.RECENT_VARIANTS, "glm4_draft", "qwen3_5_draft"]
REFUSED = {("gpt_oss", scheme) for scheme in ("w4a16", "nvfp4", "fp8")}
QUICK = {
    "w4a16": ["granitemoe", "qwen3_5_draft", "gemma4", "gpt_oss"],
    "nvfp4": ["deepseek_v3", "nemotron_h"],
    "fp8": ["qwen2_moe"],
    "w4a16 --only experts": ["kimi_k25", "gemma4"],
    "fp8 --prune 0.25": ["qwen3_5_draft"],
}


@pytest.fixture(scope="module")
def host(tiny):
    with loaded(
        tiny("qwen3_moe"), worker_extension_cls="helpers.workers.four_bit_worker.FourBit"
    ) as llm:
        yield llm


@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param(name, words, marks=[pytest.mark.slow] * (name not in QUICK[words]))
        for name in NAMES
        for words in QUICK
        if " " not in words or name in tiny_models.WITH_EXPERTS
    ],
)
def test_each_weight_lands_where_the_expanded_checkpoints_does(name, words, wide, host, tmp_path):
    model, out, (scheme, *flags) = wide(name), tmp_path / "out", words.split()
    given = "--data", write_rows(tmp_path), "--out", out, "--method", "nearest", *flags
    status = command("compress", model, "--scheme", scheme, *given)
    assert (status, out.exists()) == ((1, False) if (name, scheme) in REFUSED else (0, True))
    assert not (tmp_path / "out.partial").exists()
    if status:
        return
    plain = expand(out, tmp_path / "plain")
    ((wrong, quantized),) = host.collective_rpc("differences", args=(str(out), str(plain)))
    assert not wrong
    assert any("w13" in name for name in quantized) == any(
        ".experts." in n for n in tensors_of(out)
    )
    assert any("o_proj" in name for name in quantized) == ("--only" not in flags)
    assert not any(word in n for n in quantized for word in ("lm_head", "router", ".gate.", "vis"))

    if "--prune" in flags:
        return
    before, after = tensors_of(model), tensors_of(plain)
    for key in before.keys() & after.keys():
        assert (before[key] - after[key]).norm() <= 0.15 * before[key].norm(), key
    assert sum(t.numel() for t in before.values()) == sum(t.numel() for t in after.values())
