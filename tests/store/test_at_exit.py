"""A live engine's last commit may come as Python exits, when no thread can be started."""

import sys

import torch

from helpers.processes import TESTS, run
from vllm_calib import open_run

SCRIPT = """
import atexit, sys
from pathlib import Path
from vllm_calib.exports.sidecars import export_sidecars
from vllm_calib.store.run import open_run, read_pieces
from vllm_calib.store.writer import write_record

def copy(old, folder):
    folder.mkdir()
    with write_record(folder / "calib.stats") as draft:
        draft.facts = old.facts.without_files()
        for site, file in old.facts.statistics["input-covariance"].parts.items():
            draft.add_part("input-covariance", site, read_pieces(old.path, file))
    export_sidecars(draft.run, folder / "sidecars")

copy(open_run(sys.argv[1]), Path(sys.argv[2], "before"))
atexit.register(copy, open_run(sys.argv[1]), Path(sys.argv[2], "at-exit"))
"""


def test_a_record_and_its_exports_are_the_same(tmp_path):
    run(sys.executable, "-c", SCRIPT, TESTS / "fixtures/run-v1-all", tmp_path)
    folders = tmp_path / "before", tmp_path / "at-exit"
    before, at_exit = (open_run(folder).manifest["statistics"] for folder in folders)
    assert before == at_exit
    before, at_exit = (torch.load(f / "sidecars/covariance.pt")["sigma_in"] for f in folders)
    assert before
    torch.testing.assert_close(before, at_exit, rtol=0, atol=0)
