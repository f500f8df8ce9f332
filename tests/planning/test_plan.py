"""plan, and run's check. test_signals and test_layouts hold its sizes against live engines."""

import json
import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest

from helpers import forked
from helpers.logprobs import PROMPTS
from helpers.model_outputs import calibrated, command
from helpers.processes import ROOT, run, write_jsonl
from vllm_calib import CalibError, calibrate, open_run
from vllm_calib.config.settings import Settings
from vllm_calib.engine.compiling import unless_it_pays
from vllm_calib.engine.flags import parse_engine_flags
from vllm_calib.engine.launch import Launch
from vllm_calib.engine.stages import streamed_launch
from vllm_calib.models.shape import Shape
from vllm_calib.planning.compression import INPUT_RANGES
from vllm_calib.planning.memory import Worker
from vllm_calib.planning.scoring import smaller_share, stages_for_scoring
from vllm_calib.planning.setup import Device, Setup
from vllm_calib.planning.stages import choose, for_solving
from vllm_calib.system import gpus

GIB = 1 << 30
QWEN = ROOT / "benchmarks" / "qwen3-30b-a3b-shape"
DEEPSEEK = QWEN.with_name("deepseek-v3-shape")


@pytest.fixture
def plan(capfd, monkeypatch, imports_done):
    monkeypatch.setattr("vllm_calib.cli.command.prepare_for_engines", lambda: None)

    def plan(*words):
        capfd.readouterr()
        status = command("plan", *words, "--json")
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, error=err, **json.loads(out or "{}"))

    return plan


def test_it_needs_only_the_config_and_imports_neither_vllm_nor_torch(tmp_path):
    config = shutil.copy(QWEN / "config.json", tmp_path / "any.json")
    words = "-X", "importtime", "-m", "vllm_calib", "plan", config, "--memory", "80GB", "-tp", 2
    output = run(sys.executable, *words).stdout
    assert not re.search(r"\| +(torch|vllm)$", output, re.MULTILINE)
    # 30.5 billion parameters of two bytes, on two cards.
    assert re.search(r"Weights +28\.[45] GiB", output)
    assert "Passes over the data: 1" in output and "It fits." in output


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("--memory 48", "it needs 5", "--tensor-parallel-size 2"),
        ("--memory 8", "it needs 5", "--pipeline-parallel-size"),
        ("--memory 80 --gpu-memory-utilization 0.5", "it needs", "--gpu-memory-utilization 0.95"),
        ("--memory 80 --capture all --output-reservoir-cap 2048", "needs", "-cap 256"),
        ("--memory 80 --capture input-covariance --input-cov-gib 40", "are spare", "-gib 0"),
        ("--memory 80 --capture input-covariance --input-cov-gib 1", "one layer", "-gib 0"),
        ("--memory 80 --max-model-len 262144", "it needs", "--max-model-len 131072"),
        ("--memory 80 --kv-cache-memory-bytes 1M", "one request of 4,096", "--kv-cache-memory"),
    ],
)
def test_each_flag_that_it_names_makes_the_run_fit(flags, cause, remedy, plan):
    flags += " --stream-layers off"
    found = plan(QWEN, *flags.split())
    assert (found.status, found.fits) == (1, "no")
    assert cause in found.error and remedy in found.error
    for named in found.remedies:
        assert plan(QWEN, *flags.split(), *shlex.split(named)).fits == "yes", named


