"""The real command, stopped in every way, and resumed."""

import os
import resource
import shlex
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy

from helpers.checks.half_checks import assert_halves, before_the_cut, noting_the_cut
from helpers.checks.signal_checks import SWITCHES, assert_signals
from helpers.checks.trace_checks import FLAGS, assert_same_run, read_rows, trace_of, write_prompts
from helpers.forked import command, kill, on_write
from helpers.processes import TESTS, write_jsonl
from vllm_calib import open_run
from vllm_calib.store.layout import Layout
from vllm_calib.store.unfinished import last_good_checkpoint

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def words(chat_model, tmp_path_factory):
    data = write_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl", 24)
    return lambda out, *more: ("run", chat_model(True), "--data", data, "--out", out, *FLAGS, *more)


@pytest.fixture(scope="module")
def unbroken(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert command(*words(out)).status == 0
    return out


@pytest.fixture(scope="module")
def stopped(words, tmp_path_factory):
    """A run that Ctrl-C has stopped, which reaches the whole process group."""
    out = tmp_path_factory.mktemp("stopped")
    interrupt = on_write("os.rename", "manifest.json", 3, lambda: os.killpg(0, signal.SIGINT))
    result = command(*words(out), before=interrupt)
    assert result.status == 130
    assert shlex.join(["vllm-calib", *map(str, words(out)), "--resume"]) in result.output
    assert open_run(Layout(out).checkpoint).manifest["commit"] == 3  # one more after the signal
    return out


@pytest.fixture
def copy(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_the_unbroken_run_equals_the_oracle(unbroken, chat_model):
    rows = read_rows(unbroken / "calib.jsonl")
    assert {row["_complete"] for row in rows} == {True, False}
    assert open_run(unbroken).manifest["settings"]["passes"] == 2
    assert_signals(unbroken, trace_of(chat_model(True), rows, True))


def test_a_kill_inside_each_kind_of_write(words, unbroken, chat_model, tmp_path, tmp_path_factory):
    halfway, cut = set(), tmp_path_factory.mktemp("half") / "cut.json"
    for point in [
        ("os.rename", ".imatrix.ckpt", 1),  # before any checkpoint
        ("open", "progress.1.msgpack", 1),
        ("os.rename", ".npz", 2),
        ("os.rename", "manifest.json", 2),
        ("os.remove", ".safetensors", 3),  # of an old commit
        ("open", "calib.jsonl.tmp", 7),
        ("open", "layers.2.mlp.experts.gate_up_proj.10.safetensors", 1),  # in the second pass
        ("os.rename", "calib.stats", 1),
        ("open", "covariance.pt", 1),
        ("os.rename", "calib.imatrix.dat", 1),
    ]:
        (tmp_path / "calib.imatrix.dat").unlink(missing_ok=True)  # it races the sidecars
        before = noting_the_cut(cut, on_write(*point, kill))
        result = command(*words(tmp_path, "--resume"), before=before)
        assert result.status == -signal.SIGKILL, point
        if (layout := Layout(tmp_path)).checkpoint.exists():
            _, progress = last_good_checkpoint(layout)
            for request in progress.open.values() if progress else ():
                halfway.add("answer" if request.answer else "prompt" if request.captured else "")
            with layout.traces_draft.open("a") if progress else open(os.devnull, "w") as file:  # noqa: PTH123
                file.write('{"messages": [{"ro')
    assert "answer" in halfway
    for _ in range(2):  # the second finds nothing to do
        assert command(*words(tmp_path, "--resume")).status == 0
    shutil.rmtree(tmp_path / "calib.unfinished.1")  # from before the first checkpoint
    assert_same_run(tmp_path, unbroken)
    trace = trace_of(chat_model(True), read_rows(tmp_path / "calib.jsonl"), True)
    assert_halves(tmp_path, trace, before_the_cut(cut, trace))


def test_a_full_disk_and_then_a_damaged_checkpoint(words, unbroken, copy):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))

    result = command(*words(copy, "--resume"), before=on_write("open", ".5.safetensors", 1, fill))
    assert result.status == 1
    assert f"cannot write {copy}/calib.imatrix.ckpt: File too large" in result.output
    assert "--resume" in result.output
    assert not list(copy.glob("*.ckpt/*.5.*"))

    (copy / "calib.imatrix.ckpt/absmax.4.safetensors").write_bytes(b"rot")
    result = command(*words(copy, "--resume", "--chunk-size", 7, "--input-cov-gib", 0.02))
    assert "absmax.4.safetensors is damaged" in result.output
    assert "Going back to the checkpoint before it" in result.output
    assert result.status == 0
    assert_same_run(copy, unbroken)


