"""The .pt files of a finished run, exported again."""

import shutil

import pytest
import torch

import vllm_calib
from helpers.checks.signal_checks import load_sidecar
from helpers.model_outputs import calibrated

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """Its layer 0 is dense."""
    return calibrated(tiny("qwen3_moe"), tmp_path_factory.mktemp("all") / "run", capture="all")


def test_the_form_for_moe_compress(run, tmp_path):
    """It looks keys up by decoder layer, and takes block_hidden for whole layers' outputs."""
    ours, theirs = run / "sidecars", tmp_path / "theirs"
    vllm_calib.export("sidecars", run, theirs, for_moe_compress=True)
    for name, field, version in (
        ("covariance", "sigma_in", 2),
        ("wanda_scalar_row", "sigma_x_g_squared", 1),
    ):
        by_rank, by_layer = (load_sidecar(f / f"{name}.pt", version)[field] for f in (ours, theirs))
        shifted = {(rank + 1, *rest): value for (rank, *rest), value in by_rank.items()}
        torch.testing.assert_close(by_layer, shifted, rtol=0, atol=0)
    assert not (theirs / "block_hidden").exists()
    assert load_sidecar(theirs / "moe_block_outputs/layer_0002.pt").layer_idx == 2


@pytest.mark.parametrize(
    "damaged",
    [
        lambda content: content[:-4] + b"\0\0\x80\x3f",
        lambda content: content[:9] + b"?" + content[10:],
        lambda content: content[:-4],
        lambda content: b"",
    ],
    ids=["a sum", "the header", "cut short", "empty"],
)
def test_a_damaged_covariance_gives_no_file(damaged, run, tmp_path):
    stats = shutil.copytree(run / "calib.stats", tmp_path / "calib.stats")
    path = max(stats.glob("input-covariance.*"))
    path.write_bytes(damaged(path.read_bytes()))
    with pytest.raises(vllm_calib.CalibError, match=f"{path.name} is damaged"):
        vllm_calib.export("sidecars", tmp_path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [stats]