def test_a_model_that_does_not_fit_is_streamed(plan, tmp_path):
    assert plan(QWEN, "--memory", 80).streaming is None
    found = plan(DEEPSEEK, "--memory", 80)
    assert (found.status, found.fits, found.workers) == (0, "yes", 1)
    assert found.streaming["hidden_states"] == 2**20 * 7168 * 2
    assert found.peak_disk > 2 * found.streaming["hidden_states"]
    assert found.weights + found.working + found.kv_cache < found.budget < 74 * GIB
    bounds = found.streaming["bounds"]
    assert (bounds[0], bounds[-1], sorted(set(bounds))) == (0, 61, bounds)

    assert plan(QWEN, "--memory", 80, "--stream-layers", 20).streaming["bounds"] == [0, 20, 40, 48]
    assert plan(QWEN, "--memory", 80, "--stream-layers", 2).streaming["kept"] == "on the device"
    assert plan(QWEN, "--memory", 12, "--tokens", 10**12).streaming["kept"] == "on disk"
    for words, cause in [
        ([QWEN, "--memory", 12, "--tokens", 10**12, "--out", tmp_path], "its files take up to"),
        ([QWEN, "--memory", 24, "--stream-layers", 30], "a stage needs"),
        ([QWEN, "--memory", 24, "--max-new-tokens", 9], "it needs"),
        ([DEEPSEEK, "--memory", 8], "a stage needs"),
    ]:
        found = plan(*words)
        assert found.status == 1 and cause in found.error, words


@pytest.mark.parametrize(
    ("gib", "given", "step", "fits"),
    [
        (80, {}, None, True),
        (24, {}, 2048, True),
        (24, {"max_num_batched_tokens": 8192}, 8192, False),
        (16, {}, None, False),
    ],
)
def test_compress_takes_smaller_steps_where_a_layer_needs_the_room(
    gib, given, step, fits, tmp_path
):
    shape = Shape(json.loads((DEEPSEEK / "config.json").read_text()))
    setup = Setup(shape, INPUT_RANGES, given, Device("card", gib * GIB, gib * GIB))
    streamed = for_solving(setup, "auto", tokens=1000)
    launch, _ = streamed_launch(Launch("model", given, INPUT_RANGES), streamed, tmp_path)
    assert launch.arguments.get("max_num_batched_tokens") == step
    assert (streamed.memory.fault is None) == fits
    # The experts' solver gets their own 10.5 GiB, and not the little that a dense layer frees.
    assert streamed.solver_room > 10.5 * GIB


@pytest.mark.parametrize(
    ("card", "gib", "tokens", "step"),
    [
        (80, 70, 1 << 20, 32768),
        (80, 24, 1 << 20, 32768),
        (80, 70, 1 << 16, None),
        (24, 23, 1 << 20, None),
    ],
)
def test_compress_takes_larger_steps_where_the_host_would_lag(card, gib, tokens, step, tmp_path):
    shape = Shape(json.loads((QWEN / "config.json").read_text()))
    given = {"gpu_memory_utilization": gib / card, "max_model_len": 4096}
    setup = Setup(shape, INPUT_RANGES, given, Device("card", card * GIB, card * GIB))
    streamed = for_solving(setup, "auto", tokens)
    launch, _ = streamed_launch(Launch("model", given, INPUT_RANGES), streamed, tmp_path)
    assert launch.arguments.get("max_num_batched_tokens") == step and not streamed.memory.fault


@pytest.mark.parametrize(("gib", "layers"), [(24, 12), (32, 16), (7.5, 1)])
def test_transformers_stages_leave_room_on_a_gpu(gib, layers):
    """With 16 of these layers, the check took 25.3 GiB. A small card need not have the room."""
    shape = Shape(json.loads((QWEN / "config.json").read_text()))
    given = {"gpu_memory_utilization": gib / 80, "max_model_len": 2048, "run_with": "transformers"}
    setup = Setup(shape, Settings(()), given, Device("card", 80 * GIB, 80 * GIB))
    streamed = choose(setup, "auto", False, 1 << 15)
    assert streamed.bounds == list(range(0, 49, layers)) and not streamed.memory.fault


