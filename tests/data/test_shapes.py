"""Each shape of row gives the conversation that it stands for, and nothing is lost in silence."""

import json

import pytest

from helpers.processes import write_jsonl
from vllm_calib import CalibError
from vllm_calib.data.files import Data, Source, parse_columns
from vllm_calib.data.rows import Chat


def said(role, content, **more):
    return {"role": role, "content": content} | more


ASK, REPLY, RULE = "What melts first?", "The butter.", "Keep it short."
Q, A, S = said("user", ASK), said("assistant", REPLY), said("system", RULE)
EARLIER = [said("user", "Hello"), said("assistant", "Good day")]
NOTE = "Butter and wax lie in the sun."
WEIGH = {"name": "weigh", "arguments": {"thing": "wax"}}
CALL = said("assistant", "", tool_calls=[{"type": "function", "function": WEIGH}])


@pytest.fixture
def read(tmp_path):
    def read(*records, column=None, **reading):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        return Data(Source(path, parse_columns(column), **reading))

    return read


def contents(data):
    return [row.messages if isinstance(row, Chat) else row.text for row in data.rows]


def turns(role_key, text_key, *roles):
    return [{role_key: r, text_key: t} for r, t in zip(roles, (ASK, REPLY), strict=True)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": ASK, "input": "", "output": REPLY}, [Q, A]),
        ({"Instruction": ASK, "Input": float("nan"), "Response": REPLY}, [Q, A]),
        ({"instruction": "", "input": ASK, "output": REPLY}, [Q, A]),
        ({"instruction": ASK, "input": NOTE}, [said("user", f"{ASK}\n\n{NOTE}")]),
        ({"instruction": ASK, "context": NOTE}, [said("user", f"{ASK}\n\n{NOTE}")]),
        ({"question": ASK, "context": NOTE}, [said("user", f"{NOTE}\n\n{ASK}")]),
        ({"query": ASK, "context": [NOTE, RULE]}, [said("user", f"{NOTE}\n\n{RULE}\n\n{ASK}")]),
        ({"instruction": ASK, "output": REPLY, "text": f"## {ASK}\n## {REPLY}"}, [Q, A]),
        ({"instruction": ASK, "output": REPLY, "prompt": f"## {ASK}\n## {REPLY}"}, [Q, A]),
        ({"instruction": ASK, "history": [["Hello", "Good day"]]}, [*EARLIER, Q]),
        ({"instruction": ASK, "output": REPLY, "system": RULE}, [S, Q, A]),
        ({"instruction": "", "output": REPLY}, [said("user", ""), A]),
        *(
            ({"prompt": ASK, key: REPLY}, [Q, A])
            for key in ("completion", "answer", "response", "assistant", "chosen", "solution")
        ),
        ({"question": ASK, "answer": 0}, [Q, said("assistant", "0")]),
        ({"question": ASK, "prompt": ASK, "user": 82}, [Q]),
        ({"prompt": ASK, "answer": REPLY, "reasoning": NOTE}, [Q, A | {"reasoning": NOTE}]),
        ({"prompt": [S, Q], "completion": [A]}, [S, Q, A]),
        ({"prompt": ASK, "chosen": [Q, A], "rejected": [Q, EARLIER[1]]}, [Q, A]),
        ({"prompt": [S, Q], "chosen": [Q, A]}, [S, Q, A]),
        ({"prompt": "Hello", "chosen": [*EARLIER, Q, A]}, [*EARLIER, Q, A]),
        ({"prompt": ASK, "chosen": [*EARLIER, Q, A]}, [*EARLIER, Q, A]),
        ({"prompt": [S, Q], "chosen": [*EARLIER, Q, A]}, [S, *EARLIER, Q, A]),
        ({"chosen": [Q, A], "rejected": EARLIER}, [Q, A]),
        ({"chosen": NOTE, "rejected": RULE}, NOTE),
        ({"conversations": [Q], "chosen": {"from": "gpt", "value": REPLY}}, [Q, A]),
        ({"conversations": turns("from", "value", "human", "gpt"), "system": RULE}, [S, Q, A]),
        ({"conversation": turns("Speaker", "Text", "USER", "Bot")}, [Q, A]),
        ({"conversation": [{"output": REPLY, "input": ASK, "system": RULE}]}, [S, Q, A]),
        ({"conversations": json.dumps([Q, A])}, [Q, A]),
        ({"contents": [{"role": "user", "parts": [{"text": ASK}]}]}, [Q]),
        ({"messages": turns("role", "content", "Human", "model")}, [Q, A]),
        ({"messages": [said("developer", RULE), Q]}, [S, Q]),
        ({"messages": [Q, A], "system_prompt": RULE}, [S, Q, A]),
        ({"messages": [S, Q], "system": RULE}, [S, Q]),
        ({"messages": [Q, {"from": "function_call", "value": json.dumps(WEIGH)}]}, [Q, CALL]),
        ({"messages": [Q, said("assistant", "", function_call=WEIGH)]}, [Q, CALL]),
    ],
)
def test_a_shape_gives_its_conversation(record, expected, read):
    assert contents(read(record)) == [expected]


