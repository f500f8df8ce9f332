"""Every family through `compress`, and each result through vLLM's and Transformers' loaders."""

import json
import re
from types import SimpleNamespace

import pytest

import vllm_calib
from helpers import current_vllm, tiny_models
from helpers.checks.stream_checks import write_rows
from helpers.model_outputs import calibrated, command, loaded, tensors_of
from helpers.oracles.rounding import expand, expand_like, matrices_by_expert

pytestmark = pytest.mark.cpu

NAMES = [*tiny_models.MODELS, *tiny_models.RECENT_VARIANTS, "glm4_draft", "qwen3_5_draft"]
WITH_EXPERTS = {*NAMES} - {*tiny_models.DENSE, *tiny_models.RECENT_DENSE}
QUICK = {
    "w4a16": ["granitemoe", "qwen3_5_draft", "gemma4", "gpt_oss"],
    "nvfp4": ["deepseek_v3", "nemotron_h", "llama"],
    "fp8": ["qwen2_moe"],
    "w8a16": ["qwen2_moe"],
    "w4a16 --only experts": ["kimi_k25", "gemma4"],
    r"w4a16 --ignore layers\.1\..*experts": ["llama4"],
    "w4a16 --serve-gpus 2": ["granitemoe"],
    "fp8 --prune 0.25": ["qwen3_5_draft"],
}
assert all(name in NAMES for names in QUICK.values() for name in names)
assert all(name in WITH_EXPERTS for words in QUICK if " " in words for name in QUICK[words])


def expected_tensors(model, family, out, written):
    """Give the original's tensors, under the names and with the experts that a result must have."""
    pruning = out / "pruning.json"
    kept = json.loads(pruning.read_text())["layers"] if pruning.exists() else None
    tensors = {}
    for name, tensor in tensors_of(model).items():
        is_split = tensor.dim() == 3 and name not in written and not (kept and "mtp" in name)
        tensors |= dict(matrices_by_expert(name, tensor, family)) if is_split else {name: tensor}
    if kept is None:
        return tensors
    pruned = {}
    for name, tensor in tensors.items():
        layer = re.search(r"(?:model|backbone)\.layers\.(\d+)\.", name)
        if name.startswith("mtp.") or (layer and int(layer[1]) > max(map(int, kept))):
            continue  # a draft layer
        chosen = kept.get(layer and layer[1], {}).get("kept")
        if expert := re.search(r"experts\.(\d+)\.", name):
            if int(expert[1]) in chosen:
                pruned[name.replace(expert[0], f"experts.{chosen.index(int(expert[1]))}.")] = tensor
        elif tensor.shape != written[name].shape:  # a router's
            pruned[name] = tensor[:, chosen] if len(tensor) == 1 else tensor[chosen]
        else:
            pruned[name] = tensor
    return pruned


