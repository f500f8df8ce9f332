"""The rows on the device follow each step, though they are uploaded only when they change."""

import random

import pytest
import torch

from vllm_calib.worker.capture.taps.repeated import SAME_STEPS, Repeated
from vllm_calib.worker.capture.taps.rows import Rows
from vllm_calib.worker.capture.taps.step import Note, Step


def test_rows_follow_steps_that_differ_in_one_thing_or_in_none():
    draw = random.Random(0)
    rows = Rows(8, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    counted, expected = rows.keys.new_zeros(2), [0, 0]
    choices = {"domain": (0, 1), "start": (0, 1, 5), "length": (1, 2), "repeats": (0, 0, 1, 3)}
    requests = [{name: values[0] for name, values in choices.items()} for _ in range(4)]
    size = 4
    for _ in range(500):
        name = draw.choice(list(choices))
        draw.choice(requests)[name] = draw.choice(choices[name])
        size = draw.choice([size] * 9 + [draw.randint(1, 4)])
        batch = requests[:size]
        notes = [Note(0, request["domain"]) for request in batch]
        starts, lengths = ([request[key] for request in batch] for key in ("start", "length"))
        captured = [request["start"] + request["repeats"] for request in batch]

        rows.arm(Step([], notes, starts, lengths, captured))
        row = 0
        for request in batch:
            for offset in range(request["length"]):
                assert rows.mask[row] == (offset >= request["repeats"])
                assert rows.domains[row] == request["domain"]
                assert (rows.positions[row] == 0) == (request["start"] + offset == 0)
                expected[request["domain"]] += offset >= request["repeats"]
                row += 1
        assert not rows.mask[row:].any()
        rows.count(counted)
        rows.clear()
        assert counted.tolist() == expected


def test_stop_tokens_follow_steps_that_differ_in_one_thing_or_in_none():
    draw = random.Random(0)
    rows = Rows(8, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    choices = {"stops": ((), (1,), (0, 2)), "stoppable_from": (0, 6, 7), "length": (1, 2)}
    choices["captured"] = 6, 5, 5, 5
    requests = [{name: values[1] for name, values in choices.items()} for _ in range(4)]
    ids = torch.zeros_like(rows.domains)
    for _ in range(500):
        name = draw.choice(list(choices))
        draw.choice(requests)[name] = draw.choice(choices[name])
        notes = [Note(0, 0, 5, None, None, r["stops"], r["stoppable_from"]) for r in requests]
        tokens = [draw.choices(range(3), k=request["length"]) for request in requests]
        captured, expected = [request["captured"] for request in requests], []
        for request, own in zip(requests, tokens, strict=True):
            has_ended = own[-1] in request["stops"] and 5 + len(own) >= request["stoppable_from"]
            expected += [5 + n >= request["captured"] for n in range(len(own))]
            expected[-1] &= not has_ended

        ids = ids if draw.random() < 0.9 else torch.zeros_like(ids)
        ids[: len(expected)] = ids.new_tensor([token for own in tokens for token in own])
        rows.arm(Step([], notes, [5] * 4, list(map(len, tokens)), captured), ids)
        assert rows.mask.tolist() == expected + [False] * (8 - len(expected))
        rows.clear()


@pytest.mark.gpu
def test_steps_that_are_replayed_drop_their_stop_tokens_and_count_the_rest():
    draw, device = random.Random(0), torch.device("cuda")
    rows, ending, launches = Rows(8, device), Repeated(device), []
    ids, counted, expected = torch.zeros_like(rows.domains), rows.keys.new_zeros(1), 0

    def end():
        launches.append(None)
        rows.count(counted)
        rows.clear()

    batches = [(3, (1,)), (5, (1,)), (5, (0, 2)), (3, (1,))]
    for size, stops in batches:
        notes = [Note(0, 0, 5, None, None, stops, 0)] * size
        for _ in range(3 * SAME_STEPS):
            tokens = draw.choices(range(3), k=size)
            ids[:size] = ids.new_tensor(tokens)
            rows.arm(Step([], notes, [5] * size, [1] * size, [5] * size), ids)
            goes_on = [token not in stops for token in tokens]
            assert rows.mask.tolist() == goes_on + [False] * (8 - size)
            ending.run(end, size)
            expected += sum(goes_on)
            assert int(counted) == expected and not rows.mask.any()
    assert len(launches) == 3 * (SAME_STEPS + 1)