@pytest.mark.parametrize(
    ("layers", "gib", "way"),
    [(3, 24, "quantized"), (61, 24, "quantized"), (61, 40, "expanded"), (3, 40, "whole")],
)
def test_a_4_bit_result_is_scored_in_a_way_that_fits(layers, gib, way):
    """Three such layers take 25 GiB while they load, and one alone is 21 GiB when expanded."""
    config = json.loads((DEEPSEEK / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "first_k_dense_replace": 0}
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    given = {"gpu_memory_utilization": gib / 80, "max_num_batched_tokens": 2048}
    given |= {"max_num_seqs": 128, "max_model_len": 4096, "enforce_eager": True}
    setup = Setup(Shape(config), Settings(()), given, Device("card", 80 * GIB, 80 * GIB))
    streamed = stages_for_scoring(setup, "auto", 1 << 15)
    assert way == (
        "whole" if not streamed else "expanded" if streamed.quantization else "quantized"
    )
    assert not (streamed and streamed.memory.fault)


def test_scoring_with_a_fixed_cache_takes_a_share_smaller_than_a_layer():
    """vLLM then ignores the share."""
    config = json.loads((DEEPSEEK / "config.json").read_text()) | {"num_hidden_layers": 5}
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    given = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": GIB}
    setup = Setup(Shape(config), Settings(()), given, Device("card", 80 * GIB, 80 * GIB))
    assert stages_for_scoring(setup, "auto", 1 << 15) is None


@pytest.mark.parametrize(("step", "sequences", "measured"), [(2048, 1024, 4.5), (4096, 128, 3.0)])
def test_working_memory_counts_what_latent_attention_expands(step, sequences, measured):
    """On an H200, vLLM's trial step took so many GiB beside the weights, to the nearest half."""
    shape = Shape(json.loads((DEEPSEEK / "config.json").read_text()))
    given = {"max_num_batched_tokens": step, "max_num_seqs": sequences}
    given |= {"max_model_len": 4096, "enforce_eager": True}
    setup = Setup(shape, Settings(()), given, Device("card", 140 * GIB, 140 * GIB))
    assert measured <= Worker(setup, 0).working() / GIB < 1.25 * measured


@pytest.mark.parametrize(("gib", "is_smaller"), [(16, True), (24, True), (80, False)])
def test_scoring_asks_vllm_for_no_more_than_is_free(gib, is_smaller):
    """The check's own process holds 1.4 GiB, and the engine takes 0.6 before it looks."""
    shape, card = Shape(json.loads((QWEN / "config.json").read_text())), gib * GIB
    share = smaller_share(Setup(shape, Settings(()), {}, Device("card", card, card - 1.4 * GIB)))
    assert bool(share) == is_smaller
    assert 0.75 * gib < share.get("gpu_memory_utilization", 0.92) * gib < gib - 2


def test_fp8_is_expanded_on_a_card_that_lacks_it(plan, monkeypatch):
    for capability in (8, 0), (9, 0):
        cards = [gpus.Gpu("card", capability, 80 * GIB, 80 * GIB)]
        monkeypatch.setattr(gpus, "visible", lambda cards=cards: cards)
        assert plan(DEEPSEEK).streaming["expanded"] == (capability == (8, 0))


def test_deepseek_v4_is_refused_on_vllm(plan, tmp_path):
    config = json.loads((DEEPSEEK / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"architectures": ["DeepseekV4ForCausalLM"]})
    )
    flags = "--capture", "reap-scores", "--stream-layers", 1, "--run-with", "vllm"
    found = plan(tmp_path, "--memory", 80, *flags)
    assert found.status == 1 and "clamps its experts' activations" in found.error


def test_a_busy_card_and_too_few_cards(plan, monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda: [gpus.Gpu("H200", (9, 0), 140 * GIB, 90 * GIB)])
    found = plan(QWEN, "--stream-layers", "off")
    assert (found.fits, found.remedies) == ("no", ["--gpu-memory-utilization 0.63"])
    found = plan(QWEN, "--gpu-memory-utilization", 0.5, "-tp", 2)
    assert (found.status, found.cause) == (0, "it takes 2 GPUs, and this machine has 1")


