"""Compile the kernels for each target GPU, on a machine that has none: OUT.json [--all].

The kernels' own tests say how they are launched: they run here with each launch recorded, and
not made. So they fail, which is ignored. Triton then specializes and compiles as on a GPU.
"""

import gc
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from check_wheel import TARGETS
from helpers.processes import ROOT, TESTS

HOPPER_ONLY = "vllm_calib.kernels.expert_gemm._expert_gemm_kernel"


class TritonCasesOnly:
    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            kernel = getattr(item, "callspec", None) and item.callspec.params.get("kernel")
            return kernel.__name__.endswith("_triton") if kernel else "_cases" in item.path.name

        items[:] = filter(wanted, items)
        for item in items:  # bfloat16 needs a GPU only to run
            item.own_markers = [mark for mark in item.own_markers if mark.name != "gpu"]


def launches():
    found = []

    def record(kernel, *arguments, grid, warmup, **keywords):
        found.append((kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | keywords))

    files = (
        *TESTS.glob("kernels/test_*kernels.py"),
        TESTS / "helpers/kernel_cases/epilogue_cases.py",
    )
    with patch.object(JITFunction, "run", record):
        # With CI set, pytest would take minutes to explain a failed comparison of long lists.
        words = "--assert=plain", "--tb=no", "--no-summary", "-qq", "-p", "no:cacheprovider"
        status = pytest.main([*words, *map(str, files)], [TritonCasesOnly()])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), status
    return found


def likest_a_model(found):
    """For each kernel and set of given arguments, one launch: in bfloat16, and most aligned."""

    def likeness(launch):
        values = launch[1].values()
        return (
            any(getattr(value, "dtype", None) is torch.bfloat16 for value in values),
            sum(type(value) is int and value % 16 == 0 for value in values),
        )

    return {
        (
            kernel,
            *(name for name, value in given.items() if value is not None),
            given.get("FORMAT"),
        ): (kernel, given)
        for kernel, given in sorted(found, key=likeness)
    }.values()


def defined():
    """Every Triton function of ours, wherever it is and whatever wraps it."""
    for path in ROOT.glob("vllm_calib/**/*.py"):
        if re.search(r"\bjit\b", path.read_text()):
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    names = (full_name(thing) for thing in gc.get_objects() if type(thing) is JITFunction)
    return sorted({name for name in names if name.startswith("vllm_calib.")})


def full_name(kernel):
    return f"{kernel.__module__}.{kernel.__name__}"


def compiled(found, capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    early = dict.fromkeys(["EARLY", "launch_pdl"], capability == 90)
    binaries = {
        kernel.run(grid=None, warmup=True, **given | (early if "EARLY" in given else {})): kernel
        for kernel, given in found
        if capability == 90 or full_name(kernel) != HOPPER_ONLY
    }
    for binary, kernel in binaries.items():
        yield {
            "kernel": full_name(kernel),
            "calls": re.findall(r'tt.call @"?([\w.]+?)__', binary.asm["source"]),
            "target": re.search(r"\.target (\w+)", binary.asm["ptx"])[1],
            "is_elf": binary.asm["cubin"].startswith(b"\x7fELF"),
            "has_epilogue": "calib_partial_squares" in binary.asm["ttir"],
            "shared_memory": binary.metadata.shared,
        }


if __name__ == "__main__":
    triton.knobs.runtime.interpret = False  # whatever conftest.py asks for
    found = launches() if "--all" in sys.argv else likest_a_model(launches())
    capabilities = [int(re.sub(r"\D", "", target)) for target in TARGETS]
    binaries = [row for capability in capabilities for row in compiled(found, capability)]
    Path(sys.argv[1]).write_text(json.dumps({"defined": defined(), "binaries": binaries}))
