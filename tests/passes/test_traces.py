"""Generated traces and their logits, through the script."""

import hashlib
import json

import numpy as np
import pytest
import torch

from helpers.checks.signal_checks import assert_signals, load_sidecar
from helpers.checks.trace_checks import read_rows, sequence_of, trace_of, write_prompts
from helpers.forked import command
from helpers.oracles import oracle
from helpers.processes import write_jsonl
from helpers.tiny_models import STOP_TOKENS
from vllm_calib.cli import self_traces
from vllm_calib.data.prompts import Prompt
from vllm_calib.passes.run.trace_rows import trace_row

KEYS = "messages domain _complete _attempt_idx n_prompt_tokens n_gen_tokens has_think refusal_flag"


def script(*words):
    return command(*words, main=self_traces.main)


@pytest.mark.cpu
def test_a_model_without_think_tags_gets_complete_rows_and_logits(chat_model, tmp_path):
    model, data = chat_model(False), write_prompts(tmp_path / "prompts.jsonl", 9)
    chat = [{"role": "user", "content": "w9 w10"}, {"role": "assistant", "content": "w11"}]
    rows = [{"id": 1}, *read_rows(data), {"messages": chat}, {"prompt": "w8"}]
    words = (
        *("--teacher", model, "--prompts", write_jsonl(data, rows), "--num-prompts", 10),
        *("--max-new-tokens", 14, "--dtype", "float32", "--output", tmp_path / "out" / "t.jsonl"),
    )
    result = script(*words)
    assert (result.status, "Skipped:  1 " in result.output) == (0, True)
    key = {
        "teacher_repo": str(model),
        "teacher_revision": "main",
        "prompts_source": f"{data}#10#1337",
        "num_prompts": 10,
        "seed": 1337,
        "max_new_tokens": 14,
        "reasoning_budget": 4096,
        "dtype": "float32",
        "logits_top_k": 50,
        "decode": "greedy",
        "inference_engine": "vllm",
        "schema_version": 8,
    }
    stem = "t_" + hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    *rows, whole = read_rows(tmp_path / "out" / f"{stem}.jsonl")
    assert (whole["messages"], whole["n_gen_tokens"], whole["n_prompt_tokens"]) == (chat, 0, 5)
    assert {row["_complete"] for row in rows} == {True, False}

    reference, stops = oracle.load(model), [2, *STOP_TOKENS]
    for index, row in enumerate(rows):
        assert list(row) == [*KEYS.split(), "subset", "seed_idx"]
        prompt, text = sequence_of(row, False)
        answer = oracle.greedy(reference, prompt, 14, stops)
        assert text == [token for token in answer if token not in stops]
        assert (row["n_prompt_tokens"], row["n_gen_tokens"]) == (len(prompt), len(answer))
        assert (row["_attempt_idx"], row["_complete"]) == (index, answer[-1] in stops)
        file = tmp_path / "out" / f"{stem}_logits" / f"{index:07d}.npz"
        assert file.exists() == row["_complete"]
        if row["_complete"]:
            with torch.no_grad():
                logits = reference(torch.tensor([prompt + text])).logits[0, len(prompt) - 1 : -1]
            found, top = np.load(file), logits.log_softmax(1).topk(50)
            types = ["int32", "int32", "float16", "int64", "int32"]
            assert [str(array.dtype) for array in found.values()] == types
            assert (found["token_ids"].tolist(), found["attempt_idx"]) == (text, index)
            assert found["top_k"] == 50
            np.testing.assert_allclose(found["top_logprobs"], top.values, 2**-10)
            at_ids = logits.log_softmax(1).gather(1, torch.from_numpy(found["top_ids"]).long())
            np.testing.assert_allclose(at_ids, top.values, atol=1e-4)
    assert (script(*words).status, script(*words, "--resume").status) == (1, 0)


@pytest.mark.cpu
def test_the_budget_caps_thinking_and_statistics_cover_the_answers(chat_model, tmp_path):
    model, data = chat_model(True), write_prompts(tmp_path / "prompts.jsonl", 16)
    result = script(
        *("--teacher", model, "--prompts", data, "--dtype", "float32", "--max-new-tokens", 30),
        *("--reasoning-budget", 15, "--logits-top-k", 600, "--chunk-size", 4, "--max-num-seqs", 5),
        *("--output", tmp_path / "calib.jsonl", "--no-cache-suffix", "--allow-counter-divergence"),
        *("--capture-imatrix", "--capture-reap-scores", "--reap-scores-checkpoint-every-chunks", 2),
    )
    assert result.status == 0
    rows = read_rows(tmp_path / "calib.jsonl")
    answers = [sequence_of(row, True)[1] for row in rows]
    assert max([*answer, 5].index(5) for answer in answers) == 15
    for row, answer in zip(rows, answers, strict=True):
        assert row["_complete"] == (5 in answer and len(answer) < row["n_gen_tokens"])
    assert_signals(tmp_path, trace_of(model, rows, True), ["imatrix", "reap-scores"])
    assert load_sidecar(tmp_path / "sidecars" / "calib" / "reap_scores.pt").n_layers == 2
    assert (tmp_path / "calib.imatrix.dat").exists()
    padded = np.load(next(tmp_path.glob("calib_logits/*")))
    assert (padded["top_ids"][:, 512:] == -1).all()
    assert np.isneginf(padded["top_logprobs"][:, 512:]).all()


class Letters:
    def decode(self, ids):
        return "".join(map(chr, ids))


@pytest.mark.parametrize(
    ("text", "complete", "has_think", "refusal"),
    [
        ("<think>I cannot</think> Yes", True, True, False),
        ("<think>Hm</think>\n\nI\u2019M SORRY, no", True, True, True),
        ("Sorry I won't", True, False, True),
        ("Sorry, it is late", True, False, False),
        ("<think>Hm", False, False, False),
    ],
)
def test_a_row_s_flags(text, complete, has_think, refusal):
    prompt = Prompt(np.array([65]), 99, False, "d", [{"role": "user", "content": "A"}])
    row = trace_row(0, prompt, [*map(ord, text), 0], True, Letters())
    assert (row["_complete"], row["has_think"], row["refusal_flag"]) == (
        complete,
        has_think,
        refusal,
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--capture-stage2-profile"], "there is no stage 2 profile"),
        (["--stage2-profile-cov-storage-dtype=float16"], "there is no stage 2 profile"),
        (["--no-capture-layer-input-reservoir"], "there is no stage 2 profile"),
        (["--prompts", "a.jsonl", "--prev-num-prompts", "5"], "for a mix"),
        (["--prev-num-prompts", "6500"], "--num-prompts must be at least 6501"),
    ],
)
def test_a_flag_that_cannot_work(flags, cause, capsys):
    assert self_traces.main(flags) == 1
    assert cause in capsys.readouterr().err
