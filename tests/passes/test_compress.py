"""`compress` against the float64 model's own inputs, and its results in other programs."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vllm_calib
from helpers import forked, tiny_models
from helpers.checkpoint_forms import as_fp8
from helpers.checks.fp8_checks import correlation
from helpers.logprobs import HELD_OUT, PROMPTS, transformers_logprobs, vllm_logprobs
from helpers.model_outputs import DOMAINS, calibrated, command, loaded, tensors_of
from helpers.oracles import oracle, signal_oracle
from helpers.oracles.rounding import expand, expand_like, expanded_tensors, gptq
from helpers.processes import TESTS, write_jsonl
from helpers.quantized_forms import as_4_bit
from vllm_calib.quantization.memory import BATCH_BYTES

pytestmark = pytest.mark.cpu
FOUR_BIT = "helpers.workers.four_bit_worker.FourBit"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [{"prompt_token_ids": p, "domain": d} for p, d in zip(PROMPTS, DOMAINS, strict=True)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "ids.jsonl", rows)


@pytest.fixture(scope="module")
def results(wide, data, tmp_path_factory):
    def make(name, scheme):
        out = tmp_path_factory.mktemp(scheme) / "out"
        assert (
            command("compress", wide(name), "--data", data, "--scheme", scheme, "--out", out) == 0
        )
        return out

    return cache(make)


def record_of(folder):
    return json.loads((folder / "compression.json").read_text())


def assert_same_weights(one, other, share=0.999):
    """The order of a sum can move a weight that lies between two levels."""
    one, other = expanded_tensors(one), expanded_tensors(other)
    assert one.keys() == other.keys()
    same = sum(int(torch.isclose(one[k].float(), other[k].float(), 1e-5, 0).sum()) for k in one)
    assert same >= share * sum(tensor.numel() for tensor in one.values())


@pytest.mark.parametrize(
    ("scheme", "bits"), [("w4a16", 4.25), ("w8a16", 8.25), ("nvfp4", 4.5), ("fp8", 8.15)]
)
def test_each_matrix_is_solved_on_its_own_inputs(scheme, bits, results, wide):
    model, out = wide("qwen3_moe"), results("qwen3_moe", scheme)
    trace, record = signal_oracle.trace(model, PROMPTS, DOMAINS), record_of(out)
    before, after, stored = tensors_of(model), expanded_tensors(out), tensors_of(out)
    layer, block = trace.moe["model.layers.2.mlp.experts"], "model.layers.2.mlp.experts"
    attention, experts = "model.layers.2.self_attn", range(16)
    cases = {
        "self_attn.qkv_proj": [
            (f"{attention}.{n}_proj", trace.linear[f"{attention}.qkv_proj"]) for n in "qkv"
        ],
        "experts.gate_up_proj": [
            (f"{block}.{e}.{n}_proj", layer.x[(layer.ids == e).any(1)])
            for e in experts
            for n in ("gate", "up")
        ],
        "experts.down_proj": [
            (f"{block}.{e}.down_proj", layer.mid[layer.ids == e]) for e in experts
        ],
    }
    for module, matrices in cases.items():
        loss, size, agreed = 0, 0, []
        for name, x in matrices:
            weight, rounded = (t[f"{name}.weight"].double().numpy() for t in (before, after))
            loss, size = (
                loss + ((x @ (weight - rounded).T) ** 2).sum(),
                size + ((x @ weight.T) ** 2).sum(),
            )
            scales = stored[f"{name}.weight_scale"].double() / stored.get(
                f"{name}.weight_global_scale", 1
            )
            scales = scales.repeat_interleave(x.shape[1] // scales.shape[1], 1).numpy()
            if len(x) > 30:
                kind = {"w4a16": "int4", "w8a16": "int8", "nvfp4": "e2m1", "fp8": "e4m3"}[scheme]
                firsts = x[::60] if "qkv" in module else x[:0]  # together, a quarter of all
                followed = x.T @ x + 15 * firsts.T @ firsts
                expected = gptq(weight, followed, len(x), scales, kind)
                agreed.append(np.isclose(expected, rounded, 1e-5).mean())
            if scheme == "nvfp4":
                largest = max(abs(x).max(initial=0) for _, x in matrices)
                assert float(stored[f"{name}.input_global_scale"]) == pytest.approx(
                    448 * 6 / largest, 1e-4
                )
        told = record["layers"]["2"][module]
        assert told["error"] == pytest.approx((loss / size) ** 0.5, rel=1e-3)
        assert told["error"] < 0.95 * told["nearest_error"] and np.median(agreed) > 0.99
    counts = np.concatenate(
        [np.bincount(each.ids.ravel(), minlength=16) for each in trace.moe.values()]
    )
    assert record["fallbacks"]["experts without tokens"] == (counts == 0).sum()
    assert record["fallbacks"]["experts with few tokens"] == ((counts > 0) & (counts < 256)).sum()
    assert record["bits_a_weight"] == pytest.approx(bits, abs=0.03)
    for name in "lm_head.weight", "model.layers.2.mlp.gate.weight":
        assert torch.equal(stored[name], before[name])


@pytest.mark.parametrize("name", ["gemma4", "nemotron_latent", "llama4"])
def test_other_kinds_of_experts_get_their_own_intermediates(name, results, wide):
    model, out = wide(name), results(name, "fp8")
    site, layer = next(iter(signal_oracle.trace(model, PROMPTS, DOMAINS).moe.items()))
    index = site.split("layers.")[1].split(".")[0]
    stack = next(
        m
        for n, m in oracle.decoder(oracle.load(model)).layers[int(index)].named_modules()
        if n.endswith("experts")
    )
    after, loss, size = expanded_tensors(out), 0, 0
    for expert, weight in enumerate(stack.down_proj.detach().numpy()):
        (rounded,) = (
            t for k, t in after.items() if f"layers.{index}." in k and f"experts.{expert}.down" in k
        )
        weight, x = weight.T if name == "llama4" else weight, layer.mid[layer.ids == expert]
        loss, size = (
            loss + ((x @ (weight - rounded.numpy()).T) ** 2).sum(),
            size + ((x @ weight.T) ** 2).sum(),
        )
    told = record_of(out)["layers"][index]["experts.down_proj"]
    assert told["error"] == pytest.approx((loss / size) ** 0.5, rel=1e-3)


@pytest.mark.parametrize(("name", "scheme"), [("granitemoe", "w4a16"), ("qwen3_moe", "nvfp4")])
def test_the_cpu_engine_serves_4_bits_as_the_expanded_weights(
    name, scheme, results, wide, tmp_path
):
    out = results(name, scheme)
    model = oracle.load(expand_like(wide(name), out, tmp_path / "plain"))
    with loaded(out) as llm:
        np.testing.assert_allclose(vllm_logprobs(llm), transformers_logprobs(model), atol=1e-3)


def test_the_cpu_engine_serves_fp8(results, tmp_path):
    out = results("qwen3_moe", "fp8")
    with loaded(out) as llm:
        assert correlation(vllm_logprobs(llm), expand(out, tmp_path / "fp8")) > 0.97


def test_compare_scores_it_as_the_expanded_weights(results, wide, tmp_path):
    outs = [results("qwen3_moe", scheme) for scheme in ("w4a16", "nvfp4a16")]
    found = vllm_calib.compare(wide("qwen3_moe"), outs, [{"prompt_token_ids": HELD_OUT}])
    for out, row in zip(outs, found["models"][1:], strict=True):
        logprobs = transformers_logprobs(oracle.load(expand(out, tmp_path / out.parent.name)))
        loss = -logprobs[range(len(HELD_OUT) - 1), HELD_OUT[1:]].mean()
        assert row["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)


def test_killed_it_leaves_no_model_and_goes_on(results, wide, data, tmp_path):
    out = tmp_path / "out"
    words = "compress", wide("qwen3_moe"), "--data", data, "--out", out, "--stream-layers", 1
    words += "--scheme", "w4a16", "--max-num-batched-tokens", 100
    killed = forked.command(*words, before=forked.on_write("open", "state.tmp", 2, forked.kill))
    assert killed.status == -9 and not out.exists()
    assert "add --resume" in forked.command(*words).output
    assert "--group-size was None" in forked.command(*words, "--resume", "--group-size", 64).output
    at_the_end = forked.on_write("open", "README.md", 1, forked.kill)
    assert "Resuming after layer 0" in forked.command(*words, "--resume", before=at_the_end).output
    assert not out.exists()
    done = forked.command(*words, "--resume")
    assert done.status == 0 and "4.25 bits a weight" in done.output
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same_weights(out, results("qwen3_moe", "w4a16"))
    assert {path.stat().st_mode for path in out.iterdir()} == {data.stat().st_mode}


@pytest.mark.parametrize(
    ("fixture", "flags"),
    [
        ("draft-v1", "--scheme fp8"),
        ("draft-v1-granite", "--scheme w4a16 --prune 0.3"),
        ("draft-v2", "--scheme w8a16,fp8"),
        ("draft-v2-mixed", "--scheme mixed --size 27KB"),
        ("draft-v3", "--scheme mixed --size 27KB"),
    ],
)
def test_a_stored_draft_resumes_and_keeps_its_finished_layer(fixture, flags, tmp_path):
    given = shutil.copytree(TESTS / "fixtures" / fixture, tmp_path / "given")
    model = TESTS / "fixtures" / (fixture if "v1" in fixture else "draft-v1") / "model"
    layers = (given / "out.partial/model").rglob("*.safetensors")
    finished = {path.parent.name: load_file(path) for path in layers}
    words = "compress", model, "--data", given / "ids.jsonl", *flags.split()
    assert command(*words, "--out", given / "out", "--resume") == 0
    for scheme, tensors in finished.items():
        out = given / "out" if scheme == "model" else given / "out" / scheme
        written, numbered = tensors_of(out), {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
        for name, tensor in tensors.items():
            name = ".".join(numbered.get(word, word) for word in name.split("."))
            assert torch.equal(written[name].float(), tensor.float()), name
        with loaded(model, worker_extension_cls=FOUR_BIT, max_model_len=64) as llm:
            plain = expand(out, tmp_path / f"plain-{scheme}")
            ((wrong, quantized),) = llm.collective_rpc("differences", args=(str(out), str(plain)))
        assert quantized and not wrong

    if fixture == "draft-v1-granite":
        # It began when counts went in fours, and attention of this width was spared.
        assert json.loads((out / "config.json").read_text())["num_local_experts"] == 44
        assert [len(layer) for layer in record_of(out)["layers"].values()] == [2, 4]
    elif "mixed" in flags:
        layers = {"mlp.down_proj": [0, 1], "mlp.gate_up_proj": [0]}
        assert record_of(out)["other_bits"] == {"8": layers}
        down, up = (written[f"model.layers.1.mlp.{n}_proj.weight_packed"] for n in ("down", "up"))
        assert (down.nbytes, up.nbytes) == (32 * 32, 32 * 32 // 2)
    elif fixture == "draft-v1":
        assert command(*words, "--out", tmp_path / "whole") == 0
        later = [expanded_tensors(folder) for folder in (out, tmp_path / "whole")]
        names = [name for name in later[0] if "layers.0." not in name]
        assert (
            np.mean([torch.isclose(*(x[n] for x in later)).float().mean() for n in names]) > 0.999
        )


def test_with_pruning_it_is_as_two_commands(wide, data, tmp_path):
    model, given = wide("deepseek_v3"), ("--data", data, "--scheme", "w4a16", "--only", "experts")
    run = calibrated(model, tmp_path / "run")
    assert command("prune", run, "--ratio", 0.25, "--out", tmp_path / "pruned") == 0
    assert command("compress", tmp_path / "pruned", *given, "--out", tmp_path / "two") == 0
    assert command("compress", model, *given, "--prune", 0.25, "--out", tmp_path / "one") == 0
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1)
    one, two = (
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("one", "two")
    )
    assert one == two and one["n_routed_experts"] == 12
    assert (
        command("compress", model, "--data", data, "--prune", 0.25, "--out", tmp_path / "only") == 0
    )
    assert_same_weights(tmp_path / "only", tmp_path / "pruned", 1)
    assert (tmp_path / "only/calib.imatrix.gguf").exists()


def test_pruning_and_rounding_share_one_reading_of_the_data(tiny, tmp_path):
    class Shuffled:
        """As a streamed dataset, which may give other rows each time."""

        features, readings = None, 0

        def __iter__(self):
            self.readings += 1
            return ({"prompt_token_ids": ids} for ids in PROMPTS[self.readings - 1 :])

    rows, out = Shuffled(), tmp_path / "out"
    record = vllm_calib.compress(tiny("qwen3_moe"), rows, out, scheme="fp8", prune=0.25)
    assert rows.readings == 1
    assert record["pruning"]["tokens"] == record["data"]["tokens"] == sum(map(len, PROMPTS))


def test_pruning_and_rounding_keep_one_time_through_kills(chat_model, tmp_path):
    model, out = shutil.copytree(chat_model(False), tmp_path / "model"), tmp_path / "out"
    template = model / "chat_template.jinja"
    template.write_text("w{{ strftime_now('%M%S') | int % 500 }} " + template.read_text())
    chats = [{"messages": [{"role": "user", "content": f"w{n} w{n + 9} w8"}]} for n in range(9, 99)]
    words = "compress", model, "--data", write_jsonl(tmp_path / "chats.jsonl", chats), "--out", out
    words += "--scheme", "fp8", "--prune", 0.25, "--stream-layers", 1, "--resume"
    for stage in 1, 2:  # before the first stage is stored, and after
        dying = forked.on_write("open", "state.tmp", stage, forked.kill)
        assert forked.command(*words, before=dying).status == -9
    pruning = vllm_calib.open_run(tmp_path / "out.partial/run").manifest["data"]
    rounding = json.loads((tmp_path / "out.partial/state.json").read_text())["facts"]["data"]
    assert pruning["template_time"] == rounding["template_time"] is not None
    done = forked.command(*words)
    assert done.status == 0 and "Resuming after layer 0" in done.output


@pytest.mark.parametrize(
    "form", ["int4", "gptq", "block", *tiny_models.cases(["awq", "modelopt"], ["awq", "modelopt"])]
)
def test_a_quantized_source_is_as_its_expansion(form, wide, data, tmp_path, monkeypatch):
    model = (as_fp8 if form == "block" else as_4_bit)(wide("qwen3_moe"), tmp_path / "model", form)
    for source, out, room in (model, "one", 1), (model / "plain", "two", 1 << 29):
        monkeypatch.setitem(BATCH_BYTES, False, room)  # an expert at a time, or all together
        vllm_calib.compress(source, data, tmp_path / out, scheme="nvfp4a16", method="nearest")
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1)


def test_what_is_spared_and_what_fits(tiny, data, tmp_path):
    """This model's experts are 96 wide, and its dense block 288."""
    model, out = tiny("qwen3_moe"), tmp_path / "out"
    spared = ["k_proj", r"layers\.1\.mlp\.experts\.3\.up"]
    record = vllm_calib.compress(model, data, out, scheme="w4a16", ignore=spared)
    assert (record["group_size"], record["unfit_modules"]) == (32, [])
    assert record["spared_modules"] == [
        "experts.down_proj",
        "experts.gate_up_proj",
        "self_attn.qkv_proj",
    ]
    assert record["file_bytes"] == (out / "model.safetensors").stat().st_size
    assert (record["tensor_parallel_sizes"], record["with_expert_parallel"]) == ([1], [1])
    assert {index: sorted(layer) for index, layer in record["layers"].items()} == {
        "0": ["mlp.down_proj", "mlp.gate_up_proj", "self_attn.o_proj"],
        "1": ["self_attn.o_proj"],
        "2": ["experts.down_proj", "experts.gate_up_proj", "self_attn.o_proj"],
    }
    with loaded(model, worker_extension_cls=FOUR_BIT) as llm:
        plain = expand(out, tmp_path / "plain")
        ((wrong, quantized),) = llm.collective_rpc("differences", args=(str(out), str(plain)))
    assert (wrong, len(quantized)) == ([], 7)