def test_a_guess_refuses_nothing(plan, tmp_path):
    config = json.loads((QWEN / "config.json").read_text())
    for change in {"architectures": ["Other"]}, {"quantization_config": {"quant_method": "awq"}}:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        found = plan(
            tmp_path, "--memory", 8, "--capture", "routing-stats", "--stream-layers", "off"
        )
        assert (found.status, found.fits, bool(found.doubt)) == (0, "maybe", True)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("{", [], "cannot read"),
        ("[]", [], "no JSON object"),
        ("{}", [], "has no hidden_size"),
        ({"num_experts": "many"}, [], "num_experts = 'many', which is no size"),
        ({"num_experts": 0}, ["--capture", "reap-scores"], "needs a mixture of experts"),
        ({}, ["-tp", 3], "32 attention heads do not divide among 3"),
        ({}, ["-pp", 0], "must be at least 1"),
        ({}, ["--gpu-memory-utilization", 92], "at most 1"),
    ],
)
def test_bad_input(text, flags, cause, plan, tmp_path):
    if isinstance(text, dict):
        text = json.dumps(json.loads((QWEN / "config.json").read_text()) | text)
    (tmp_path / "config.json").write_text(text)
    found = plan(tmp_path, *flags)
    assert found.status == 1 and cause in found.error


def test_buffers_grow_only_into_memory_that_nothing_needs(plan):
    def covariance(memory, *flags):
        words = "--memory", memory, "--capture", "input-covariance", "--max-layer", 11, *flags
        found = plan(QWEN, *words)
        assert (found.fits, found.passes) == ("yes", 1)
        return found.statistics["input-covariance"]["memory"] / GIB

    assert covariance(140) == pytest.approx(15.77, abs=0.01)
    assert covariance(140, "--input-cov-gib", 14) == 14
    crowded = "--input-cov-gib", 16, "--max-model-len", 400_000
    assert covariance(50, *crowded) == pytest.approx(13.51, abs=0.01)


@pytest.mark.cpu
def test_the_passes_and_the_disk_are_those_of_the_run(plan, tiny, tmp_path):
    flags = "--capture", "all", "--input-cov-gib", 0.006, "--max-model-len", 61
    flags += "--stream-layers", "off"
    found = plan(tiny("qwen2_moe"), *flags, "--block-outputs-subset-size", len(PROMPTS))
    options = {"capture": "all", "input_cov_gib": 0.006, "max_model_len": 61}
    out = calibrated(tiny("qwen2_moe"), tmp_path / "run", stream_layers="off", **options)
    assert found.passes == open_run(out).manifest["settings"]["passes"] == 3
    # The plan has covariance.pt in float32, as all but the shortest runs write it.
    files = [*out.rglob("*"), out / "sidecars" / "covariance.pt"]
    assert found.disk == pytest.approx(sum(file.stat().st_size for file in files), rel=0.02)


@pytest.mark.cpu
def test_run_refuses_before_it_loads(imports_done, tmp_path):
    huge = {"num_hidden_layers": 480}
    data = write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": [3, 4]}])
    words = "run", QWEN, "--data", data, "--load-format", "dummy", "--capture", "routing-stats"
    words += "--stream-layers", "off"
    ended = forked.command(*words, "--out", tmp_path / "a", "--hf-overrides", json.dumps(huge))
    assert (ended.status, "Loading" in ended.output) == (1, False)
    assert re.search(
        r"does not fit: it needs 1\.\d TiB.* It would with .*--max-layer", ended.output
    )

    options = {
        "stream_layers": "off",
        "load_format": "dummy",
        "output_reservoir_cap": 10**7,
        "capture": "all",
    }
    with pytest.raises(CalibError, match=r"files take up to .* --out on a larger disk"):
        calibrate(QWEN, data, tmp_path / "b", **options)


def test_only_a_short_job_skips_compiling(imports_done):
    def is_eager(flags="", prompts=512, tokens=1 << 20, new_tokens=0):
        given = parse_engine_flags(flags.split())
        return bool(unless_it_pays(given, prompts, tokens, new_tokens).get("enforce_eager"))

    assert is_eager() and is_eager("--dtype half", new_tokens=64)
    assert not is_eager(tokens=10**8) and not is_eager(new_tokens=1024)
    assert not is_eager("--max-num-seqs 8", new_tokens=64)
    assert not any(map(is_eager, ["--no-enforce-eager", "-O2", "-cc.mode=3"]))


def test_sizes_that_the_config_leaves_to_their_defaults(plan, tmp_path):
    """Gemma 3 4B names few. Its language model has 3.88 billion parameters."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert plan(tmp_path, "--memory", 80).weights == pytest.approx(2 * 3.88e9, rel=0.002)
