"""Several workers on the CPU, each in its own process, against the oracle of one device."""

import itertools
import os
import random
import signal

import pytest

from helpers import forked, traffic
from helpers.checks.plan_checks import assert_memory_as_planned
from helpers.checks.signal_checks import SWITCHES, assert_signals, switches
from helpers.checks.trace_checks import FLAGS, assert_same_run, read_rows, trace_of, write_prompts
from helpers.oracles import signal_oracle
from helpers.processes import write_jsonl
from helpers.tiny_models import VOCABULARY
from vllm_calib import calibrate, open_run, save_run
from vllm_calib.passes.run.layer_groups import plan_layer_groups
from vllm_calib.store.layout import Layout
from vllm_calib.store.unfinished import last_good_checkpoint

pytestmark = pytest.mark.cpu

TP, PP, DP = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "data"))
EP = {"enable_expert_parallel": True}
PADDING = {"worker_cls": "helpers.workers.probe_workers.NanPaddingCpuWorker"}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("mixtral", TP, id="TP past the KV heads"),
        pytest.param("gpt_oss", TP, id="TP with biases"),
        pytest.param("qwen3_moe", PP, id="PP"),
        pytest.param("qwen3_5_moe", TP | EP, id="TP+EP"),
        pytest.param("deepseek_v3", TP | PP | EP, id="TP+PP+EP"),
    ],
)
def test_your_own_engine(name, layout, tiny, tmp_path, variables):
    variables(switches())
    arguments = traffic.CRAMPED | traffic.NEEDS.get(name, {}) | PADDING | layout
    with traffic.engine(tiny(name), **arguments) as llm:
        results = traffic.send(llm, traffic.short_batches())
        save_run(llm, tmp_path)
        assert_memory_as_planned(llm, tiny(name), arguments)
        steps, *others = llm.collective_rpc("recorded_steps")
    assert others
    assert traffic.hazards_met(steps, results) == traffic.HAZARDS
    assert_signals(tmp_path, traffic.oracle_trace(tiny(name), results))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("glm4_moe", DP | EP, id="DP+EP"),
        pytest.param("qwen2_moe", DP, id="DP with sharded experts"),
        pytest.param("deepseek_v2", DP | TP | EP, id="DP+TP+EP, sequence-parallel"),
        pytest.param("llama", DP, id="DP of a dense model"),
    ],
)
def test_data_parallel_engines(name, layout, tiny, tmp_path, variables):
    """The long prompt leaves one engine idle, while its experts work for the other."""
    variables(switches() | dict.fromkeys(SWITCHES.values(), 0))
    rng = random.Random(2)
    prompts = [rng.choices(range(VOCABULARY), k=n) for n in (3, 90, 1, 17, 8, 30, 5, 2, 11)]
    rows = [{"prompt_token_ids": ids, "domain": traffic.domain(ids)} for ids in prompts]
    data = write_jsonl(tmp_path / "ids.jsonl", rows)
    sizes = {"max_new_tokens": 5, "chunk_size": 4, "input_cov_gib": 0.05}

    run = calibrate(
        tiny(name), data, tmp_path, capture="all", **sizes, **traffic.CRAMPED | PADDING | layout
    )

    answers = (row["answer_token_ids"] for row in read_rows(tmp_path / "calib.jsonl"))
    read = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
    trace = signal_oracle.trace(tiny(name), read, [row["domain"] for row in rows])
    assert_signals(tmp_path, trace, run.manifest["statistics"])
    assert len(run.manifest["statistics"]) == (3 if name == "llama" else len(SWITCHES))


def test_windows_fit_every_worker_and_cover_each_layer_once():
    rng = random.Random(0)
    for _ in range(200):
        rooms, sites = [], []
        for stage in range(rng.randint(1, 3)):
            names = [[f"{stage}.{n}.a", f"{stage}.{n}.b"] for n in range(rng.randrange(6))]
            sites += names
            for _ in range(rng.randint(1, 3)):
                rooms.append((rng.randint(9, 30), [(pair, rng.randrange(10)) for pair in names]))
        states = {"done": [], "begun": [], "left": []}
        for pair in sites:
            states[rng.choice(list(states))] += pair
        groups = plan_layer_groups(rooms, states["begun"], states["done"])
        planned = [site for group in groups for site in group]
        assert sorted(planned) == sorted(states["begun"] + states["left"])
        assert not states["begun"] or set(groups[0]) <= set(states["begun"])
        for group, (room, layers) in itertools.product(groups, rooms):
            assert sum(size for pair, size in layers if pair[0] in group) <= room


def test_a_run_resumes_on_other_layouts(chat_model, tmp_path):
    model, data = chat_model(True), write_prompts(tmp_path / "prompts.jsonl", 15)

    def command(name, *layout, fatal_commit=0, end=forked.kill, status=-signal.SIGKILL):
        words = "run", model, "--data", data, "--out", tmp_path / name, "--resume", *FLAGS, *layout
        dying = forked.on_write("os.rename", "manifest.json", fatal_commit, end)
        found = forked.command(*words, "--input-cov-down", before=dying)
        assert found.status == (status if fatal_commit else 0), found.output

    def progress():
        return last_good_checkpoint(Layout(tmp_path / "moved"))[1]

    command("unbroken", "--input-cov-gib", 1)
    command("moved", "-tp", 2, fatal_commit=2)
    assert any(request.answer for request in progress().open.values())
    ctrl_c = {"end": lambda: os.killpg(0, signal.SIGINT), "status": 130}
    commit = open_run(Layout(tmp_path / "moved").checkpoint).manifest["commit"]
    command("moved", "-dp", 2, "--enable-expert-parallel", fatal_commit=1, **ctrl_c)
    assert open_run(Layout(tmp_path / "moved").checkpoint).manifest["commit"] == commit + 2
    command("moved", "-tp", 2, "--input-cov-gib", 0.003, fatal_commit=5)
    assert progress().pass_number == 2
    command("moved", "-pp", 2, "--input-cov-gib", 0.01)

    rows = read_rows(tmp_path / "moved" / "calib.jsonl")
    assert_signals(tmp_path / "moved", trace_of(model, rows, True))
    assert_same_run(tmp_path / "moved", tmp_path / "unbroken")