@pytest.fixture(scope="module")
def host(tiny):
    with loaded(
        tiny("qwen3_moe"), worker_extension_cls="helpers.workers.four_bit_worker.FourBit"
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def current():
    with current_vllm.loader("in_vllm") as vllm, current_vllm.loader("in_transformers") as other:
        yield SimpleNamespace(vllm=vllm, transformers=other)


def assert_loads_as_expanded(model, out, plain, host, current):
    """Each loader gives the expanded weights, or refuses, as the card says.

    Returns those modules.
    """
    ((wrong, quantized),) = host.collective_rpc("differences", args=(str(out), str(plain)))
    in_current = current.vllm(out, plain)
    assert wrong == in_current["wrong"] == []
    assert any("w13" in n for n in in_current["quantized"]) == any("w13" in n for n in quantized)

    stacked = expand_like(model, out, plain.with_name("stacked"))
    in_transformers, card = current.transformers(out, stacked), (out / "README.md").read_text()
    if "Transformers refuses it" in card:
        assert "not_for_transformers" in in_transformers["refusal"]
    else:
        assert in_transformers.get("distance", 1) < 1e-3, in_transformers
        assert re.search(r"It is for vLLM 0\.36.*, Transformers 5\.27\.", card)
    return quantized


@pytest.mark.parametrize("name", tiny_models.cases(NAMES, {*NAMES} - {"granitemoe", "mixtral"}))
def test_static_fp8_loads_as_expanded(name, wide, host, current, tmp_path):
    run, out = calibrated(wide(name), tmp_path / "run", capture="absmax"), tmp_path / "out"
    assert command("export", "fp8", run, "--out", out) == (name == "gpt_oss")
    if name != "gpt_oss":
        assert assert_loads_as_expanded(
            wide(name), out, expand(out, tmp_path / "plain"), host, current
        )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param(name, words, marks=[pytest.mark.slow] * (name not in QUICK[words]))
        for name in NAMES
        for words in QUICK
        if " " not in words or name in WITH_EXPERTS
    ],
)
def test_each_weight_lands_where_the_expanded_checkpoints_does(
    name, words, wide, host, current, tmp_path, capfd
):
    model, out, flags = wide(name), tmp_path / "out", ["--scheme", *words.split()]
    flags += "--out", out, "--method", "nearest", "--max-kl", "inf"
    status = command("compress", model, "--data", write_rows(tmp_path), *flags)
    assert (status, out.exists()) == ((1, False) if name == "gpt_oss" else (0, True))
    assert not (tmp_path / "out.partial").exists()
    capfd.readouterr()
    assert command("plan", model, "--json", *flags) == status
    if status:
        return
    planned = json.loads(capfd.readouterr().out)["result_bytes"]
    assert planned == pytest.approx((out / "model.safetensors").stat().st_size, rel=0.02)

    plain = expand(out, tmp_path / "plain")
    quantized = assert_loads_as_expanded(model, out, plain, host, current)
    assert any("w13" in name for name in quantized) == any(
        ".experts." in n for n in tensors_of(out)
    )
    assert any("o_proj" in name for name in quantized) == ("--only" not in flags)
    assert not any(word in n for n in quantized for word in ("lm_head", "router", ".gate.", "vis"))

    after = tensors_of(plain)
    before = expected_tensors(model, name, out, after)
    assert before.keys() == after.keys()
    for key in before:
        assert (before[key] - after[key]).norm() <= 0.15 * before[key].norm(), key


def test_a_mix_of_bits_fills_its_size_and_loads(wide, host, current, tmp_path):
    model, data, out = wide("qwen3_moe"), write_rows(tmp_path), tmp_path / "out"
    with pytest.raises(vllm_calib.CalibError, match=r"1MB cannot be reached: the least is 2.\d+MB"):
        vllm_calib.compress(model, data, out, scheme="mixed", size="1MB")
    sizes = {"2.7": {"2", "3"}, "4.55": {"8"}, "8": {"16"}}
    given = {"scheme": "mixed,w4a16", "size": [f"{size}MB" for size in sizes], "max_kl": 9}
    records = vllm_calib.compress(model, data, out, **given)
    for size, bits in sizes.items():
        record, folder = records[f"mixed-{size}mb"], out / f"mixed-{size}mb"
        assert 0.98 <= (folder / "model.safetensors").stat().st_size / float(size) / 1e6 <= 1
        assert bits <= record["other_bits"].keys() and not record["unfit_modules"]
        plain = expand(folder, tmp_path / size / "plain")
        if "3" in bits:
            assert current.vllm(folder, plain)["wrong"] == []
            assert "not_for_transformers" in current.transformers(folder, plain)["refusal"]
            assert "Stock vLLM 0.21.0 refuses it: it has no kernels" in " ".join(record["loaders"])
            (row,) = vllm_calib.compare(plain, [folder], data)["models"][1:]
            assert row["kl"] < 1e-6
        else:
            assert_loads_as_expanded(model, folder, plain, host, current)
        again = {"scheme": "mixed", "size": "20MB", "tensor_type": str(folder / "compression.json")}
        assert vllm_calib.plan(model, **again)["results"][0]["other_bits"] == record["other_bits"]
    least, middle, most, plain = (record["scores"]["kl"] for record in records.values())
    assert most < middle < 0.75 * plain and plain < least
