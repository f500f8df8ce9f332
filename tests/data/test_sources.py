"""Several sources, folders of shards, and files that could be misread."""

import bz2
import json
import lzma
from collections import Counter

import datasets
import pandas as pd
import pyarrow
import pyarrow.feather
import pytest

from helpers.processes import write_jsonl
from vllm_calib import CalibError
from vllm_calib.data.files import Data, Source, parse_columns
from vllm_calib.data.hub import find_mix

TEXTS = [f"Line {number} é" for number in range(12)]
RECORDS = [{"text": text} for text in TEXTS]
CHAT = [{"role": "user", "content": 'It\'s "hot"'}, {"role": "assistant", "content": "Yes,\nvery"}]


def texts(place, **reading):
    return [row.text for row in Data(Source(place, **reading)).rows]


def remarks(place, **reading):
    found = Data(Source(place, **reading)).overviews
    return "\n".join(line for overview in found for line in overview.not_read())


def test_several_sources_are_read_in_turn(tmp_path):
    a, b = write_jsonl(tmp_path / "a.jsonl", RECORDS[:5]), tmp_path / "b.json"
    b.write_text(json.dumps(TEXTS[5:]))
    assert texts([a, b]) == TEXTS
    assert Data(Source([a, b])).name == "a.jsonl + b.json"
    assert len({Data(Source(places)).sha256 for places in ([a, b], [b, a], a, b)}) == 4
    assert "b.json: any row, since --max-prompts" in remarks([a, b], most=5)
    b.write_text("[]")
    with pytest.raises(CalibError, match=r"b\.json holds no text"):
        texts([a, b])


def test_a_folder_or_a_glob_of_shards(tmp_path):
    (folder := tmp_path / "set [1]" / "data").mkdir(parents=True)
    for number, record in enumerate(RECORDS):
        write_jsonl(folder / f"part-{number}.jsonl", [record])
    for name in "README.md", ".hidden.txt", "plot.png":
        (folder.parent / name).write_text("About the data")
    assert texts(folder.parent) == texts(f"{tmp_path}/*/**/part-*.jsonl") == TEXTS
    assert remarks(folder.parent) == f"Not read in set [1]: '{folder.parent}/plot.png'"
    write_jsonl(folder / "train-0.jsonl", RECORDS[:1])
    write_jsonl(folder / "test-0.jsonl", RECORDS[1:2])
    assert (texts(folder), texts(folder, split="test")) == (TEXTS[:1], TEXTS[1:2])
    assert "part-0.jsonl" in remarks(folder)
    with pytest.raises(CalibError, match="no file has the split 'dev'"):
        texts(folder, split="dev")
    with pytest.raises(CalibError, match="no file matches"):
        texts(f"{tmp_path}/*.csv")


def test_what_datasets_and_arrow_save(tmp_path):
    whole = datasets.Dataset.from_list(RECORDS)
    whole.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda _: {"text": "a cache beside the rows"})
    datasets.DatasetDict(train=whole, test=whole.select([7, 2])).save_to_disk(tmp_path / "two")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.arrow")
    for place in "one", "two", "a.arrow", "one/data-*.arrow":
        assert texts(tmp_path / place) == TEXTS
    assert texts(tmp_path / "two", split="test") == [TEXTS[7], TEXTS[2]]
    with pytest.raises(CalibError, match="no split 'dev'"):
        texts(tmp_path / "two", split="dev")


def test_arrow_s_maps_and_json(tmp_path):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"default": None}}}
    written = pyarrow.array([json.dumps(tool)], pyarrow.json_())
    turns = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))
    columns = {
        "messages": pyarrow.array([CHAT], turns),
        "tools": pyarrow.ListArray.from_arrays([0, 1], written),
    }
    pyarrow.feather.write_feather(pyarrow.table(columns), tmp_path / "a.arrow")
    (row,) = Data(Source(tmp_path / "a.arrow")).rows
    assert (row.messages, row.tools) == (CHAT, [tool])


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("zst", lambda raw: pyarrow.compress(raw, "zstd", asbytes=True)),
        ("xz", lzma.compress),
        ("bz2", bz2.compress),
    ],
)
def test_a_packed_file_is_read_whole_or_refused(suffix, pack, tmp_path):
    raw = write_jsonl(tmp_path / "a.jsonl", RECORDS).read_bytes()
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(pack(raw) * 2)
    assert texts(path) == TEXTS * 2
    path.write_bytes(pack(raw) + pack(raw)[:-9])
    with pytest.raises(CalibError, match="cannot read"):
        texts(path)


def test_utf8_as_a_suffix(tmp_path):
    (tmp_path / "wiki.utf8").write_text(TEXTS[0])
    (corpus,) = Data(Source(tmp_path / "wiki.utf8")).rows
    assert list(corpus.blocks()) == TEXTS[:1]
    assert texts(write_jsonl(tmp_path / "a.jsonl.utf8", RECORDS)) == TEXTS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[{"text": "a", "id": 36893488147419103232, "x": NaN, "y": -Infinity}]', ["a"]),
        ('{"items": ["x"], "text": "a"}\n{"items": ["y"], "text": "b"}', ["a", "b"]),
        ('{"examples": ["x"], "text": "a"}', ["a"]),
        ('{"version": 2, "data": [{"text": "a"}], "test": ["b"]}', ["a"]),
    ],
)
def test_json_that_could_be_misread(content, expected, tmp_path):
    (path := tmp_path / "a.json").write_text(content)
    assert texts(path) == expected
    assert ("'test', beside the list" in remarks(path)) == ("test" in content)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_of_many_pieces_and_larger_than_any_row(indent, tmp_path):
    records = [{"n": n / 7, "text": "é\n" + "ab" * (n * 7919 % 40_000)} for n in range(450)]
    (path := tmp_path / "a.json").write_text(json.dumps({"v": 1, "data": records}, indent=indent))
    assert path.stat().st_size > 1 << 24
    assert texts(path) == [record["text"] for record in records]


