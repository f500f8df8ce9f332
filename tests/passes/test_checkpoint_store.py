"""The store alone, killed at seeded points of seeded runs. And when commits are due."""

import itertools
import json
import os
import random
import signal
import sys

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from vllm_calib import CalibError, open_run
from vllm_calib.data.prompts import Prompt
from vllm_calib.passes.run.checkpoints import Cadence
from vllm_calib.passes.run.traces import Traces
from vllm_calib.store import unfinished
from vllm_calib.store.layout import Layout
from vllm_calib.store.manifest import Facts
from vllm_calib.store.progress import Open, Progress
from vllm_calib.store.writer import write_record

PROMPTS = 14
FACTS = {
    "model": {"architecture": "", "layers": 1},
    "data": {"name": ""},
    "settings": {"logits_top_k": 1},
    "tokens": 0,
}


def work(layout, rng):
    """Prompts end in any order. The statistic counts how often each was added."""
    run, progress, seen = None, Progress(), np.zeros(PROMPTS, dtype=np.int64)
    unfinished.remove_scratch(layout)
    if layout.checkpoint.exists():
        run, progress = unfinished.last_good_checkpoint(layout)
        seen = run.statistic("seen")["site"]["counts"].copy()
    if progress is not None:
        traces = Traces(layout, progress, None, 1, True)
        left = rng.sample(np.flatnonzero(seen == 0).tolist(), (seen == 0).sum())
        for index in left:
            prompt = Prompt(np.array([index]), 9, False, "d")
            traces.add(
                index, prompt, Open(0, [index, 2], bytearray(8), bytearray(4)), index % 3 > 0
            )
            seen[index] += 1
            if (is_last := index == left[-1]) or rng.random() < 0.4:
                traces.mark()
                with write_record(layout.checkpoint, run, is_last) as draft:
                    draft.facts = Facts(**FACTS)
                    draft.add("seen", [safetensors.numpy.save({"site.counts": seen})])
                    if not is_last:
                        draft.add_progress(msgspec.msgpack.encode(progress))
                    traces.sync()
                run = draft.run
    unfinished.make_final(layout)


def work_until_killed(layout, seed, calls):
    """It dies before one of its calls into C, which include every write, sync and rename."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def count(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__name__ in DISK_CALLS and (calls := calls - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.setprofile(count)
        work(layout, random.Random(seed))
        os._exit(0)
    finally:
        os._exit(1)


DISK_CALLS = {"open", "write", "fsync", "rename", "replace", "unlink", "truncate", "mkdir", "rmdir"}


@pytest.mark.parametrize("seed", range(12))
def test_any_kills_give_each_prompt_once(seed, tmp_path):
    rng, layout, kills = random.Random(seed), Layout(tmp_path), 0
    while not layout.stats.exists():
        status = work_until_killed(layout, rng.random(), rng.randrange(150))
        assert status in (0, -signal.SIGKILL)
        kills += bool(status)
        for file in layout.traces_draft, layout.answers:
            if file.exists() and not _is_complete(layout):  # what a power cut may leave
                file.write_bytes(file.read_bytes() + rng.choice([b"", b'{"to', b"\0" * 9, b"{}\n"]))
    assert kills
    assert open_run(tmp_path).statistic("seen")["site"]["counts"].tolist() == [1] * PROMPTS
    rows = [json.loads(line) for line in layout.traces.read_text().splitlines()]
    assert [row["_attempt_idx"] for row in rows] == list(range(PROMPTS))
    logits = [np.load(file)["token_ids"].tolist() for file in sorted(layout.logits.iterdir())]
    assert logits == [[index] for index in range(PROMPTS) if index % 3]
    assert sorted(os.listdir(tmp_path)) == ["calib.jsonl", "calib.stats", "calib_logits"]  # noqa: PTH208
    assert len(list(layout.stats.iterdir())) == 2


def _is_complete(layout):
    return layout.checkpoint.exists() and "progress" not in open_run(layout.checkpoint).manifest


def test_damage_to_any_file_falls_back_or_is_refused(tmp_path):
    layout = Layout(tmp_path)
    both = [layout.checkpoint / name for name in ("manifest.json", "manifest.previous.json")]
    calls = itertools.count(110)
    while not both[1].exists() or both[0].read_bytes() == both[1].read_bytes():
        work_until_killed(layout, 1, next(calls))
    last = unfinished.last_good_checkpoint(layout)[0].manifest
    for name in "manifest.json", last["progress"]["file"], last["statistics"]["seen"]["file"]:
        content = (file := layout.checkpoint / name).read_bytes()
        for damaged in content[: len(content) // 2], b"":
            file.write_bytes(damaged)
            assert unfinished.last_good_checkpoint(layout)[0].manifest["commit"] < last["commit"]
        file.write_bytes(content)
    for file in layout.checkpoint.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(CalibError, match=r"cannot resume: cannot read .*seen"):
        unfinished.last_good_checkpoint(layout)


@pytest.mark.parametrize(
    ("every", "size", "commits"),
    [(None, 1 << 20, 1000), (None, 1 << 30, 8), (1, 1 << 30, 1000), (300, 0, 3), (0, 0, 0)],
)
def test_large_state_is_spaced_to_under_a_twentieth_of_the_time(every, size, commits):
    now, made = 0, 0
    cadence = Cadence(every, size, lambda: now)
    for _ in range(1000):  # a chunk takes 1 s, and a commit 5 s
        now += 1
        if cadence.is_due():
            now, made = now + 5, made + 1
            cadence.committed(now - 5, size)
    assert made == commits
