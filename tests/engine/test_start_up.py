"""Shortcuts that `run` takes to start sooner."""

import os

import pytest

from vllm_calib.engine import inspection


@pytest.fixture
def registry(monkeypatch):
    from vllm.model_executor.models import registry

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    return registry


@pytest.mark.cpu
def test_an_architecture_is_inspected_in_a_fork(registry):
    def inspect():
        from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM

        return registry._ModelInfo.from_model_cls(GraniteMoeForCausalLM)

    original = registry._run_in_subprocess
    with inspection.by_forking():
        assert registry._run_in_subprocess is not original
        assert registry._run_in_subprocess(os.getppid) == os.getpid()
        assert registry._run_in_subprocess(inspect) == inspect()
    assert registry._run_in_subprocess is original


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: os._exit(1)])
def test_a_fork_that_fails_leaves_the_inspection_to_vllm(fault):
    assert inspection._in_a_fork(lambda given: given, fault) is fault


def test_nothing_is_forked_for_a_user_who_wants_processes_spawned(registry, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    original = registry._run_in_subprocess
    with inspection.by_forking():
        assert registry._run_in_subprocess is original