def test_messages_as_pandas_saves_them(tmp_path):
    table = pd.DataFrame({"messages": [CHAT], "prompt": [CHAT[:1]], "completion": [CHAT[1:]]})
    for columns in ["messages"], ["prompt", "completion"]:
        table[columns].to_csv(path := tmp_path / "a.csv")
        assert [row.messages for row in Data(Source(path)).rows] == [CHAT]
        assert remarks(path) == ""


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "who,said\nuser,Hi\nassistant,Ho\n", "a.csv:2: .* row of data.*--column"),
        ("a.csv", "who,said\n\nuser,Hi\n\nassistant,Ho\n", "a.csv:3: .* row of data"),
        ("a.csv", "user,Is it late?\nassistant,Yes.\n", "a.csv:1: .* row of data"),
        ("a.csv", "kind,body\nnews,Rain\ntext,Sun\nnews,Wind\n", "a.csv:3: .* row of data"),
        ("a.csv", "word\nsun\ntext\nrain\n", "a.csv:3: .* row of data"),
        ("a.tsv", 'text\tn\n"Go\t1\nOn\t2\nA 6" nail\t3\n', "a.tsv:2: a quote"),
        ("a.tsv", 'text\tn\n"Go\t1\nOn\t2\nIt is 6"\t3\n', "a.tsv:2: a quote joins 3 lines"),
        ("a.csv", 'n,text\n1,"Go\n\n2,It is 6"\n', "a.csv:2: a quote joins 3 lines"),
        ("a.json", '{"data": [{"text": "a"}], "text": "b"}', "one row .* or the rows in 'data'"),
        ("a.csv", "messages\n\"[{'role': 'user'}\n {'role': 'user'}]\"\n", "must hold JSON"),
    ],
)
def test_a_file_that_could_be_misread_names_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(CalibError, match=cause):
        texts(tmp_path / name)


def test_cells_of_several_lines_stay_whole(tmp_path):
    cells = ["f(a,b)\nend", 'Say "hi"', "Well, well\nthen"]
    pd.DataFrame({"text": cells, "n": 1}).to_csv(path := tmp_path / "a.csv", index=False)
    assert texts(path) == cells
    assert "a quote joins 2 lines" in remarks(path)
    path.write_text("Exported,today\n\nwho,said\nuser,Hi\n")
    assert texts(path, columns=parse_columns("said")) == ["Hi"]
    assert "'Exported,today', above the header" in remarks(path, columns=parse_columns("said"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_the_limit_on_nesting(name, tmp_path):
    def write(depth):
        nested = "[" * depth + "]" * depth
        row = f"messages\n{nested}" if name == "a.csv" else f'{{"text": "a", "x": {nested}}}'
        (tmp_path / name).write_text(row)
        return tmp_path / name

    assert name == "a.csv" or texts(write(99)) == ["a"]
    for depth in 101, 100_000:
        with pytest.raises(CalibError, match="nested over 100 deep"):
            texts(write(depth))


def test_the_second_built_in_mix(tmp_path, monkeypatch):
    """Folders with the datasets' names stand in for them."""
    later = [{"role": "user", "content": "More"}, {"role": "assistant", "content": "Later"}]
    record = dict.fromkeys(("problem", "instruction", "prompt", "inputs", "text", "title"), "Ask")
    record |= {"system": "SYSTEM: Use f.\n", "chat": "USER: Go\non\n\nASSISTANT: No <|endoftext|>"}
    monkeypatch.chdir(tmp_path)
    configs = {}
    for part in json.loads(find_mix("qwen3-pretrain-mix-v2").read_text()):
        subset, split = part.get("subset", "default"), part.get("split", "train")
        chat = [{"role": "system", "content": "Rules"}, *CHAT, *later]
        chat = json.dumps(chat) if split == "xml" else chat
        (folder := tmp_path / part["dataset"]).mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / f"{subset}.jsonl", [record | {"messages": chat}] * 12)
        files = [{"split": split, "path": f"{subset}.jsonl"}]
        configs.setdefault(folder, []).append({"config_name": subset, "data_files": files})
        (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs[folder])}\n---\n")
    rows = list(Data(Source("qwen3-pretrain-mix-v2", most=100, answers=False)).rows)
    answered = {"mot_math": 12, "mot_code": 12, "mot_science": 8, "swe_smith": 12}
    asked = {"tulu3": 11, "math": 9, "multilingual": 8, "function_calling": 8}
    asked |= dict.fromkeys(("qa", "creative", "fineweb", "papers"), 5)
    assert Counter(row.domain for row in rows if row.messages == CHAT) == answered
    assert Counter(row.domain for row in rows if len(row.messages) == 1) == asked
    prompts = {row.domain: row.messages[0]["content"] for row in rows}
    assert prompts["function_calling"] == "Use f.\n\nGo\non"
