"""The record on disk, and its exports."""

import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gguf import GGUFReader

from helpers import forked
from helpers.checks.signal_checks import SWITCHES, load_sidecar
from helpers.oracles.imatrix_files import read_dat, read_gguf
from helpers.processes import TESTS, run
from vllm_calib import CalibError, open_run
from vllm_calib.cli import main
from vllm_calib.exports.imatrix import export_imatrix
from vllm_calib.exports.sidecars import export_sidecars
from vllm_calib.reports.summary import summary
from vllm_calib.store.layout import Layout
from vllm_calib.store.manifest import Facts
from vllm_calib.store.writer import write_record

# Never regenerate a fixture: it stands for what users have stored.
VERSION_1 = TESTS / "fixtures" / "run-v1"
EVERY_STATISTIC = TESTS / "fixtures" / "run-v1-all"
EXPERTS = "model.layers.1.mlp.experts.down_proj"
EXPERT_COUNTS = [0, 0, 376, 2, 18, 4, 172, 0, 236, 0, 0, 0, 336, 0, 56, 0]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "run")


@pytest.mark.parametrize("path", [VERSION_1, VERSION_1 / "calib.stats"])
def test_version_1_opens_whole(path):
    stored = open_run(path)
    sites = stored.statistic("imatrix")
    assert (stored.tokens, len(sites)) == (600, 10)
    assert stored.manifest["model"]["architecture"] == "Qwen3MoeForCausalLM"
    assert sites[EXPERTS]["counts"].tolist() == EXPERT_COUNTS
    assert sites["lm_head"]["sums"].dtype == np.float64
    assert sites["lm_head"]["sums"][0, :2].tolist() == [310.06098706905584, 1241.2032291058226]


def test_both_exports_hold_the_stored_numbers(tmp_path):
    for name in "a.gguf", "a.dat":
        assert main(["export", "imatrix", str(VERSION_1), "--out", str(tmp_path / name)]) == 0
    site = open_run(VERSION_1).statistic("imatrix")[EXPERTS]
    sums, counts = read_gguf(tmp_path / "a.gguf")["blk.1.ffn_down_exps.weight"]
    np.testing.assert_array_equal(sums, site["sums"].astype(np.float32))
    np.testing.assert_array_equal(counts, site["counts"])
    fields = GGUFReader(tmp_path / "a.gguf").fields
    assert {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."} == {
        "general.type": "imatrix",
        "imatrix.datasets": ["ids.jsonl"],
        "imatrix.chunk_count": 2,
        "imatrix.chunk_size": 512,
    }

    entries, chunks, dataset = read_dat(tmp_path / "a.dat")
    assert (chunks, dataset, entries["output.weight"][0]) == (2, "ids.jsonl", 2)
    calls, values = entries["blk.1.ffn_down_exps.weight"]
    means, reached = values.reshape(sums.shape) / calls, counts > 0
    np.testing.assert_allclose(means[reached], sums[reached] / counts[reached, None], rtol=1e-6)
    assert set(means[~reached].flat) == {1.0}


def test_the_summary_names_unreached_experts():
    unreached = [expert for expert, count in enumerate(EXPERT_COUNTS) if not count]
    text = summary(open_run(VERSION_1), Layout(VERSION_1))
    assert f"{16 - len(unreached)} of 16 reached" in text
    assert f"layer 1: {', '.join(map(str, unreached))}\n" in text


def test_a_changed_byte_is_noticed(stored):
    file = stored / "calib.stats" / "imatrix.safetensors"
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)
    with pytest.raises(CalibError, match=r"imatrix\.safetensors is damaged"):
        open_run(stored).statistic("imatrix")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "upgrade vllm-calib"),
        ({"format": "other"}, "not the manifest"),
        ({"statistics": {}}, "--capture imatrix"),
        ({"statistics": {"imatrix": {}}}, "damaged"),
        ({"model": {}}, "damaged"),
        ({"tokens": "many"}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_serve_says_why(change, cause, stored):
    file = stored / "calib.stats" / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(CalibError, match=cause):
        open_run(stored).statistic("imatrix")


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "a.dat").write_text("mine")
    with pytest.raises(CalibError, match="already exists"):
        export_imatrix(open_run(VERSION_1), [tmp_path / "a.gguf", tmp_path / "a.dat"])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.dat": "mine"}


