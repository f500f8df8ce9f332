"""The halves of runs that only read, against the oracle. Those that generate are in test_resume."""

import json
import shutil
import signal

import numpy as np
import pytest

from helpers.checks.half_checks import assert_halves, picked
from helpers.checks.signal_checks import assert_signals
from helpers.checks.trace_checks import read_rows
from helpers.forked import command, kill, on_write
from helpers.oracles import signal_oracle
from helpers.processes import TESTS
from helpers.replicas import QUICK, kill_a_replica
from vllm_calib import CalibError, open_run
from vllm_calib.data.spool import in_order
from vllm_calib.store.halves import both_halves, first_half
from vllm_calib.store.layout import Layout
from vllm_calib.store.unfinished import last_good_checkpoint

MODEL = TESTS / "fixtures" / "checkpoint-v1" / "model"
VERSION_2 = TESTS / "fixtures" / "checkpoint-v2"
DATA = VERSION_2 / "ids.jsonl"
EVERYTHING = ["--capture", "all", "--input-cov-dense", "--input-cov-gib", 0.001]
EVERYTHING += ["--stream-layers", "off"]


def words(out, *more):
    return "run", MODEL, "--data", DATA, "--out", out, "--resume", *more


@pytest.fixture(scope="module")
def check(imports_done):
    rows = read_rows(DATA)
    trace = signal_oracle.trace(MODEL, *([row[key] for row in rows] for key in rows[0]))

    def check(out):
        manifest = open_run(out).manifest
        assert (manifest["format_version"], manifest["half"]["interleaved"]) == (1, True)
        assert_signals(out, trace, manifest["statistics"])
        assert_halves(out, trace, np.isin(trace.request, picked(len(rows))))

    return check


@pytest.mark.parametrize("count", [2, 3, 1001])
def test_the_first_half_has_one_of_each_two_neighbours(count):
    order = [number for number, _ in in_order(range(count), count, True)]
    assert order == picked(count) + sorted(set(range(count)) - set(picked(count)))


@pytest.mark.parametrize("period", [2, 3, 4])
def test_data_that_takes_turns_is_shared_evenly(period):
    first = np.array([number for number, _ in in_order(range(6000), 6000, True)][:3000])
    np.testing.assert_allclose(np.bincount(first % period), 3000 / period, rtol=0.06)


@pytest.mark.cpu
def test_kills_around_the_middle_and_two_passes(check, tmp_path):
    def killed_at(point, *more):
        found = command(*words(tmp_path, *EVERYTHING, *more), before=on_write(*point, kill))
        assert found.status == -signal.SIGKILL, found.output
        run, progress = last_good_checkpoint(Layout(tmp_path))
        return progress.pass_number, progress.ended, "half" in run.manifest

    half_is_written = "open", "half.reap-scores.2.safetensors", 1
    second_commit = "os.rename", "manifest.json", 2
    # The middle, after 6 of 13 prompts, is at the end of a chunk.
    assert killed_at(half_is_written, "--chunk-size", 3) == (1, 6, False)
    assert killed_at(second_commit, "--chunk-size", 4, "--max-num-seqs", 1) == (1, 8, True)
    assert command(*words(tmp_path, *EVERYTHING)).status == 0
    assert open_run(tmp_path).manifest["settings"]["passes"] == 2
    check(tmp_path)


@pytest.mark.cpu
def test_one_chunk_on_two_ranks(check, tmp_path):
    assert command(*words(tmp_path, "-dp", 2, "--enable-expert-parallel")).status == 0
    assert open_run(tmp_path).manifest["commit"] == 0
    check(tmp_path)


@pytest.mark.cpu
def test_a_replica_that_is_lost_as_the_half_is_kept(check, tmp_path, variables):
    def before():
        from vllm_calib.passes.run import checkpoints

        def first_time(*arguments):
            checkpoints.halved_files = keep
            kill_a_replica()
            return keep(*arguments)

        keep, checkpoints.halved_files = checkpoints.halved_files, first_time

    variables(QUICK)
    found = command(*words(tmp_path, "--replicas", 2, "--chunk-size", 2), before=before)
    assert (found.status, "1 go on" in found.output) == (0, True), found.output
    check(tmp_path)


@pytest.mark.cpu
def test_a_checkpoint_of_version_2_resumes(check, tmp_path):
    out = shutil.copytree(VERSION_2 / "run", tmp_path / "run")
    found = command(*words(out))
    assert (found.status, "Resuming after 8 of 13" in found.output) == (0, True)
    check(out)


def test_a_damaged_half_does_not_stop_a_resume(tmp_path):
    layout = Layout(shutil.copytree(VERSION_2 / "run", tmp_path / "run"))
    (file,) = layout.checkpoint.glob("half.imatrix.*")
    file.write_bytes(b"rot")
    manifest = last_good_checkpoint(layout)[0].manifest
    assert manifest.pop("progress")
    (layout.checkpoint / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CalibError, match=f"{file.name} is damaged"):
        first_half(open_run(layout.checkpoint))


def test_an_expert_without_tokens_in_the_second_half_has_no_sums_there():
    first = {"counts": np.array([1, 1]), "sums": np.array([[0.3, 1], [1, 2]])}
    whole = {"counts": np.array([1, 3]), "sums": np.array([[0.1 + 0.2, 1], [4, 2 - 1e-9]])}
    second = both_halves(whole, first)[1]
    assert (second["counts"].tolist(), second["sums"].tolist()) == ([0, 2], [[0, 0], [3, 0]])
