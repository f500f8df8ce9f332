"""The typed manifest stores what the plain one did."""

import json

import pytest

from helpers.processes import TESTS
from vllm_calib import CalibError, open_run
from vllm_calib.passes.run import identity
from vllm_calib.store.manifest import Manifest

FILES = sorted((TESTS / "fixtures").rglob("manifest*.json"))
CHECKPOINT = TESTS / "fixtures/checkpoint-v2/run/calib.imatrix.ckpt"


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(TESTS)))
def test_no_key_is_added_lost_or_changed(file):
    stored = json.loads(file.read_text())
    stored["settings"]["of_a_later_release"] = None
    found = Manifest.parse(stored, file).stored()
    assert json.dumps(found, sort_keys=True) == json.dumps(stored, sort_keys=True)


def test_rewording_a_message_breaks_no_resume(monkeypatch):
    monkeypatch.setitem(identity.WORDS, "prompts_sha256", "your text")
    run = open_run(CHECKPOINT)
    now = run.facts.identity.model_copy(deep=True)
    identity.require_same(now, run)
    now.prompts_sha256 = "other"
    with pytest.raises(CalibError, match="your text changed"):
        identity.require_same(now, run)
    now.assign({"--seed": 1})
    with pytest.raises(CalibError, match="--seed was 0, and is now 1"):
        identity.require_same(now, run)
