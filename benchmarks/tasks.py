"""The share of seeded reasoning-gym tasks that each model answers rightly.

The first model is the original, and each other's change from it is paired by question. A folder is
served by vLLM, and a GGUF file by llama-server, which must be on PATH. It needs
`pip install reasoning-gym`. Replies that are in --work already are not generated again.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import requests

import raw_results

TASKS: dict[str, dict[str, int]] = {
    "chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 3},
    "products": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2},
    "gcd": {"max_value": 40},
    "simple_equations": {"min_terms": 2, "max_terms": 2, "max_value": 12},
    "lcm": {"max_value": 12},
}
"""With settings that are easy enough for a model of 1B. Each answer is a whole number."""
SYSTEM = "Reply with one short sentence: The final answer is ..."
"""It also displaces a template's own system prompt, which may print the date."""
NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
HOST, SERVED_NAME, CONTEXT = "127.0.0.1", "model", 512


class Question(NamedTuple):
    task: str
    text: str
    answer: int


def questions(tasks: list[str], count: int, seed: int) -> list[Question]:
    """Draw so many of each task. One that is drawn twice counts once."""
    import reasoning_gym  # type: ignore[import-not-found]

    drawn = (
        Question(task, entry["question"], int(entry["answer"]))
        for task in tasks
        # An entry's own seed is the dataset's plus its index, so near seeds would share entries.
        for entry in reasoning_gym.create_dataset(task, size=count, seed=seed << 20, **TASKS[task])
    )
    return list(dict.fromkeys(drawn))


def is_right(reply: str, answer: int) -> bool:
    """Tell whether a reply's last number is the answer."""
    numbers = NUMBER.findall(reply)
    return bool(numbers) and float(numbers[-1].replace(",", "")) == answer


def server_command(model: Path, given: argparse.Namespace) -> list[Any]:
    if model.is_dir():
        words = [Path(sys.executable).with_name("vllm"), "serve", model]  # which needs no GPU
        return [*words, "--served-model-name", SERVED_NAME, "--max-model-len", CONTEXT]
    words = ["llama-server", "--model", model, "--jinja", "--threads", given.threads]
    return [*words, "--parallel", given.parallel, "--ctx-size", CONTEXT * given.parallel]


@contextmanager
def serving(command: list[Any], log: Path) -> Iterator[str]:
    """Start a server on a free port of this machine, and give its address once it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", HOST, "--port", str(port)]
    with log.open("w") as file:
        server = subprocess.Popen(words, stdout=file, stderr=file, start_new_session=True)
    try:
        while not is_ready(url := f"http://{HOST}:{port}"):
            if server.poll() is not None:
                raise SystemExit(f"the server did not start: see {log}")
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def request(method: str, url: str, body: Any = None) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False  # a proxy cannot reach the server
        return session.request(method, url, json=body)


def is_ready(url: str) -> bool:
    try:
        return request("GET", f"{url}/health").ok
    except requests.ConnectionError:
        return False


def ask(url: str, most_tokens: int, question: str) -> dict[str, Any]:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    body = {"model": SERVED_NAME, "messages": messages, "temperature": 0, "max_tokens": most_tokens}
    if not (response := request("POST", f"{url}/v1/chat/completions", body)).ok:
        raise SystemExit(f"the server refused {question!r}: {response.text}")
    (choice,) = response.json()["choices"]
    text, is_cut = choice["message"]["content"] or "", choice["finish_reason"] == "length"
    return {"question": question, "text": text, "is_cut": is_cut}


def replies(model: Path, asked: list[Question], given: argparse.Namespace) -> list[dict[str, Any]]:
    """Give the model's greedy reply to each question, and keep each new one in --work."""
    key = str([model.resolve(), model.stat().st_mtime_ns, SYSTEM, given.max_tokens])
    file = given.work / f"{model.name}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    known = {reply["question"]: reply for reply in map(json.loads, lines)}
    if new := [question.text for question in asked if question.text not in known]:
        with (
            serving(server_command(model, given), file.with_suffix(".log")) as url,
            ThreadPoolExecutor(given.parallel) as pool,
            file.open("a") as kept,
        ):
            for reply in pool.map(partial(ask, url, given.max_tokens), new):
                known[reply["question"]] = reply
                print(json.dumps(reply), file=kept, flush=True)
    return [known[question.text] for question in asked]


def with_error(values: np.ndarray) -> list[float | None]:
    """Give their mean, and its standard error if there are several."""
    error = round(float(values.std(ddof=1)) / len(values) ** 0.5, 4) if len(values) > 1 else None
    return [round(float(values.mean()), 4), error]


def scores(
    asked: list[Question], marks: np.ndarray, earlier: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Give the share that is right, and its paired change from that of each earlier model."""
    tasks = np.array([question.task for question in asked])
    return {
        "right": with_error(marks),
        "change_from": {name: with_error(marks - other) for name, other in earlier.items()},
        "by_task": {
            task: with_error(marks[tasks == task]) for task in dict.fromkeys(tasks.tolist())
        },
        "by_question": "".join(str(int(mark)) for mark in marks),
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="folders and GGUF files")
    parser.add_argument("--work", type=Path, required=True, help="a folder for replies and logs")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--count", type=int, default=200, help="the questions of each task")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=64, help="of a reply")
    parser.add_argument("--parallel", type=int, default=16, help="the requests at a time")
    parser.add_argument("--threads", type=int, default=1, help="for llama-server")
    raw_results.add_flag(parser)
    given = parser.parse_args()
    if missing := [str(model) for model in given.models if not model.exists()]:
        parser.error(f"no such file or folder: {', '.join(missing)}")
    if len({model.name for model in given.models}) < len(given.models):
        parser.error("the models are listed by their names, which must differ")
    return given


def main() -> None:
    given = parse()
    given.work.mkdir(parents=True, exist_ok=True)
    asked = questions(given.tasks, given.count, given.seed)
    results: dict[str, Any] = {}
    earlier: dict[str, np.ndarray] = {}
    for model in given.models:
        replied = replies(model, asked, given)
        pairs = zip(replied, asked, strict=True)
        marks = np.array([is_right(reply["text"], q.answer) for reply, q in pairs], dtype=float)
        results[model.name] = scores(asked, marks, earlier)
        results[model.name]["cut_replies"] = sum(reply["is_cut"] for reply in replied)
        earlier[model.name] = marks
        print(model.name, results[model.name], file=sys.stderr)
        raw_results.write(given, {"questions": len(asked), "models": results})


if __name__ == "__main__":
    main()