@pytest.mark.parametrize("name", ["a.gguf", "a.dat"])
@pytest.mark.parametrize("missing_bytes", [1, 3000])
def test_a_write_that_fails_leaves_nothing(name, missing_bytes, tmp_path):
    stored, target = open_run(VERSION_1), tmp_path / name
    export_imatrix(stored, [target])
    size = target.stat().st_size
    target.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - missing_bytes, limits[1]))
    try:
        with pytest.raises(CalibError, match=f"cannot write {target}"):
            export_imatrix(stored, [target])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_kill_while_writing_leaves_no_file_that_looks_whole(tmp_path):
    script = f"""
import os, pathlib
from vllm_calib.system.atomic import atomic
with atomic(pathlib.Path({str(tmp_path)!r}, "calib.imatrix.dat")) as draft:
    draft.write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert run(sys.executable, "-c", script, check=False).returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("calib*"))
    with Layout(tmp_path).claimed():
        export_imatrix(open_run(VERSION_1), [Layout(tmp_path).imatrix_dat])


def test_a_record_with_every_statistic_opens_whole():
    stored = open_run(EVERY_STATISTIC)
    assert list(stored.manifest["statistics"]) == [n for n in SWITCHES if n != "expert-pairs"]
    assert stored.manifest["domains"] == [{"name": "a", "tokens": 20}, {"name": "b", "tokens": 12}]
    totals = {
        name: {
            field: sum(float(f[field].astype(np.float64).sum()) for f in sites.values())
            for field in next(iter(sites.values()))
        }
        for name in stored.manifest["statistics"]
        if (sites := stored.statistic(name))
    }
    expected = json.loads((EVERY_STATISTIC / "totals.json").read_text())
    for name, fields in expected.items():
        assert totals[name] == pytest.approx(fields, rel=1e-12)


def test_sidecars_can_be_exported_again(tmp_path, capsys):
    assert main(["export", "sidecars", str(EVERY_STATISTIC), "--out", str(tmp_path / "new")]) == 0
    assert len(list((tmp_path / "new").rglob("*.pt"))) == 8
    (fields,) = open_run(EVERY_STATISTIC).statistic("output-reservoir").values()
    reservoir = load_sidecar(tmp_path / "new" / "output_reservoir.pt").reservoir
    np.testing.assert_array_equal(reservoir[0].float(), fields["samples"].astype(np.float32))

    for source, name, cause in (
        (EVERY_STATISTIC, "new", "already exists"),
        (VERSION_1, "b", "no stat"),
    ):
        assert main(["export", "sidecars", str(source), "--out", str(tmp_path / name)]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("limit", [100, 2500, 6000])
def test_sidecars_that_do_not_fit_leave_nothing(limit, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(CalibError, match=r"cannot write .*: File too large"):
            export_sidecars(open_run(EVERY_STATISTIC), tmp_path / "sidecars")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def commit_twice(words):
    """It is killed after so many operations on files of the second commit."""

    def commit(tokens, replacing):
        with write_record(Path(words[0]), replacing, is_last=tokens == 2) as draft:
            model = {"architecture": "", "layers": 1}
            draft.facts = Facts(model=model, data={"name": ""}, settings={}, tokens=tokens)
            content = safetensors.numpy.save({"site.counts": np.array([tokens])})
            draft.add("small", [content])
            draft.add_part("large", "site", [content[:9], content[9:]])
        return draft.run

    first, left = commit(1, None), int(words[1])

    def kill_in_time(event, arguments):
        nonlocal left
        left -= event in ("open", "os.rename", "os.remove")
        if left < 0 and event != "os.kill":
            forked.kill()

    sys.addaudithook(kill_in_time)
    commit(2, first)
    os._exit(0)


def test_a_kill_at_any_point_of_a_later_commit_leaves_a_whole_record(tmp_path):
    outcomes = []
    for operations in itertools.count():
        folder = tmp_path / f"{operations}.stats"
        status = forked.command(folder, operations, main=commit_twice).status
        stored = open_run(folder)
        outcomes.append(stored.tokens)
        for name in "small", "large":
            assert stored.statistic(name)["site"]["counts"] == stored.tokens
        if status != -signal.SIGKILL:
            break
    assert (status, outcomes[0], outcomes[-2], sorted(outcomes)) == (0, 1, 2, outcomes)
    assert len(list(folder.iterdir())) == 3
