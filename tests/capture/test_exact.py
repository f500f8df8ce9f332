"""The real engine, in its own process, against the float64 oracle."""

import random
import shutil

import pytest

from helpers import traffic
from helpers.checks.plan_checks import assert_memory_as_planned
from helpers.checks.signal_checks import assert_signals, switches
from helpers.oracles import oracle
from helpers.oracles.imatrix_files import read_gguf
from helpers.processes import run_traffic, write_jsonl
from helpers.tiny_models import DENSE, VOCABULARY
from helpers.traffic import HAZARDS
from vllm_calib import CalibError, calibrate, save_run

pytestmark = pytest.mark.cpu


def assert_exact(model, results, out):
    expected = oracle.imatrix(model, traffic.read_by_model(results))
    worst = oracle.assert_equal(read_gguf(out / "calib.imatrix.gguf"), expected)
    print(f"worst relative error {worst:.1e}")


def capture_traffic(model, out, worker, signals=False, **arguments):
    """Check the traffic's statistics, and return the hazards that it met."""
    arguments |= traffic.CRAMPED | {"worker_cls": f"helpers.workers.probe_workers.{worker}"}
    with traffic.engine(model, **arguments) as llm:
        assert type(llm.llm_engine.engine_core).__name__ == "SyncMPClient"
        assert traffic.counted(llm) == [0]
        results = traffic.send(llm)
        save_run(llm, out)
        (steps,) = llm.collective_rpc("recorded_steps")
        assert_memory_as_planned(llm, model, arguments)
    assert_exact(model, results, out)
    if signals:
        assert_signals(out, traffic.oracle_trace(model, results))
    return traffic.hazards_met(steps, results)


@pytest.mark.parametrize("name", [*DENSE, "qwen2_moe"])
def test_sums_equal_the_oracle_under_every_hazard(name, tiny, tmp_path, capture_on):
    assert capture_traffic(tiny(name), tmp_path, "NanPaddingCpuWorker") == HAZARDS


def test_async_scheduling_does_not_count_a_stop_token(tiny, tmp_path, variables, async_on_cpu):
    variables(switches())
    met = capture_traffic(tiny("qwen3_moe"), tmp_path, "AsyncCpuWorker", signals=True)
    assert met == HAZARDS | {"forwarded stop token"}


def test_a_switch_is_part_of_the_compile_caches_key(variables):
    from vllm.envs import compile_factors

    def factors(value):
        variables({"VLLM_CALIB_CAPTURE_IMATRIX": value})
        return compile_factors()

    off, on, again = map(factors, (0, 1, 0))
    assert off == again != on


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
def test_compiled_and_cached_graphs_have_their_taps(tiny, tmp_path, pytestconfig, variables):
    model, slow = tiny("granitemoe"), pytestconfig.getoption("--slow")
    batches = traffic.batches if slow else traffic.short_batches
    arguments = traffic.CRAMPED | {
        "worker_cls": "helpers.workers.probe_workers.CpuWorker",
        # As capture sets them, so that the switch alone tells the runs apart.
        "enable_prefix_caching": False,
        "moe_backend": "triton",
    }
    variables({"VLLM_CACHE_ROOT": tmp_path / "cache"})
    with traffic.engine(model, **arguments, compilation_config={"mode": 0}) as llm:
        uncompiled = traffic.send(llm, batches())

    def compiled(name, from_cache, **more):
        given = arguments | {"compilation_config": {"mode": 3}, "traffic": batches.__name__}
        if not slow:
            more["TORCHINDUCTOR_VEC_ISA_OK"] = 0  # spares Inductor its probe for vector code
        run = run_traffic(model, tmp_path / name, given, VLLM_CALIB_CPU_FALLBACK=1, **more)
        assert ("Directly load AOT compilation" in run["log"]) == from_cache
        assert run["results"] == uncompiled
        return run

    compiled("off", False, capture=False)
    cold = compiled("cold", False, **switches())
    no_part_of_the_graph = {"VLLM_CALIB_OUTPUT_RESERVOIR_CAP": 5}
    warm = compiled("warm", True, **switches() | no_part_of_the_graph)
    for run in cold, warm:
        assert_exact(model, run["results"], run["out"])
        assert_signals(run["out"], traffic.oracle_trace(model, run["results"]))


def test_calibrate_covers_prompts_and_greedy_answers(tiny, tmp_path):
    from transformers import GenerationConfig

    model = tmp_path / "model"
    reference = oracle.load(tiny("qwen3_moe"))
    reference.generation_config = GenerationConfig(eos_token_id=traffic.STOP_TOKENS)
    reference.float().save_pretrained(model)
    rng = random.Random(1)
    prompts = [rng.choices(range(VOCABULARY), k=length) for length in (1, 9, 30, 17, 4, 60, 80)]
    data = write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": ids} for ids in prompts])

    run = calibrate(
        model, data, tmp_path / "run", max_new_tokens=12, chunk_size=3, max_model_len=64
    )

    reference = oracle.load(model)
    results = [
        {
            "prompt": p,
            "answer": oracle.greedy(reference, p, min(12, 64 - len(p)), traffic.STOP_TOKENS),
        }
        for p in (prompt[:63] for prompt in prompts)
    ]
    assert {len(result["answer"]) < 12 for result in results[:5]} == {True, False}
    assert run.tokens == sum(map(len, traffic.read_by_model(results)))
    assert run.manifest["data"]["truncated_rows"] == 1
    assert_exact(model, results, tmp_path / "run")


def test_a_layer_that_misses_its_tap_is_an_error(tiny, tmp_path, capture_on):
    site = "model.layers.1.self_attn.o_proj"
    with traffic.engine(tiny("llama"), worker_cls="helpers.workers.probe_workers.CpuWorker") as llm:
        with pytest.raises(CalibError, match="no tokens yet"):
            save_run(llm, tmp_path)
        llm.collective_rpc("remove_tap", args=(site,))
        llm.generate({"prompt_token_ids": [5, 6, 7]})
        with pytest.raises(CalibError, match=f"counted 0 rows at {site}"):
            save_run(llm, tmp_path)
    assert not list(tmp_path.glob("calib*"))


def test_a_nan_names_its_layer_and_chunk(tiny, tmp_path):
    broken = oracle.load(tiny("llama")).float()
    broken.model.embed_tokens.weight.data[9] = float("nan")
    broken.save_pretrained(tmp_path / "model")
    rows = [{"prompt_token_ids": ids} for ids in ([8, 9], [3, 4])]  # the first is sent last
    data = write_jsonl(tmp_path / "ids.jsonl", rows)
    with pytest.raises(CalibError, match=r"chunk 2: .*layers\.0\.self_attn\.qkv_proj holds NaN"):
        calibrate(tmp_path / "model", data, tmp_path / "run", chunk_size=1)
    assert [path.name for path in (tmp_path / "run").glob("calib*")] == ["calib.imatrix.ckpt"]


def test_with_capture_off_there_is_nothing_to_save(tiny, tmp_path):
    with traffic.engine(tiny("llama")) as llm:
        assert llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        with pytest.raises(CalibError, match="set VLLM_CALIB_CAPTURE_IMATRIX=1"):
            save_run(llm, tmp_path)
