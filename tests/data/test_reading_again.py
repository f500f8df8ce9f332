"""A run that is resumed gets the prompts that it began with, on any day and from any release."""

import json
import os
import shutil
from datetime import date, datetime, timedelta

import pytest
from transformers import AutoTokenizer

from helpers.forked import command, kill, on_write
from helpers.processes import TESTS, write_jsonl
from vllm_calib import open_run
from vllm_calib.data import templates
from vllm_calib.data.files import FIRST_READING, Data, Source
from vllm_calib.data.prompts import Encoder
from vllm_calib.data.spool import Spool
from vllm_calib.data.templates import Template

FIXTURE = TESTS / "fixtures" / "first-reading"
"""Made by 0.21.0+calib.7, with a template that prints the day of the month."""
RECORDED = json.loads((FIXTURE / "prompts.json").read_text())
BEGAN = datetime.fromisoformat(RECORDED["day"])
ALPACA = FIXTURE / "data" / "alpaca.jsonl"
FLAGS = "--capture", "imatrix", "--chunk-size", 2, "--max-num-seqs", 2, "--resume"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dated") / "model"
    shutil.copytree(TESTS / "fixtures" / "checkpoint-v1" / "model", folder)
    shutil.copy(FIXTURE / "chat_template.jinja", folder)
    return folder


@pytest.mark.parametrize("name", RECORDED["sha256"])
def test_the_first_reading_gives_the_prompts_that_its_release_gave(name, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for new_tokens, expected in RECORDED["sha256"][name].items():
        places = [tmp_path / "replaced.jsonl", FIXTURE / "data" / name]
        data = Data(Source(places, prompts_first=new_tokens != "0", reading=FIRST_READING))
        encoder = Encoder(tokenizer, 512, 64, 8, int(new_tokens), Template(tokenizer, BEGAN))
        assert Spool(encoder.prompts(data.rows), tmp_path).sha256 == expected


@pytest.mark.cpu
def test_a_checkpoint_of_the_first_reading_resumes_days_later(model, tmp_path, imports_done):
    out = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    saved = (BEGAN + timedelta(days=2, hours=3)).timestamp()
    os.utime(out / "calib.imatrix.ckpt" / "manifest.json", (saved, saved))
    result = command("run", model, "--data", ALPACA, "--out", out, *FLAGS)
    assert (result.status, "Resuming after" in result.output) == (0, True)
    run = open_run(out)
    assert run.tokens == 6 * 6  # the rows with an input, and that alone
    assert run.manifest["data"]["template_time"].startswith(RECORDED["day"])
    assert command("run", model, "--data", ALPACA, "--out", out, *FLAGS).status == 0


@pytest.mark.cpu
def test_a_run_of_two_files_resumes_in_the_morning(model, tmp_path, imports_done):
    yesterday = datetime.now() - timedelta(days=1)

    def last_night():
        templates.datetime = type("Clock", (), {"now": lambda: yesterday})
        on_write("open", "imatrix.1.safetensors", 1, kill)()

    more = write_jsonl(tmp_path / "more.jsonl", [{"text": "w8 w9", "title": "w10 " * 30}])
    words = "run", model, "--data", ALPACA, "--data", more, "--out", tmp_path / "run", *FLAGS
    before_loading = command(*words, before=last_night).output.partition("Loading")[0]
    assert "Read alpaca.jsonl: 8 x Alpaca" in before_loading
    assert "First: user 'w20 w40', assistant 'w200'" in before_loading
    assert "Not read in more.jsonl: 'title'" in before_loading

    result = command(*words)
    assert (result.status, "Resuming after" in result.output) == (0, True)
    run = open_run(tmp_path / "run")
    assert run.tokens == 8 * 8 + 6 * 2 + 2
    assert date.fromisoformat(run.manifest["data"]["template_time"][:10]) == yesterday.date()
