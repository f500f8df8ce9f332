"""The real engine on a GPU, with torch.compile, CUDA graphs and async scheduling."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import upstream
from helpers import traffic
from helpers.checks.signal_checks import SWITCHES, assert_signals, switches
from helpers.oracles import oracle, signal_oracle
from helpers.oracles.imatrix_files import read_gguf, relative_errors, worst_by_kind
from helpers.processes import run_traffic, vllm_calib, write_jsonl
from helpers.workers import hook_probe
from vllm_calib import open_run

pytestmark = pytest.mark.gpu

SHARING = ["--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 1 << 26]
ENGINE = traffic.CRAMPED | {"gpu_memory_utilization": 0.05}
PROBED = ENGINE | {"worker_cls": "helpers.workers.probe_workers.GpuWorker"}
FLOAT32_MODELS = {
    "qwen3_moe": SWITCHES,
    "qwen2_moe": SWITCHES,
    "granitemoe": SWITCHES,
    "grouped": SWITCHES,
    "glm4_moe": SWITCHES,
    "llama": ["imatrix", "absmax", "input-covariance"],
}
HAZARDS = traffic.HAZARDS | {"forwarded stop token", "graph replay"}
PROMPTS = [list(range(start, start + 3 + start % 50)) for start in range(3, 400, 37)]
IEEE = {"TRITON_F32_DEFAULT": "ieee"}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Futures of every engine's findings. Engines start slowly, so they run side by side."""
    folder = tmp_path_factory.mktemp("gpu")
    models = {name: tiny(name) for name in FLOAT32_MODELS}
    model, bfloat16 = models["qwen3_moe"], {"dtype": "bfloat16"}

    def launch(name, model, arguments, cache=None, **keywords):
        cache = folder / "cache" / (cache or name)
        return run_traffic(model, folder / name, arguments, VLLM_CACHE_ROOT=cache, **keywords)

    def float32(name, run=None):
        variables = switches(*FLOAT32_MODELS[name]) | IEEE
        if name == "qwen2_moe":  # written by the worker itself, while requests run
            variables |= {"VLLM_CALIB_OUTPUT_DIR": folder / name, "VLLM_CALIB_COMMIT_SECONDS": 0.1}
        arguments = PROBED | {"dtype": "float32"}
        return launch(run or name, models[name], arguments, name, capture=False, **variables)

    def cached():
        futures["granitemoe"].result()
        return float32("granitemoe", "cached")

    def forking():
        changed = {
            "dtype": "float32",
            "worker_cls": "helpers.workers.probe_workers.ForkingGpuWorker",
        }
        return launch("forking", model, ENGINE | changed, capture=False, **switches() | IEEE)

    def stock():
        same = ENGINE | bfloat16 | {"enable_prefix_caching": False, "moe_backend": "triton"}
        path = os.pathsep.join([str(upstream.unpacked()), os.environ["PYTHONPATH"]])
        return launch("stock", model, same, capture=False, PYTHONPATH=path)

    def command(name, sequences, *flags, **variables):
        data = write_jsonl(folder / f"{name}.jsonl", [{"prompt_token_ids": s} for s in sequences])
        vllm_calib(
            "run", model, "--data", data, "--out", folder / name, *flags, *SHARING, **variables
        )
        return folder / name

    def eager():
        sequences = traffic.read_by_model(futures["graphs"].result()["results"])
        return command("eager", sequences, "--dtype", "bfloat16", "--enforce-eager")

    def windows():
        flags = "--capture", "all", "--input-cov-down", "--input-cov-dense", "--input-cov-gib", 0.1
        sizes = "--max-new-tokens", 8, "--max-num-batched-tokens", 64, "--max-num-seqs", 8
        return command(
            "windows", PROMPTS, "--dtype", "float32", "--no-enforce-eager", *flags, *sizes, **IEEE
        )

    def hooks():
        arguments = PROBED | {
            "dtype": "float32",
            "worker_extension_cls": "helpers.workers.hook_probe.Listener",
        }
        return launch("hooks", models["qwen2_moe"], arguments, **hook_probe.SWITCHES | IEEE)

    def hooks_bfloat16():
        arguments = (
            PROBED | bfloat16 | {"worker_extension_cls": "helpers.workers.hook_probe.Listener"}
        )
        return launch("hooks_bfloat16", model, arguments, **hook_probe.SWITCHES)

    twins = ENGINE | bfloat16 | {"worker_cls": "helpers.workers.probe_workers.TwinGpuWorker"}
    with ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) - 2)) as pool:
        futures = {name: pool.submit(float32, name) for name in FLOAT32_MODELS}
        futures["graphs"] = pool.submit(launch, "graphs", model, PROBED | bfloat16, **switches())
        futures["twins"] = pool.submit(launch, "twins", models["qwen2_moe"], twins, **switches())
        jobs = stock, forking, windows, hooks, hooks_bfloat16, cached, eager
        futures |= {job.__name__: pool.submit(job) for job in jobs}
        yield futures


