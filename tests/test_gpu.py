"""The real engine on a GPU, with torch.compile, CUDA graphs and async scheduling."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import oracle
import traffic
import upstream
from imatrix_files import read_gguf, relative_errors, worst_by_kind
from processes import run_traffic, vllm_calib, write_jsonl

pytestmark = pytest.mark.gpu

SHARING = ["--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 1 << 26]
ENGINE = traffic.CRAMPED | {"gpu_memory_utilization": 0.05}
PROBED = ENGINE | {"worker_cls": "probe_workers.GpuWorker"}
FLOAT32_MODELS = ["qwen3_moe", "qwen2_moe", "granitemoe", "llama"]
HAZARDS = {
    "padding",
    "one-token batch",
    "chunked prefill",
    "preemption",
    "early stop",
    "forwarded stop token",
    "graph replay",
}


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
        arguments = PROBED | {"dtype": "float32"}
        return launch(run or name, models[name], arguments, name, TRITON_F32_DEFAULT="ieee")

    def cached():
        futures["granitemoe"].result()
        return float32("granitemoe", "cached")

    def stock():
        same = ENGINE | bfloat16 | {"enable_prefix_caching": False, "moe_backend": "triton"}
        path = os.pathsep.join([str(upstream.unpacked()), os.environ["PYTHONPATH"]])
        return launch("stock", model, same, capture=False, PYTHONPATH=path)

    def eager():
        sequences = traffic.read_by_model(futures["graphs"].result()["results"])
        data = write_jsonl(folder / "ids.jsonl", [{"prompt_token_ids": s} for s in sequences])
        flags = ["--dtype", "bfloat16", "--enforce-eager", *SHARING]
        vllm_calib("run", model, "--data", data, "--out", folder / "eager", *flags)
        return folder / "eager"

    twins = ENGINE | bfloat16 | {"worker_cls": "probe_workers.TwinGpuWorker"}
    with ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) // 2)) as pool:
        futures = {name: pool.submit(float32, name) for name in FLOAT32_MODELS}
        futures["graphs"] = pool.submit(launch, "graphs", model, PROBED | bfloat16)
        futures["twins"] = pool.submit(launch, "twins", models["qwen2_moe"], twins)
        futures |= {job.__name__: pool.submit(job) for job in (stock, cached, eager)}
        yield futures


def statistics(run):
    return read_gguf(run["out"] / "calib.imatrix.gguf")


@pytest.mark.parametrize("name", [*FLOAT32_MODELS, "cached"])
def test_float32_graphs_equal_the_oracle(name, runs, tiny):
    run = runs[name].result()
    assert ("Directly load AOT compilation" in run["log"]) == (name == "cached")
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS
    model = tiny("granitemoe" if name == "cached" else name)
    expected = oracle.imatrix(model, traffic.read_by_model(run["results"]))
    print(f"worst relative error {oracle.assert_equal(statistics(run), expected):.1e}")


def test_bfloat16_counts_are_exact(runs):
    run = runs["graphs"].result()
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS
    assert {run["at_start"]["tokens"], *(site[3] for site in run["at_start"]["sites"])} == {0}
    tokens = sum(map(len, traffic.read_by_model(run["results"])))
    for name, (_, counts) in statistics(run).items():
        assert counts.sum() == tokens * (2 if "_exps" in name else 1), name


def test_bfloat16_kernels_equal_their_twins_inside_the_graphs(runs):
    run = runs["twins"].result()
    assert traffic.hazards_met(run["steps"], run["results"]) == HAZARDS
    equal_counts, errors = zip(*run["twins"].values(), strict=True)
    print(f"worst relative error {max(errors):.1e}")
    assert all(equal_counts)
    assert max(errors) < 1e-6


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