def test_a_run_that_generates_leaves_out_a_separate_answer(read):
    records = [
        {"instruction": ASK, "output": REPLY, "response": NOTE},
        {"prompt": [Q], "completion": [A]},
        {"chosen": [Q, A]},
        {"messages": [Q, A]},
    ]
    assert contents(read(*records, answers=False)) == [[Q], [Q], [Q], [Q, A]]


@pytest.mark.parametrize(
    ("record", "advice", "expected"),
    [
        ({"user": "ann7", "question": ASK}, "prompt=question", [Q]),
        ({"prompt": ASK, "input": NOTE}, "prompt=prompt", [Q]),
        ({"prompt": ASK, "answer": "B", "response": REPLY}, "answer=response", [Q, A]),
        ({"messages": [Q], "conversations": EARLIER}, "messages=conversations", EARLIER),
        ({"messages": [S, Q], "system": NOTE}, "system=", [S, Q]),
    ],
)
def test_two_readings_stop_the_run_and_its_advice_works(record, advice, expected, read):
    with pytest.raises(CalibError, match=f"a.jsonl:1: .*--column {advice}"):
        read(record)
    assert contents(read(record, column=advice)) == [expected]


def test_chosen_columns(read):
    record = {"task": ASK, "input": NOTE, "gold": REPLY, "output": RULE}
    chosen = read(record, column=["instruction=task", "answer=gold"])
    assert contents(chosen) == [[said("user", f"{ASK}\n\n{NOTE}"), A]]
    assert contents(read(record, column=["prompt=task", "output="])) == [[Q]]
    assert contents(read(record, column="output")) == [RULE]
    with pytest.raises(CalibError, match="task is read as text already"):
        parse_columns(["task", "gold"])


def test_for_self_traces_a_prompt_outranks_the_rest(read):
    records = {"id": 1}, {"prompt": ASK, "input": NOTE, "messages": EARLIER}, {"messages": EARLIER}
    assert contents(read(*records, prompts_first=True)) == [[Q], EARLIER]


def test_the_overview_names_the_shape_and_what_was_not_read(read):
    record = {"id": "7", "instruction": ASK, "output": REPLY, "article": NOTE}
    (overview,) = read(record, record, {"text": NOTE}).overviews
    assert overview.read() == [
        "Read a.jsonl: 2 x Alpaca (instruction, output); 1 x text (text)",
        f"  First: user '{ASK}', assistant '{REPLY}'",
    ]
    assert overview.not_read() == [
        f"Not read in a.jsonl: 'article' ({2 * len(NOTE)} characters). --column can choose a key"
    ]


def test_a_row_that_counts_as_empty_but_holds_text_is_named(read):
    (overview,) = read({"instruction": "", "output": REPLY}).overviews
    assert "1 x an answer to an empty prompt" in overview.read()[0]
    hidden = {"text": "", "body": NOTE * 2}
    assert "'body'" in read({"text": NOTE * 100}, hidden).overviews[0].not_read()[0]
    with pytest.raises(CalibError, match=r"holds no text.*'body'"):
        read(hidden)
    with pytest.raises(CalibError, match=r"a.jsonl:2: a row needs .*'dialogue'"):
        read({"text": NOTE}, {"dialogue": NOTE})
