"""The stores of hidden states between two stages, without an engine."""

from threading import Event

import torch

from vllm_calib.worker.on_transformers.states import PromptStates
from vllm_calib.worker.streaming.hidden_states import HiddenStates, RequestRows, StepRows

CPU, PROMPTS = torch.device("cpu"), 8
STATES = torch.arange(PROMPTS * 8, dtype=torch.uint8).view(PROMPTS, 8)


def hold_writes(store):
    """As a GPU does that has not ended its step. The list tells whether each was let go in time."""
    ended, were_let_go = Event(), []
    store._write = lambda *_: were_let_go.append(ended.wait(10))
    return ended, were_let_go


def test_vllms_next_step_is_read_while_the_last_waits_to_be_written(tmp_path):
    (tmp_path / "in").write_bytes(STATES.numpy().tobytes())
    store = HiddenStates(8, CPU, writes=True, keeps=False, syncs=False)
    store.begin_stage([1] * PROMPTS, tmp_path / "in", tmp_path / "out", saves=True)
    spans = [RequestRows(slice(row, row + 1), row) for row in range(PROMPTS)]
    places = StepRows(spans, spans, torch.arange(PROMPTS), torch.ones(PROMPTS, dtype=torch.int64))
    ended, were_let_go = hold_writes(store)
    store.write(places, STATES)
    assert torch.equal(store.read(places), STATES)
    ended.set()
    store.end_stage()
    assert were_let_go == [True] * PROMPTS


def test_transformers_next_step_is_too(tmp_path):
    store = PromptStates(CPU, keeps=False, syncs=False)
    store.begin_stage([1] * PROMPTS, tmp_path / "none", tmp_path / "in", saves=True)
    for number, state in enumerate(STATES):
        store.write(number, [state])
    store.end_stage()
    store.begin_stage([1] * PROMPTS, tmp_path / "in", tmp_path / "out", saves=True)
    assert store.has_whole_input()
    ended, were_let_go = hold_writes(store)
    for number, state in enumerate(STATES):
        assert torch.equal(store.read(number)[0], state)
        store.write(number, [state])
    ended.set()
    store.end_stage()
    assert were_let_go == [True] * PROMPTS
