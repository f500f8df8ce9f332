"""Read a run's traces, and compare runs."""

import json
import random
import shlex

import numpy as np

from helpers.checks.signal_checks import TOLERANCE, row_errors
from helpers.oracles import signal_oracle
from helpers.processes import write_jsonl
from helpers.tiny_models import VOCABULARY
from vllm_calib import open_run

FLAGS = shlex.split(
    "--capture all --input-cov-gib 0.005 --output-reservoir-cap 8 --block-outputs-subset-size 9 "
    "--max-new-tokens 20 --temperature 0.8 --top-p 0.9 --seed 5 --reasoning-budget 6 "
    "--logits-top-k 4 --chunk-size 3 --max-num-seqs 4 --max-num-batched-tokens 24 "
    "--max-model-len 96 --num-gpu-blocks-override 9"  # requests preempt each other
)


def write_prompts(path, count):
    rng = random.Random(4)
    lengths = [rng.choice([1, 5, 12, 45]) for _ in range(count)]
    texts = [" ".join(f"w{rng.randrange(8, VOCABULARY)}" for _ in range(n)) for n in lengths]
    return write_jsonl(path, [{"prompt": t, "domain": f"d{len(t) % 3}"} for t in texts])


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ids_of(text):
    return [{"<think>": 4, "</think>": 5}.get(word) or int(word[1:]) for word in text.split()]


def sequence_of(row, thinks):
    """The prompt, and the answer without a stop token."""
    user, assistant = (ids_of(message["content"]) for message in row["messages"])
    return [6, *user, 7, *[4] * thinks], assistant


def trace_of(model, rows, thinks):
    """The oracle's view of the tokens that the rows say the model has read."""
    sequences = []
    for row in rows:
        prompt, answer = sequence_of(row, thinks)
        sequences.append(prompt + answer[: row["n_gen_tokens"] - 1])
    return signal_oracle.trace(model, sequences, [row["domain"] for row in rows])


def assert_same_run(found, expected):
    """Traces and counts are equal, and all else agrees to rounding."""

    def files(folder):
        return sorted(
            p.relative_to(folder) for p in folder.rglob("*") if "stats" not in p.parent.name
        )

    for rows in zip(*(read_rows(out / "calib.jsonl") for out in (found, expected)), strict=True):
        assert rows[0] == rows[1], rows
    assert files(found) == files(expected), set(files(found)) ^ set(files(expected))
    assert (found / "calib.jsonl").read_bytes() == (expected / "calib.jsonl").read_bytes()
    for file in expected.glob("calib_logits/*"):
        ours, theirs = np.load(found / "calib_logits" / file.name), np.load(file)
        np.testing.assert_array_equal(ours["token_ids"], theirs["token_ids"])
        np.testing.assert_allclose(ours["top_logprobs"], theirs["top_logprobs"], 2**-9)
    ours, theirs = open_run(found), open_run(expected)
    for key in "tokens", "domains", "identity", "data", "bos_token_id":
        assert ours.manifest[key] == theirs.manifest[key]
    for name in theirs.manifest["statistics"]:
        sites = ours.statistic(name)
        for site, fields in theirs.statistic(name).items():
            for field, array in fields.items():
                if array.dtype == np.int64:
                    np.testing.assert_array_equal(sites[site][field], array)
                else:
                    assert row_errors(sites[site][field], array).max() <= TOLERANCE
