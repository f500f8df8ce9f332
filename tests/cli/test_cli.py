"""The command, as users meet it."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from helpers.checks.signal_checks import SWITCHES
from helpers.processes import TESTS, run, vllm_calib, write_jsonl
from vllm_calib import calibrate, open_run
from vllm_calib.cli import main
from vllm_calib.reports.summary import summary
from vllm_calib.store.layout import Layout


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt_token_ids": list(range(length))} for length in (5, 0, 40)]
    return write_jsonl(tmp_path / "ids.jsonl", rows)


@pytest.fixture
def refusal(tiny, data, tmp_path, capsys, monkeypatch):
    """Runs the command with some argument changed, and returns its one line of error."""
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # or the command sets it for later tests
    on_sigterm = signal.getsignal(signal.SIGTERM)
    defaults = {"model": tiny("llama"), "data": data, "out": tmp_path / "run"}

    def refuse(*flags, **changes):
        given = defaults | changes
        words = ["run", given["model"], "--data", given["data"], "--out", given["out"], *flags]
        capsys.readouterr()
        assert main([str(word) for word in words]) == 1
        line = capsys.readouterr().err.splitlines()[-1]  # vLLM may have logged before it
        assert line.startswith("vllm-calib: error: ")
        assert not list(defaults["out"].glob("calib*"))
        return line

    yield refuse
    signal.signal(signal.SIGTERM, on_sigterm)


@pytest.mark.cpu
def test_a_run_from_start_to_summary(tiny, data, tmp_path):
    out = tmp_path / "my run"
    command = "run", tiny("granitemoe"), "--data", data, "--out", out
    log = vllm_calib(*command, "--capture", "imatrix", "--max-model-len", 32).stdout
    kept = Path(re.search(r"its log is (.+)", log)[1]).read_text()
    for line in "Capture turns prefix caching off", "Capture uses the Triton MoE backend":
        assert line in kept and line not in log
    for line in [
        "Starting the engine on the CPU",
        "Enough:   for the imatrix, no: about ",
        "Calibrating: 100%",
        "Tokens:   36 from 2 prompts",
        "Cut:      1 rows, to their first 31 tokens",
        "Skipped:  1 empty rows",
        " of 48 reached",
        f"llama-quantize --imatrix '{out}/calib.imatrix.gguf'",
    ]:
        assert line in log
    assert open_run(out).manifest["settings"]["dtype"] == "float32"
    files = {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}
    assert sorted(path.name for path in files) == [
        "calib.imatrix.dat",
        "calib.imatrix.gguf",
        "half.imatrix.safetensors",
        "imatrix.safetensors",
        "manifest.json",
    ]

    again = vllm_calib(*command, check=False)
    (line,) = again.stdout.splitlines()
    assert again.returncode == 1
    assert "calib.stats already exists" in line
    assert files == {path: path.read_bytes() for path in files}


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "more"), [("llama", []), ("qwen3_moe", [*list(SWITCHES)[1:7], "block-outputs"])]
)
def test_the_default_is_the_cheap_statistics_and_those_switched_on(
    name, more, tiny, tmp_path, variables
):
    variables({SWITCHES["block-outputs"]: int(bool(more))})
    # More domains than are kept apart. The commonest comes last.
    rows = [{"prompt_token_ids": [3], "domain": min(number, 140)} for number in range(145)]
    run = calibrate(tiny(name), write_jsonl(tmp_path / "ids.jsonl", rows), tmp_path / "run")
    assert set(run.manifest["statistics"]) == {"imatrix", "absmax", *more}
    assert (tmp_path / "run" / "sidecars").exists() == bool(more)
    tokens = {domain["name"]: domain["tokens"] for domain in run.manifest["domains"]}
    assert (len(tokens), tokens["140"], tokens["(other)"]) == (128, 5, 14)
    assert "127 kept apart, and 14 tokens" in summary(run, Layout(tmp_path))


def test_sigterm_stops_the_engine_too(tiny, tmp_path):
    data = write_jsonl(tmp_path / "long.jsonl", [{"prompt_token_ids": [5] * 400}] * 2000)
    words = "run", tiny("llama"), "--data", data, "--out", tmp_path / "run"
    command = sys.executable, "-m", "vllm_calib", *words
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Calibrating" in line for line in process.stderr)
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert not psutil.wait_procs(children, timeout=60)[1]
        assert "vllm-calib: interrupted" in process.stderr.read()
    assert children
    assert process.returncode == 130
    assert not (tmp_path / "run" / "calib.stats").exists()


@pytest.mark.parametrize("fault", ["model", "data", "out"])
def test_a_fault_is_the_only_output_even_with_engine_flags(fault, tiny, data, tmp_path):
    given = {"model": tiny("llama"), "data": data, "out": tmp_path / "run"}
    given[fault] = data / "nothing.jsonl"
    words = given["model"], "--data", given["data"], "--out", given["out"], "--dtype", "float32"
    result = vllm_calib("run", *words, check=False)
    (line,) = result.stdout.splitlines()
    assert result.returncode == 1
    assert str(given[fault]) in line


def test_a_missing_model(refusal, tiny, tmp_path):
    assert "no such folder" in refusal(model=tmp_path / "absent")
    folder = tmp_path / "model"
    folder.mkdir()
    assert "no config.json" in refusal(model=folder)
    shutil.copy(tiny("llama") / "config.json", folder)
    assert "holds no weights" in refusal(model=folder)
    (folder / "1.safetensors").touch()
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "2.safetensors is missing" in refusal(model=folder)


def test_a_model_that_the_hub_cannot_give(data, tmp_path):
    words = "run", "example/absent", "--data", data, "--out", tmp_path / "run"
    result = vllm_calib(*words, check=False, HF_HUB_OFFLINE=1)
    (line,) = result.stdout.splitlines()
    assert "model example/absent not found" in line


def test_an_architecture_without_gguf_names(refusal, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["architectures"] = ["XverseForCausalLM"]
    (model / "config.json").write_text(json.dumps(config))
    assert "no imatrix for XverseForCausalLM" in refusal("--capture", "imatrix", model=model)


def test_unreadable_data(refusal, tmp_path):
    assert "No such file" in refusal(data=tmp_path / "absent.jsonl")
    (tmp_path / "empty").mkdir()
    assert "has no data file" in refusal(data=tmp_path / "empty")
    for name, cause in {"a.txt": "holds no text", "a.xlsx": "must be JSON Lines"}.items():
        (tmp_path / name).write_text("\n")
        assert cause in refusal(data=tmp_path / name)
    assert "cannot load the tokenizer" in refusal(
        data=write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    )


def test_an_unwritable_folder(refusal, data):
    assert f"cannot write to {data}" in refusal(out=data)
    assert "cannot write to /proc" in refusal(out="/proc")  # not even for root


def test_a_folder_in_use(refusal, tmp_path):
    with Layout(tmp_path / "run").claimed():
        assert "another run is writing" in refusal()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--capture", "imatrix,reap"], "cannot capture 'reap'"),
        (["--chunk-size", "0"], "--chunk-size must be at least 1"),
        (["--top-p", "0"], "--top-p must be above 0"),
        (["--logits-top-k", "5"], "add --max-new-tokens"),
        (["--input-cov-checkpoint-every-chunks", "-1"], "-chunks must be at least 0"),
        (["--column", "title=a"], "the key must be one of"),
        (["--max-new-tokens", "-1"], "--max-new-tokens must be at least 0"),
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--max-model-len", "9999"], "greater than the derived max_model_len"),
        (["--max-model-len", "2"], "--max-model-len must be at least 3"),
        (["--capture", "reap-scores"], "reap-scores needs a mixture of experts"),
        (["--max-layer", "0", "--max-new-tokens", "1"], "cannot generate text"),
        (["--output-reservoir-cap", "0"], "--output-reservoir-cap must be at least 1"),
        (["--input-cov-gib", "nan"], "--input-cov-gib must be a number"),
        (["--enable-prefix-caching"], "cannot run with --enable-prefix-caching"),
    ],
)
def test_a_bad_flag(flags, cause, refusal):
    assert cause in refusal(*flags)


@pytest.mark.parametrize(
    "words", [["--help"], ["export", "imatrix", f"{TESTS}/fixtures/run-v1", "--out", "a.gguf"]]
)
def test_help_and_export_import_neither_vllm_nor_torch(words, tmp_path):
    log = run(sys.executable, "-X", "importtime", "-m", "vllm_calib", *words, cwd=tmp_path).stdout
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "vllm_calib.cli" in imported
    assert not imported & {"vllm", "torch"}
    assert [path.name for path in tmp_path.iterdir()] == [
        word for word in words if word == "a.gguf"
    ]