def test_refusals_leave_nothing(tiny, wide, data, tmp_path, capfd):
    broken = shutil.copytree(wide("qwen3_moe"), tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    weights["model.layers.1.mlp.experts.3.up_proj.weight"][2, 2] = torch.nan
    save_file(weights, broken / "model.safetensors")
    moe, int4 = tiny("qwen3_moe"), ("--scheme", "w4a16")
    for model, words, cause in [
        (moe, (), "give --scheme, --prune or both"),
        (moe, ("--prune", 0.5, "--only", "experts"), "need --scheme"),
        (moe, (*int4, "--group-size", 100), "takes 128, 64, 32, not 100"),
        (moe, (*int4, "--group-size", 128), "96 inputs and 256 outputs, as w4a16 in groups of 128"),
        (moe, (*int4, "--ignore", "("), "no regular expression"),
        (moe, (*int4, "--ignore", "k_prj"), "matches no matrix"),
        (moe, (*int4, "--prune", 0.95), "the router needs 2"),
        (moe, (*int4, "-tp", 2), "runs on one device"),
        (moe, (*int4, "--load-format", "dummy"), "does not take --load-format"),
        (tiny("llama"), (*int4, "--only", "experts"), "is left to quantize"),
        (tiny("llama"), ("--prune", 0.5), "has no experts"),
        (broken, int4, "layers.1.mlp.experts.w13_weight holds NaN"),
    ]:
        assert command("compress", model, "--data", data, "--out", tmp_path / "out", *words) == 1
        assert cause in capfd.readouterr().err
        assert list(tmp_path.iterdir()) == [broken]
    broken.rename(tmp_path / "out.partial")
    assert command("compress", moe, "--data", data, "--out", tmp_path / "out", *int4) == 1
    assert (tmp_path / "out.partial/config.json").exists()


@pytest.mark.parametrize("limit", ["SMALL_LAYER_BYTES", "SMALL_RESULT_BYTES"])
def test_a_large_result_keeps_a_file_for_each_layer(
    limit, results, wide, data, tmp_path, monkeypatch
):
    small = results("qwen3_moe", "fp8")
    monkeypatch.setattr(f"vllm_calib.writers.shards.{limit}", 1)
    vllm_calib.compress(wide("qwen3_moe"), data, tmp_path / "out", scheme="fp8")
    counts = [len(list(out.glob("*.safetensors"))) for out in (tmp_path / "out", small)]
    assert counts == [4, 1]
    assert_same_weights(tmp_path / "out", small, 1)
