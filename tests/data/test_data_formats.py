"""The same rows, in every format and as people save them."""

import csv
import gzip
import io
import json
import pickle
import tracemalloc
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest

from helpers.processes import write_jsonl
from vllm_calib import CalibError
from vllm_calib.data.files import Data, Source, parse_columns
from vllm_calib.data.hub import find_mix
from vllm_calib.data.rows import Chat, Text, TokenIds

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": 'Hé; "ho"'}]
RECORDS = [
    {"text": 'One, two;\t"three"\n\nand 中文', "domain": "web"},
    {"text": "", "domain": "empty"},
    {"messages": CHAT, "domain": "chat"},
    {"prompt_token_ids": [1, 2, 3]},
    {"system_prompt": "Be brief.", "question": "NA"},
]
ROWS = [
    Text("", RECORDS[0]["text"], "web"),
    Chat("", CHAT, None, "chat"),
    TokenIds("", [1, 2, 3]),
    Chat("", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "NA"}]),
]
COLUMNS = ["text", "domain", "messages", "prompt_token_ids", "system_prompt", "question"]


def rows(place, **reading):
    return [replace(row, where="") for row in Data(Source(str(place), **reading)).rows]


def table(separator=",", header=COLUMNS):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerow(header)
    for record in RECORDS:
        cells = (record.get(column, "") for column in COLUMNS)
        writer.writerow(json.dumps(cell) if isinstance(cell, list) else cell for cell in cells)
    return text.getvalue()


TEXTS = {
    "a.jsonl": "".join(json.dumps(record) + "\n\n" for record in RECORDS),
    "list.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.CSV": "sep=;\n" + table(";") + ";;;;;\n\n",
    "fenced.csv": f"```csv\n{table()}```\n",
    "title.csv": "Prompts, second batch\n\n"
    + table("|", [f" {c.upper().replace('_', ' ')}" for c in COLUMNS]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_format_however_it_was_saved(name, tmp_path):
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"):
        (path := tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
        (packed := tmp_path / f"{name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        assert rows(path) == rows(packed) == ROWS
        assert Data(Source(str(path))).skipped == 1


def test_parquet_pickle_and_a_dataset(tmp_path):
    (tmp_path / "set").mkdir()
    pd.DataFrame(RECORDS).to_parquet(parquet := tmp_path / "set" / "test.parquet")
    assert rows(parquet) == rows(f"hf:{tmp_path}/set", split="test") == ROWS
    assert rows(f"hf:{tmp_path}/set", split="test", most=2) == ROWS[:2]
    with pytest.raises(CalibError, match=r"cannot read hf:.*split"):
        rows(f"hf:{tmp_path}/set")
    for content in pd.read_parquet(parquet).drop(index=2), RECORDS[:2] + RECORDS[3:]:
        (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        assert rows(path, allow_pickle=True) == ROWS[:1] + ROWS[2:]
    with pytest.raises(CalibError, match="--allow-pickle"):
        rows(path)


def test_columns_by_another_name(tmp_path):
    (path := tmp_path / "a.csv").write_text("Body,text,Source\nHi,no,web\n")
    assert rows(path, columns=parse_columns("body")) == [Text("", "Hi")]
    chosen = parse_columns(["prompt=BODY", "domain=source"])
    assert rows(path, columns=chosen) == [Chat("", CHAT[:1], None, "web")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"turns": CHAT}, {"turns": [4]}])
    assert rows(path, columns=parse_columns("turns")) == [Chat("", CHAT), TokenIds("", [4])]


def test_a_fence_ends_only_a_table_that_began_with_one(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\nOne\n```\n")
    assert rows(path) == [Text("", "One"), Text("", "```")]
    path.write_text('```\ntext\n"One\n```\nTwo"\n```\n\n')
    assert rows(path) == [Text("", "One\n```\nTwo")]
    path.write_text("```csv\ntext\nOne\n```\nAsk for more\n")
    with pytest.raises(CalibError, match=r"a\.csv:5: text follows the ```"):
        rows(path)


def test_one_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "a.csv").write_text('text\nOne, two\n"Three\nfour"\n')
    assert rows(path) == [Text("", "One, two"), Text("", "Three\nfour")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b'text,domain\n"a\nb",c\nd,e,f\n', "a.csv:4: 3 cells under 2"),
        ("a.csv", b'text,domain\na,b\n"open,c\nd,e\n', "a.csv:3: a quote"),
        ("a.csv", b"messages\n[{]\n", "a.csv:2: messages must hold JSON"),
        ("a.csv", b"body\nhello\n", "a.csv:1: no header .* --column"),
        ("a.csv", b"text,Text\na,b\n", "a.csv:1: two columns"),
        ("a.csv", b"text\nfine\ncaf\xe9\n", "a.csv:3: this is not utf-8"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }\n]', "a.json:3: row 2 is not JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 5}\n]', "a.json:3: row 2: text must be text"),
        ("a.json", b'[{"text": "a"},', "row 2 is not JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n', mtime=0)[:-9], "cannot read .*ended"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', r"a.jsonl:1: .* name in \.json"),
        ("a.parquet", b"PAR1", "cannot read"),
        ("a.mix.json", b'[{"domain": "a"}]', "cannot read the mix .*share"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_place_and_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CalibError, match=cause):
        rows(tmp_path / name, most=9)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_huge_row_is_refused_without_being_read(name, tmp_path):
    with gzip.open(path := tmp_path / f"{name}.gz", "wb", compresslevel=1) as file:
        file.write(b"text\n" if name == "a.csv" else b'\n{"text": "')
        for _ in range(200):
            file.write(b"a" * (1 << 20))
    tracemalloc.start()
    with pytest.raises(CalibError, match=":2: this row has over 16,777,216"):
        rows(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


def test_the_built_in_mix(tmp_path, monkeypatch):
    """A folder with a dataset's name stands in for it."""
    fields = {
        "tulu3": "messages",
        "math": "problem",
        "code": "instruction",
        "qa": "instruction",
        "creative": "prompt",
        "multilingual": "inputs",
        "fineweb": "text",
        "papers": "title",
    }
    monkeypatch.chdir(tmp_path)
    for part in json.loads(find_mix("qwen3-pretrain-mix").read_text()):
        values = [f"{part['domain']}-{number} " * 300 for number in range(40)]
        if part["domain"] == "tulu3":
            values = [[CHAT[1] | {"role": "system"}, CHAT[0] | {"content": v}] for v in values]
        (tmp_path / part["dataset"]).mkdir(parents=True)
        records = [{fields[part["domain"]]: value, "context": "Because."} for value in values]
        write_jsonl(tmp_path / part["dataset"] / "train.jsonl", records)

    def mix(**reading):
        return rows("qwen3-pretrain-mix", **{"seed": 1} | reading)

    whole = mix(most=100)
    assert [Counter(row.domain for row in whole)[name] for name in fields] == [
        30,
        15,
        15,
        10,
        10,
        10,
        5,
        5,
    ]
    prompts = {row.domain: row.messages[0]["content"] for row in whole}
    assert all(f"{domain}-" in prompt for domain, prompt in prompts.items())
    assert prompts["qa"].endswith("\n\nBecause.")
    assert len(prompts["fineweb"].partition("\n\n")[2]) in (1999, 2000)
    assert mix(most=37) + mix(first=37, most=100) == whole != mix(most=100, seed=2)
    with pytest.raises(CalibError, match="tulu-3-sft-mixture has only 40 prompts"):
        mix(most=200)
