"""The second runner: it gives what vLLM's does, takes models that vLLM cannot, and proves it."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.mixtral import modeling_mixtral
from transformers.models.phimoe import modeling_phimoe

import vllm_calib
from helpers import current_vllm, forked, shrunk_models, tiny_models
from helpers.checks import derived_checks
from helpers.checks.derived_checks import ON_TRANSFORMERS, load
from helpers.checks.stream_checks import ROWS, SIZES, assert_same_statistics, write_rows
from helpers.logprobs import PROMPTS
from helpers.model_outputs import calibrated, command, tensors_of
from helpers.oracles.rounding import expand
from helpers.processes import ROOT
from vllm_calib import CalibError

pytestmark = pytest.mark.cpu

NEWEST = ["deepseek_v4", "glm_moe_dsa", "glm5_next", "qwen4_moe", "minimax_m3_vl", "step3p7"]
NEWEST += ["mimo_v2_flash"]
ON_BOTH = ["qwen3_moe", "qwen2_moe", "granitemoe", "mixtral", "glm4_moe", "deepseek_v3", "gpt_oss"]
ON_BOTH += ["olmoe", "qwen3_next", "qwen3_5_moe", "gemma4", "nemotron_h", "minimax_m2", "llama"]


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory, imports_done):
    return cache(lambda kind: shrunk_models.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def current():
    with current_vllm.loader("in_vllm") as loader:
        yield loader


def assert_loads(current, out, *quantized):
    """The current vLLM's loader puts each weight where that of the expanded result goes."""
    loaded = current(out, expand(out, out.with_name("for-loader")))
    assert loaded["wrong"] == []
    assert all(any(part in name for name in loaded["quantized"]) for part in quantized)
    assert "It is for vLLM 0.36" in (out / "README.md").read_text()


@pytest.mark.parametrize("name", tiny_models.cases(ON_BOTH, ON_BOTH[2:]))
def test_both_runners_capture_the_same(name, tiny, tmp_path):
    data, options = write_rows(tmp_path), {"capture": "all", "input_cov_down": True} | SIZES
    if name == "gemma4":
        options["capture"] = None  # no module of its layers gives the block's output
    theirs = vllm_calib.calibrate(tiny(name), data, tmp_path / "vllm", **options)
    ours = vllm_calib.calibrate(
        tiny(name), data, tmp_path / "ours", stream_layers=2, **options | ON_TRANSFORMERS
    )
    assert ours.manifest["settings"]["runner"] == "transformers"
    assert list(ours.manifest["statistics"]) == list(theirs.manifest["statistics"])
    for statistic in theirs.manifest["statistics"]:
        sites, expected = ours.statistic(statistic), theirs.statistic(statistic)
        of_cache = {site for site in expected if site.endswith((".key", ".value", ".k_b_proj"))}
        assert set(sites) == set(expected) - of_cache, statistic
        for site, fields in sites.items():
            for field, array in fields.items():
                other = expected[site][field]
                limit = 0 if array.dtype == np.int64 else 1e-4 * abs(other).max()
                np.testing.assert_allclose(array, other, 0, limit, err_msg=f"{statistic} {site}")


@pytest.mark.parametrize(
    "kind", tiny_models.cases(NEWEST, {*NEWEST} - {"deepseek_v4", "glm_moe_dsa", "step3p7"})
)
def test_the_newest_families_are_run_pruned_and_compressed(kind, shrunk, current, tmp_path):
    assert vllm_calib.plan(shrunk(kind))["runner"]["name"] == "transformers"
    run = derived_checks.check_run(shrunk(kind), tmp_path)
    derived_checks.check_prune(shrunk(kind), run, tmp_path)
    out = derived_checks.check_compress(shrunk(kind), tmp_path)
    if kind != "deepseek_v4":  # which vLLM reads only under its published names
        has_more = kind in ("step3p7", "minimax_m3_vl")
        assert_loads(current, out, "w13", *["o_proj"] * has_more)


