"""Every statistic through the real engine, against the float64 oracle."""

import pytest

from helpers import traffic
from helpers.checks.plan_checks import assert_disk_as_planned, assert_memory_as_planned
from helpers.checks.signal_checks import SWITCHES, assert_signals, switches
from helpers.tiny_models import RECENT_DENSE, WITH_EXPERTS, cases
from vllm_calib import save_run

pytestmark = pytest.mark.cpu

ENGINE = traffic.CRAMPED | {"worker_cls": "helpers.workers.probe_workers.NanPaddingCpuWorker"}
SEEDS = {"hunyuan_v1_moe": [1]}
"""With seed 0, a token's second and third experts are 3e-7 apart, which float32 cannot decide."""


def capture(model, out, batches=None, **arguments):
    with traffic.engine(model, **ENGINE | arguments) as llm:
        assert traffic.counted(llm) == [0]
        results = traffic.send(llm, batches)
        save_run(llm, out)
        assert_memory_as_planned(llm, model, ENGINE | arguments)
        assert_disk_as_planned(out, model, ENGINE | arguments)
        assert (
            traffic.hazards_met(llm.collective_rpc("recorded_steps")[0], results) == traffic.HAZARDS
        )
    return results


@pytest.mark.parametrize("name", cases([*WITH_EXPERTS, "nemotron_latent", *RECENT_DENSE]))
def test_all_together(name, tiny, tmp_path, variables, pytestconfig):
    names = ["imatrix", "absmax", "input-covariance"] if name in RECENT_DENSE else SWITCHES
    variables(switches(*names))
    batches = traffic.batches() if pytestconfig.getoption("--slow") else traffic.short_batches()
    model = tiny(name, *SEEDS.get(name, ()))
    results = capture(model, tmp_path, batches, **traffic.NEEDS.get(name, {}))
    assert_signals(tmp_path, traffic.oracle_trace(model, results), names)


@pytest.fixture(scope="module")
def traces():
    return {}


@pytest.mark.parametrize("name", SWITCHES)
def test_each_alone(name, tiny, tmp_path, variables, traces):
    variables({SWITCHES[name]: 1})
    results = capture(tiny("qwen3_moe"), tmp_path)
    if str(results) not in traces:
        traces[str(results)] = traffic.oracle_trace(tiny("qwen3_moe"), results)
    assert_signals(tmp_path, traces[str(results)], [name])