def statistics(run):
    return read_gguf(run["out"] / "calib.imatrix.gguf")


@pytest.mark.parametrize("name", [*FLOAT32_MODELS, "cached"])
def test_float32_graphs_equal_the_oracle(name, runs, tiny):
    run = runs[name].result()
    assert ("Directly load AOT compilation" in run["log"]) == (name == "cached")
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS
    model = tiny("granitemoe" if name == "cached" else name)
    names = FLOAT32_MODELS.get(name, SWITCHES)
    assert_signals(run["out"], traffic.oracle_trace(model, run["results"]), names)
    if name not in ("grouped", "glm4_moe"):
        expected = oracle.imatrix(model, traffic.read_by_model(run["results"]))
        print(f"worst relative error {oracle.assert_equal(statistics(run), expected):.1e}")


def test_the_side_stream_equals_the_oracle_outside_graphs(runs, tiny):
    run = runs["forking"].result()
    assert any(step["rows"] >= 8 and not step["graph"] for step in run["steps"])
    assert_signals(run["out"], traffic.oracle_trace(tiny("qwen3_moe"), run["results"]))


def test_covariance_windows_move_under_the_graphs(runs, tiny):
    out, reference = runs["windows"].result(), oracle.load(tiny("qwen3_moe"))
    assert open_run(out).manifest["settings"]["passes"] > 1
    sequences = [prompt + oracle.greedy(reference, prompt, 8, [2])[:-1] for prompt in PROMPTS]
    assert_signals(out, signal_oracle.trace(tiny("qwen3_moe"), sequences))


def test_callbacks_fire_on_every_step_of_a_compiled_engine(runs, tiny):
    run = runs["hooks"].result()
    assert run["log"].count("Steps run without CUDA graphs") == 1
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS - {
        "graph replay",
        "padding",
    }
    trace = traffic.oracle_trace(tiny("qwen2_moe"), run["results"])
    hook_probe.assert_heard(torch.load(run["out"] / "heard.pt"), trace)


def test_bfloat16_unweighted_outputs_add_up_to_the_fused_output(runs):
    heard = torch.load(runs["hooks_bfloat16"].result()["out"] / "heard.pt")
    assert heard["expert_out_unweighted.0.unweighted"].dtype == torch.bfloat16
    error = hook_probe.worst_recombination(heard, 2)
    print(f"worst relative error {error:.1e}")
    assert error < torch.finfo(torch.bfloat16).eps


def test_bfloat16_covariance_has_the_imatrix_on_its_diagonal(runs):
    run = open_run(runs["graphs"].result()["out"])
    imatrix = run.statistic("imatrix")
    for site, fields in run.statistic("input-covariance").items():
        diagonal = np.arange(1, imatrix[site]["sums"].shape[1] + 1).cumsum() - 1
        np.testing.assert_allclose(fields["sums"][:, diagonal], imatrix[site]["sums"], rtol=2e-5)


def test_bfloat16_counts_are_exact(runs):
    run = runs["graphs"].result()
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS
    assert run["at_start"] == [0]
    tokens = sum(map(len, traffic.read_by_model(run["results"])))
    for name, (_, counts) in statistics(run).items():
        assert counts.sum() == tokens * (2 if "_exps" in name else 1), name


def test_bfloat16_kernels_equal_their_twins_inside_the_graphs(runs):
    run = runs["twins"].result()
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS
    print("worst relative errors", run["twins"])
    assert len(run["twins"]) == 15
    for total, error in run["twins"].items():
        assert error <= (0 if total.endswith(("counts", "maxima")) else 1e-6), total


def test_bfloat16_graphs_agree_with_the_eager_command(runs):
    graphs = statistics(runs["graphs"].result())
    eager = read_gguf(runs["eager"].result() / "calib.imatrix.gguf")
    totals = [{name: counts.sum() for name, (_, counts) in s.items()} for s in (graphs, eager)]
    assert totals[0] == totals[1]
    # Compiled code rounds differently, which sends a few tokens in a hundred to another expert.
    worst = worst_by_kind(relative_errors(graphs, eager))
    print(worst)
    assert worst["dense"] < 0.01
    assert max(worst["expert input"], worst["expert down"]) < 0.05


def test_greedy_tokens_equal_stock(runs):
    stock, ours = runs["stock"].result(), runs["graphs"].result()
    assert stock["version"] == upstream.VERSION != ours["version"]
    assert ours["results"] == stock["results"]