def test_deepseek_v4_is_read_as_it_is_published(shrunk, current, tmp_path):
    model = shrunk_models.as_deepseek_publishes(shrunk("deepseek_v4"), tmp_path / "model")
    run = derived_checks.check_run(model, tmp_path, model / "plain")
    record = vllm_calib.prune(run, tmp_path / "pruned", ratio=0.25, by="random")
    name, kept = "layers.0.ffn.gate.tid2eid", torch.tensor(record["layers"]["0"]["kept"])
    before, after = tensors_of(model)[name], kept[tensors_of(tmp_path / "pruned")[name]]
    assert torch.equal(after[torch.isin(before, kept)], before[torch.isin(before, kept)])
    assert all(len(set(row)) == len(row) for row in after.tolist())

    out = tmp_path / "w4a16"
    vllm_calib.compress(model, write_rows(tmp_path), out, scheme="w4a16", keep=12, by="random")
    assert "expert_dtype" not in json.loads((out / "config.json").read_text())
    assert_loads(current, out, "w13")
    (row,) = vllm_calib.compare(model, [model / "plain"], write_rows(tmp_path))["models"][1:]
    assert row["kl"] < 1e-6


def test_deepseek_v4_runs_in_16_bits_though_its_norms_stay_in_32(shrunk, tmp_path):
    def totals(dtype):
        given = shrunk("deepseek_v4"), write_rows(tmp_path), tmp_path / dtype
        run = vllm_calib.calibrate(*given, dtype=dtype, **ON_TRANSFORMERS)
        return [site["sums"].sum() for site in run.statistic("wanda-scalar-row").values()]

    rounded, exact = totals("bfloat16"), totals("float32")
    assert rounded != exact
    np.testing.assert_allclose(rounded, exact, 0.05)


def test_a_killed_run_resumes_to_the_same_record(shrunk, tmp_path):
    """GLM-5.2 hands its attention's index from one stage to the next."""
    words = "run", shrunk("glm_moe_dsa"), "--data", write_rows(tmp_path), "--stream-layers", 1
    assert command(*words, "--out", tmp_path / "whole") == 0
    words += "--out", tmp_path / "cut"
    kill = forked.on_write("os.remove", "hidden.0002.bin", 1, forked.kill)
    assert "Running it with Transformers" in forked.command(*words, before=kill).output
    (hidden,) = (tmp_path / "cut").glob("*/hidden.0003.bin")
    content = hidden.read_bytes()
    for damaged in content[:-8], content[:-100] + bytes([content[-100] ^ 1]) + content[-99:]:
        hidden.write_bytes(damaged)
        assert "hidden.0003.bin is damaged" in forked.command(*words, "--resume").output
    hidden.write_bytes(content)
    assert command(*words, "--resume") == 0
    assert_same_statistics(tmp_path / "cut", tmp_path / "whole", 0)


def test_compare_gives_the_plain_models_perplexity(shrunk, tmp_path):
    model, data = shrunk("step3p7"), write_rows(tmp_path)
    scores = vllm_calib.compare(model, [model], data, stream_layers=3)["models"]
    plain, rows = load(model), [torch.tensor(ids) for ids in ROWS if len(ids) > 1]
    with torch.no_grad():
        logits = torch.cat([plain(input_ids=ids[None]).logits[0, :-1] for ids in rows])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]))
    assert scores[0]["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "model.layers.2.self_attn.k_proj.weight",
            None,
            "no tensor for model.layers.2.self_attn.k",
        ),
        ("model.layers.1.block_sparse_moe.experts.5.w3.weight", None, "no tensor .*experts.5.w3"),
        ("model.layers.1.self_attn.extra.weight", torch.ones(3), "has .*extra.weight, for which"),
        ("model.layers.3.input_layernorm.weight", torch.ones(255), r"the shape \[255\]"),
    ],
)
def test_a_checkpoint_must_fill_the_model_exactly(name, change, cause, shrunk, tmp_path):
    model, tensors = tmp_path / "model", load_file(shrunk("phimoe") / "model.safetensors")
    model.mkdir()
    (model / "config.json").write_bytes((shrunk("phimoe") / "config.json").read_bytes())
    tensors = {key: x for key, x in (tensors | {name: change}).items() if x is not None}
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(CalibError, match=cause):
        calibrated(model, tmp_path / "run")