def test_what_has_changed_is_refused_by_name(words, copy, chat_model, tmp_path):
    def refusal(*changes, model=None):
        given = list(words(copy, "--resume", *changes))
        given[1] = model or given[1]
        result = command(*given)
        assert result.status == 1
        assert "Loading" not in result.output
        return result.output

    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert "--temperature was 0.8, and is now 0.7" in refusal("--temperature", 0.7)
    assert "--capture was imatrix,reap" in refusal("--capture", "imatrix")
    assert "--dtype was float32" in refusal("--dtype", "bfloat16")
    assert "the data" in refusal("--data", write_prompts(tmp_path / "more.jsonl", 25))
    other = shutil.copytree(chat_model(True), tmp_path / "model")
    weights = safetensors.numpy.load_file(other / "model.safetensors")
    safetensors.numpy.save_file({k: -w for k, w in weights.items()}, other / "model.safetensors")
    assert "the model's weights changed" in refusal(model=other)
    (copy / "calib.imatrix.gguf").touch()
    assert "calib.imatrix.gguf already exists" in refusal()
    (copy / "calib.imatrix.gguf").unlink()
    with Layout(copy).locked():
        assert "another run is writing" in refusal()
    assert before == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    lines = (copy / "calib.jsonl.tmp").read_text().splitlines(keepends=True)
    (copy / "calib.jsonl.tmp").write_text("".join(["}" + lines[0][1:], *lines[1:]]))
    assert "calib.jsonl.tmp:1 is damaged" in refusal()


def test_without_resume_it_starts_over_and_keeps_the_old_files(words, copy, stopped):
    result = command(*words(copy, "--max-prompts", 2))
    assert (result.status, len(read_rows(copy / "calib.jsonl"))) == (0, 2)
    for path in stopped.rglob("[!.]*.*"):
        if path.is_file():
            moved = copy / "calib.unfinished.1" / path.relative_to(stopped)
            assert moved.read_bytes() == path.read_bytes()


def test_a_nan_leaves_a_finite_checkpoint_that_can_be_exported(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = safetensors.numpy.load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][9] = np.nan
    safetensors.numpy.save_file(weights, model / "model.safetensors")
    rows = [{"prompt_token_ids": ids} for ids in ([8, 9], [3, 4], [5, 6, 7], [3])]  # 1, 2, 0, 3
    data, layout = write_jsonl(tmp_path / "ids.jsonl", rows), Layout(tmp_path / "run")
    result = command("run", model, "--data", data, "--out", layout.folder, "--chunk-size", 1)
    assert "chunk 3: imatrix at model.layers.0.self_attn.qkv_proj holds NaN" in result.output
    run, progress = last_good_checkpoint(layout)
    assert (result.status, run.tokens, progress.ended) == (1, 5, 2)
    assert all(np.isfinite(fields["sums"]).all() for fields in run.statistic("imatrix").values())
    assert command("export", "imatrix", layout.checkpoint, "--out", tmp_path / "a.gguf").status == 0


def test_async_scheduling_resumes_exactly(words, unbroken, tmp_path, async_on_cpu):
    given = words(
        tmp_path, "--resume", "--worker-cls", "helpers.workers.probe_workers.AsyncCpuWorker"
    )
    term = on_write("os.rename", "manifest.json", 2, lambda: os.killpg(0, signal.SIGTERM))
    assert command(*given, before=term).status == 130
    assert command(*given).status == 0
    assert_same_run(tmp_path, unbroken)


def test_an_engine_in_the_driver_s_process(words, unbroken, copy, variables):
    variables({"VLLM_ENABLE_V1_MULTIPROCESSING": 0})
    assert command(*words(copy, "--resume")).status == 0
    assert_same_run(copy, unbroken)


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    fixture = shutil.copytree(TESTS / "fixtures" / "checkpoint-v1", tmp_path / "fixture")
    model, out = fixture / "model", fixture / "run"
    flags = shlex.split((fixture / "flags.txt").read_text())
    result = command(
        "run", model, "--data", fixture / "prompts.jsonl", "--out", out, *flags, "--resume"
    )
    assert (result.status, "Resuming after" in result.output) == (0, True)
    begun_with = [name for name in SWITCHES if name != "expert-pairs"]
    assert_signals(out, trace_of(model, read_rows(out / "calib.jsonl"), False), begun_with)
