"""moe_compress looks keys up by decoder layer, and takes block_hidden for whole layers' outputs."""

import pytest
import torch

import vllm_calib
from helpers.checks.signal_checks import load_sidecar
from helpers.model_outputs import calibrated

pytestmark = pytest.mark.cpu


def test_the_form_for_moe_compress(tiny, tmp_path):
    run = calibrated(tiny("qwen3_moe"), tmp_path / "run", capture="all")  # its layer 0 is dense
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