def test_state_that_streaming_would_lose_is_refused(tiny, tmp_path, monkeypatch):
    layer, memory = modeling_mixtral.MixtralDecoderLayer, {}
    forward = layer.forward

    def with_memory(self, hidden, *arguments, **keywords):
        earlier = memory.get(id(keywords["position_embeddings"]), (None, 0))[1]
        memory[id(keywords["position_embeddings"])] = keywords["position_embeddings"], hidden
        return forward(self, hidden + earlier, *arguments, **keywords)

    monkeypatch.setattr(layer, "forward", with_memory)
    with pytest.raises(CalibError, match="differs from its plain forward"):
        calibrated(tiny("mixtral"), tmp_path / "run", **ON_TRANSFORMERS)


def test_experts_that_compute_something_else_are_refused(tiny, tmp_path, monkeypatch):
    forward = modeling_mixtral.MixtralExperts.forward
    monkeypatch.setattr(modeling_mixtral.MixtralExperts, "forward", lambda *x: 1.01 * forward(*x))
    with pytest.raises(CalibError, match="computes more than"):
        calibrated(tiny("mixtral"), tmp_path / "run", **ON_TRANSFORMERS)


def test_a_router_that_depends_on_the_number_of_experts_is_not_pruned(
    shrunk, tmp_path, monkeypatch
):
    run = calibrated(shrunk("phimoe"), tmp_path / "run", PROMPTS)
    forward = modeling_phimoe.PhimoeTopKRouter.forward

    def scaled(self, hidden):
        logits, weights, chosen = forward(self, hidden)
        return logits, weights * logits.shape[-1], chosen

    monkeypatch.setattr(modeling_phimoe.PhimoeTopKRouter, "forward", scaled)
    with pytest.raises(CalibError, match="does not route its tokens as the original"):
        vllm_calib.prune(run, tmp_path / "pruned", ratio=0.25, by="random")


def test_a_prompt_whose_attention_cannot_fit_is_refused_from_the_config(tmp_path):
    from transformers import DeepseekV4Config

    DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"]).save_pretrained(tmp_path)
    assert vllm_calib.plan(tmp_path, memory=80, max_model_len=2048)["fits"] == "yes"
    with pytest.raises(CalibError, match="cut the prompts with --max-model-len 8192"):
        vllm_calib.plan(tmp_path, memory=80, max_model_len=16384)


def test_what_only_vllm_does_is_not_given_to_transformers(tiny, tmp_path):
    for options, cause in [
        ({"max_new_tokens": 2}, "generating needs vLLM"),
        ({"tensor_parallel_size": 2}, "only vLLM takes --tensor-parallel-size"),
    ]:
        with pytest.raises(CalibError, match=cause):
            vllm_calib.calibrate(
                tiny("llama"), write_rows(tmp_path), tmp_path / "run", **options | ON_TRANSFORMERS
            )


@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_vl"])
def test_a_dense_model_that_nobody_described_is_compressed(name, current, tmp_path, imports_done):
    changes = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}
    model = shrunk_models.save(name, tmp_path / "model", **(changes if "gemma" in name else {}))
    record = vllm_calib.compress(model, write_rows(tmp_path), tmp_path / "out", scheme="w4a16")
    assert set(record["layers"]["0"]) == {
        *("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
    }
    (row,) = vllm_calib.compare(model, [tmp_path / "out"], write_rows(tmp_path))["models"][1:]
    assert 0 < row["kl"] == pytest.approx(record["scores"]["kl"], rel=1e-3)  # on either runner
    assert_loads(current, tmp_path / "out", "qkv_proj")


def test_the_caches_scales_are_not_made_of_a_run_that_had_no_cache(tiny, tmp_path):
    run = calibrated(tiny("llama"), tmp_path / "run", **ON_TRANSFORMERS)
    with pytest.raises(CalibError, match="--run-with vllm"):
        vllm_calib.export("fp8", run, tmp_path / "out", kv_cache=True)
    with pytest.raises(CalibError, match="--run-with vllm"):
        vllm_calib.export("inc", run, tmp_path / "inc")
    vllm_calib.export("fp8", run, tmp_path / "out")


@pytest.mark.parametrize("scheme", ["w4a16", "q4_k"])
def test_a_derived_family_is_planned_from_its_config_alone(scheme):
    plan = vllm_calib.plan(
        ROOT / "benchmarks/deepseek-v4-flash-shape", scheme=scheme, memory=80, max_model_len=2048
    )
    (result,) = plan["results"]
    assert result["quantized_weights"] >= 3 * 256 * 3 * 4096 * 2048 and plan["doubt"]
