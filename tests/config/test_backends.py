"""On each card, our commands leave vLLM no kernel that it would have to compile."""

import json
import re
import sys

import pytest

from helpers.processes import ROOT, TESTS, run
from vllm_calib.config import backends

COMPILED = re.compile("flashinfer|deep_?gemm", re.IGNORECASE)


def compiled(capability, whose):
    script, model = TESTS / "helpers/card_choices.py", ROOT / "benchmarks/qwen3-30b-a3b-shape"
    found = json.loads(
        run(sys.executable, script, *capability, model, whose).stdout.splitlines()[-1]
    )
    return {part for part, choice in found.items() if COMPILED.search(str(choice))}


@pytest.mark.cpu
@pytest.mark.parametrize(
    "capability",
    [
        (9, 0),
        (10, 0),
        *(pytest.param(c, marks=pytest.mark.slow) for c in [(8, 0), (8, 9), (12, 0)]),
    ],
)
def test_vllms_own_choice(capability):
    assert compiled(capability, "ours") == set()


@pytest.mark.cpu
def test_left_alone_it_would_compile():
    assert compiled((10, 0), "stock") >= {"attention", "sampler", "experts", "linear"}


def test_the_users_choice_stays():
    assert "VLLM_USE_DEEP_GEMM" not in backends.variables({"VLLM_USE_DEEP_GEMM": "1"}, {})
    hybrid = {"linear_key_head_dim": 128}
    assert backends.arguments({}, (9, 0), hybrid, None) == {"gdn_prefill_backend": "triton"}
    given = {"gdn_prefill_backend": "flashinfer", "attention_backend": "FLASHINFER"}
    assert backends.arguments(given, (10, 0), hybrid, None) == {}
