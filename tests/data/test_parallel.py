"""Tokenizing on several cores changes no prompt, and leaves nothing behind."""

import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

from helpers.chat_models import config_of, prompt_texts, save_byte_model
from helpers.processes import write_jsonl
from vllm_calib import CalibError
from vllm_calib.data.parallel import in_parallel


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})


def test_order_errors_and_an_early_end(tmp_path, imports_done):
    config = config_of(save_byte_model(tmp_path / "model"))
    rows = [{"prompt": f"Row {number}"} for number in range(1800)]
    path, book = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a.txt"
    book.write_text(text := "".join(f"Line {number}.\n" for number in range(60)))
    expected = [f"<user>Row {number}</user><assistant>" for number in range(1800)]
    windows = [text[:512], text[512:]]
    assert prompt_texts(config, [book, path, book]) == windows + expected + windows

    before = set(threading.enumerate()), multiprocessing.active_children()
    assert prompt_texts(config, [book, path], most=1500) == windows + expected[:1498]
    rows[1500] = rows[1790] = {"prompt": "\ud83d"}
    with pytest.raises(CalibError, match=r"a.jsonl:1501: .*surrogate"):
        prompt_texts(config, write_jsonl(path, rows))
    assert (set(threading.enumerate()), multiprocessing.active_children()) == before


def test_it_reads_only_a_little_ahead():
    numbers = iter(range(200))
    results = in_parallel(lambda number: (number, os.getpid()), ((n, 1) for n in numbers))
    found = [next(results) for _ in range(50)]
    results.close()
    assert [number for number, _ in found] == list(range(50))
    assert os.getpid() not in {pid for _, pid in found[1:]}
    assert next(numbers) <= 60


def test_a_killed_worker_is_an_error():
    def work(number):
        if number == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(CalibError, match="was killed"):
        list(in_parallel(work, ((number, 1) for number in range(20))))


def test_workers_end_with_a_killed_driver():
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def drive():
        for number in in_parallel(abs, ((number, 1) for number in range(99))):
            if number == 9:
                started.set()
                time.sleep(60)

    (driver := context.Process(target=drive)).start()
    assert started.wait(60)
    assert len(psutil.Process(driver.pid).children()) == 3
    driver.kill()
    assert multiprocessing.connection.wait([driver.sentinel], 30)  # they all hold this pipe
    driver.join()
