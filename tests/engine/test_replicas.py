"""Engines on a local Ray, and the loss of one."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from helpers import forked
from helpers.checks.half_checks import assert_halves, before_the_cut, noting_the_cut
from helpers.checks.signal_checks import assert_signals
from helpers.checks.trace_checks import FLAGS, assert_same_run, read_rows, trace_of, write_prompts
from helpers.processes import run
from helpers.replicas import QUICK, kill_a_replica
from vllm_calib import CalibError
from vllm_calib.engine.cluster import _resources


@pytest.mark.cpu
def test_two_replicas_with_one_killed_equal_one_device(chat_model, tmp_path, variables):
    """So many prompts that the lost work is redone before the run is cut in halves."""
    model, data = chat_model(True), write_prompts(tmp_path / "prompts.jsonl", 72)
    words = "run", model, "--data", data, *FLAGS
    assert forked.command(*words, "--out", tmp_path / "one").status == 0

    def after_a_commit():
        """At the second logit file after it, so that the replica has uncommitted answers."""
        forked.on_write("os.rename", ".npz", 2, kill_a_replica)()

    variables(QUICK)
    cut = tmp_path / "cut.json"
    found = forked.command(
        *words,
        *("--out", tmp_path / "two", "--replicas", 2, "--imatrix-checkpoint-every-chunks", 2),
        before=noting_the_cut(cut, forked.on_write("os.rename", ".ckpt", 1, after_a_commit)),
    )
    assert found.status == 0, found.output
    assert "was lost (its process ended). 1 go on" in found.output
    assert "2 passes" in found.output
    rows = read_rows(tmp_path / "two" / "calib.jsonl")
    trace = trace_of(model, rows, True)
    assert_signals(tmp_path / "two", trace)
    assert_halves(tmp_path / "two", trace, before_the_cut(cut, trace))
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.cpu
@pytest.mark.slow
def test_a_cluster_of_tensor_parallel_replicas_resumes_a_run(chat_model, tmp_path):
    """Their engines have processes of their own, which must end with the run."""
    model, data = chat_model(True), write_prompts(tmp_path / "prompts.jsonl", 30)
    words = "run", model, "--data", data, "--out", tmp_path / "run", "--resume", *FLAGS
    dying = forked.on_write("os.rename", "manifest.json", 2, forked.kill)
    assert forked.command(*words, before=dying).status == -signal.SIGKILL

    start = "import ray, sys; print(ray.init(include_dashboard=False)['gcs_address'], flush=True)"
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", f"{start}; sys.stdin.read()"], **pipes) as head:
        address = head.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:")
        cluster = "--replicas", 2, "--ray-address", address, "-tp", 2
        found = forked.command(*words, *cluster, seconds=900)  # four ranks may share one core
        assert found.status == 0, found.output
        time.sleep(15)
        assert not [p for p in psutil.Process(head.pid).children(True) if "VLLM" in p.name()]
    rows = read_rows(tmp_path / "run" / "calib.jsonl")
    assert_signals(tmp_path / "run", trace_of(model, rows, True))


LOCAL_RAY = """
import os
del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], os.environ["RAY_USAGE_STATS_ENABLED"]
import ray
from ray._common.usage.usage_lib import usage_stats_enabled
from vllm_calib.engine.cluster import _connected

def init_if_private(init=ray.init, **keywords):
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER and not usage_stats_enabled()
    return init(**keywords)

ray.init = init_if_private
with _connected(None):
    print("nodes:", *(node["NodeManagerAddress"] for node in ray.nodes()))
"""


@pytest.mark.cpu
def test_a_local_ray_is_on_loopback_though_the_caller_imported_it_first():
    assert "nodes: 127.0.0.1\n" in run(sys.executable, "-c", LOCAL_RAY).stdout


def test_a_cluster_without_room_is_refused():
    nodes = [
        {"Alive": alive, "Resources": {"GPU": n}} for n, alive in [(3, True), (3, True), (8, False)]
    ]
    assert _resources(nodes, 2, 2)["num_gpus"] == 2
    with pytest.raises(CalibError, match="room for 2 of the 3 replicas: each needs 2 GPUs"):
        _resources(nodes, 3, 2)
