"""Runs over parts of the data, merged, against the oracle over all of it."""

import json
import random
import shutil

import numpy as np
import pytest

from helpers.checks.half_checks import assert_halves, picked
from helpers.checks.signal_checks import SWITCHES, assert_signals
from helpers.oracles import signal_oracle
from helpers.processes import TESTS, vllm_calib, write_jsonl
from vllm_calib import CalibError, calibrate, merge_runs, open_run
from vllm_calib.config.defaults import EMPTY_KEY
from vllm_calib.statistics.fields import Merge
from vllm_calib.store.merge import KEYS, _weighted, whole_weights

FIXTURES = TESTS / "fixtures"
RNG = random.Random(3)
# Their domains overlap, and come in other orders.
PARTS = {
    name: [(RNG.choices(range(512), k=RNG.randrange(1, 40)), domain) for domain in domains]
    for name, domains in [("a", "xyx"), ("b", "zyzx"), ("c", "ww")]
}
OPTIONS = {"output_reservoir_cap": 6, "block_outputs_subset_size": 5}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for name, part in PARTS.items():
        rows = [{"prompt_token_ids": ids, "domain": domain} for ids, domain in part]
        data = write_jsonl(folder / f"{name}.jsonl", rows)
        calibrate(tiny("qwen2_moe"), data, folder / name, capture="all", **OPTIONS)
    return folder


def assert_merged(folder, model, names, statistics=SWITCHES):
    trace = signal_oracle.trace(model, *zip(*(row for n in names for row in PARTS[n]), strict=True))
    assert_signals(folder, trace, statistics)
    first = [i in picked(len(PARTS[n])) for n in names for i in range(len(PARTS[n]))]
    assert_halves(folder, trace, np.array(first)[trace.request])


def edited(run, target, change):
    shutil.copytree(run / "calib.stats", target)
    manifest = json.loads((target / "manifest.json").read_text())
    change(manifest)
    manifest.pop("manifest_sha256", None)
    (target / "manifest.json").write_text(json.dumps(manifest))
    return target


@pytest.mark.cpu
def test_parts_add_up_to_the_whole(runs, tiny, tmp_path):
    output = vllm_calib("merge", runs / "a", runs / "b", "--out", tmp_path / "ab").stdout
    assert "from 2 runs" in output
    merged = merge_runs([tmp_path / "ab", runs / "c"], tmp_path / "abc")
    assert_merged(tmp_path / "abc", tiny("qwen2_moe"), "abc")
    assert (tmp_path / "abc" / "calib.imatrix.gguf").exists()
    assert merged.manifest["data"]["prompts"] == 9
    for site, fields in merged.statistic("output-reservoir").items():
        keys = [open_run(runs / name).statistic("output-reservoir")[site]["keys"] for name in PARTS]
        np.testing.assert_array_equal(fields["keys"], np.sort(np.hstack(keys))[:, :6])


@pytest.mark.cpu
def test_a_weight_counts_as_reading_the_data_again(runs, tiny, tmp_path):
    unsampled = [name for name in SWITCHES if name not in ("output-reservoir", "block-outputs")]
    fewer = edited(
        runs / "b",
        tmp_path / "b",
        lambda m: m.update(statistics={name: m["statistics"][name] for name in unsampled}),
    )
    words = "merge", runs / "a", fewer, "--weights", "0.4,0.6", "--out", tmp_path / "out"
    assert (
        "Left out, since not every run has it: block-outputs, output" in vllm_calib(*words).stdout
    )
    assert_merged(tmp_path / "out", tiny("qwen2_moe"), "aabbb", unsampled)


def test_a_weight_raises_a_runs_share_of_the_reservoir():
    rng = np.random.default_rng(0)
    light, heavy = (
        _weighted(Merge.SMALLEST_KEYS, rng.integers(KEYS, size=100_000), w) for w in (1, 3)
    )
    assert (np.concatenate([light, heavy]).argsort()[:4000] >= 100_000).mean() == pytest.approx(
        0.75, abs=0.02
    )
    assert _weighted(Merge.SMALLEST_KEYS, np.array([EMPTY_KEY]), 3) == EMPTY_KEY


@pytest.mark.cpu
def test_what_cannot_add_up_is_refused(runs, tmp_path):
    a, b = runs / "a", runs / "b"
    merge_runs([a, b], tmp_path / "ab")

    def changed(part, key, value):
        return edited(b, tmp_path / key, lambda manifest: manifest[part].update({key: value}))

    for others, cause in [
        ([], "two runs or more"),
        ([a], "hold the same run, over a.jsonl"),
        ([edited(a, tmp_path / "copy", lambda m: m["data"].update(name="other"))], "the same run"),
        ([runs / "c", tmp_path / "ab"], "the same run"),
        ([changed("model", "weights_sample_sha256", "0")], "different models: .* their weights"),
        ([FIXTURES / "run-v1"], "different models"),
        ([changed("settings", "max_layer", 1)], "differ in --max-layer: None and 1"),
        ([changed("settings", "quantization", "fp8")], "differ in --quantization"),
        ([changed("settings", "output_reservoir_cap", 9)], "differ in --output-reservoir-cap"),
        ([tmp_path / "nowhere"], "holds no finished run"),
    ]:
        with pytest.raises(CalibError, match=cause):
            merge_runs([a, *others], tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.raises(CalibError, match="already exists"):
        merge_runs([a, b], a)


@pytest.mark.parametrize("fixture", ["run-v1", "run-v1-all"])
def test_runs_of_earlier_releases_merge(fixture, tmp_path):
    old = open_run(FIXTURES / fixture)
    other = edited(old.path.parent, tmp_path / "other", lambda m: m["data"].update(sha256="0"))
    merged = merge_runs([old.path, other], tmp_path / "out")
    assert merged.tokens == 2 * old.tokens
    for site, fields in old.statistic("imatrix").items():
        np.testing.assert_array_equal(merged.statistic("imatrix")[site]["sums"], 2 * fields["sums"])


def test_weights():
    assert whole_weights([2, 4], 2) == [2, 4]
    assert whole_weights([0.7, "0.3"], 2) == [7, 3]
    assert whole_weights(["1/3", 1], 2) == [1, 3]
    for weights, cause in [
        ([1], "1 weights for 2 runs"),
        ([1, 0], "above 0"),
        ([1, "nan"], "not a number"),
        ([1, 0.333333], "round them"),
    ]:
        with pytest.raises(CalibError, match=cause):
            whole_weights(weights, 2)


def test_a_damaged_half_is_not_dropped(runs, tmp_path):
    damaged = shutil.copytree(runs / "a", tmp_path / "a")
    (file,) = damaged.glob("calib.stats/half.imatrix*")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(CalibError, match=f"{file.name} is damaged"):
        merge_runs([damaged, runs / "b"], tmp_path / "out")
