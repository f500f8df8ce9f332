"""Every Triton kernel of ours, and the patched MoE kernel, compiles for each target GPU."""

import json
import os
import sys

import pytest

from helpers.processes import ROOT, TESTS, run

pytestmark = pytest.mark.cpu

MOE_KERNEL = "vllm.model_executor.layers.fused_moe.fused_moe.fused_moe_kernel"
HOPPER_ONLY = {
    "vllm_calib.kernels.expert_gemm._expert_gemm_kernel",
    "vllm_calib.kernels.fp8_product.fp8_product",
}
# What one block may have, in KiB. A kernel that wants more compiles, and then fails to launch.
SHARED_MEMORY = {"sm_80": 163, "sm_90a": 227, "sm_100a": 227, "sm_120a": 99}


@pytest.mark.parametrize("words", [[], pytest.param(["--all"], marks=pytest.mark.slow)])
def test_every_kernel_compiles_for_every_target(words, tmp_path):
    run(
        *(
            sys.executable,
            TESTS / "helpers/kernel_cases/compile_kernels.py",
            tmp_path / "found.json",
            *words,
        ),
        CUDA_VISIBLE_DEVICES="",  # or vLLM, finding no driver, would do without Triton
        PYTHONPATH=os.pathsep.join([str(ROOT / "build"), os.environ["PYTHONPATH"]]),
        TRITON_CACHE_DIR=tmp_path / "cache",
    )
    found = json.loads((tmp_path / "found.json").read_text())
    assert "vllm_calib.kernels.expert_epilogue.expert_epilogue" in found["defined"]
    for target, limit in SHARED_MEMORY.items():
        binaries = [binary for binary in found["binaries"] if binary["target"] == target]
        reached = {name for binary in binaries for name in (binary["kernel"], *binary["calls"])}
        unlaunched = set() if target == "sm_90a" else HOPPER_ONLY
        assert set(found["defined"]) - reached == unlaunched, "test_kernels.py must launch each"
        moe = {binary["has_epilogue"] for binary in binaries if binary["kernel"] == MOE_KERNEL}
        assert moe == {True, False}
        for binary in binaries:
            assert binary["is_elf"] and binary["shared_memory"] <= limit * 1024, binary
