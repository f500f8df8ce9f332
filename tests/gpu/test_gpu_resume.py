"""Kill and resume on a GPU, with CUDA graphs, async scheduling and seeded sampling."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.checks.signal_checks import assert_signals
from helpers.checks.trace_checks import FLAGS, assert_same_run, read_rows, trace_of, write_prompts
from helpers.processes import run
from vllm_calib.store.layout import Layout
from vllm_calib.store.unfinished import last_good_checkpoint

pytestmark = pytest.mark.gpu

COMMAND = """
import sys
from helpers import forked
forked.on_write("os.rename", "manifest.json", int(sys.argv[1]), forked.kill)()
sys.exit(forked.cli.main(sys.argv[2:]))
"""
ENGINE = [
    *("--dtype", "float32", "--input-cov-gib", 0.03, "--gpu-memory-utilization", 0.05),
    *(
        "--kv-cache-memory-bytes",
        1 << 24,
        "-cc",
        '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}',
    ),
]


def test_a_resumed_run_equals_an_unbroken_one_and_the_oracle(chat_model, tmp_path):
    model, data = chat_model(True), write_prompts(tmp_path / "prompts.jsonl", 24)

    def command(name, fatal_commit=0):
        words = "run", model, "--data", data, "--out", tmp_path / name, "--resume", *FLAGS, *ENGINE
        script = sys.executable, "-c", COMMAND, fatal_commit
        return run(*script, *words, check=not fatal_commit, TRITON_F32_DEFAULT="ieee")

    with ThreadPoolExecutor() as pool:
        unbroken = pool.submit(command, "unbroken")
        # The third checkpoint is at half the prompts, where the running ones have ended.
        killed = command("resumed", fatal_commit=3)
        assert killed.returncode == -signal.SIGKILL, killed.stdout
        _, progress = last_good_checkpoint(Layout(tmp_path / "resumed"))
        assert any(request.answer for request in progress.open.values())
        assert "2 passes" in command("resumed").stdout
        unbroken.result()
    rows = read_rows(tmp_path / "resumed" / "calib.jsonl")
    assert_signals(tmp_path / "resumed", trace_of(model, rows, True))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
