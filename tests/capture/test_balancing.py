"""Statistics stay with the logical expert while EPLB moves and copies it."""

from types import SimpleNamespace

import pytest

from helpers import traffic
from helpers.checkpoint_forms import as_fp8
from helpers.checks.rounded_checks import assert_near_unrounded
from helpers.checks.signal_checks import assert_signals, switches
from vllm_calib import save_run

pytestmark = pytest.mark.cpu

ENGINE = traffic.CRAMPED | {
    "tensor_parallel_size": 2,
    "enable_expert_parallel": True,
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 4, "window_size": 5, "step_interval": 5},
    "worker_cls": "helpers.workers.balancing_worker.BalancingWorker",
}


@pytest.fixture
def balanced(tmp_path, variables, monkeypatch):
    from vllm.config import parallel
    from vllm.platforms import current_platform

    class AnyDevice(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(current_platform, name)

    # vLLM's configuration allows EPLB on GPUs only.
    monkeypatch.setattr(parallel, "current_platform", AnyDevice(is_cuda_alike=lambda: True))
    variables(switches())

    def capture(model):
        with traffic.engine(model, **ENGINE) as llm:
            results = traffic.send(llm, traffic.short_batches())
            save_run(llm, tmp_path / "run")
            assert min(llm.collective_rpc("placements_used")) > 4
        return tmp_path / "run", traffic.oracle_trace(model, results)

    return capture


@pytest.mark.parametrize("name", ["qwen3_moe", "hunyuan_v1_moe"])
def test_rearranged_experts_equal_the_oracle(name, balanced, tiny):
    assert_signals(*balanced(tiny(name)))


def test_hunyuan_in_fp8_with_scalar_input_scales(balanced, tiny, tmp_path):
    assert_near_unrounded(*balanced(as_fp8(tiny("hunyuan_v1_moe"), tmp_path / "fp8", "static")))
