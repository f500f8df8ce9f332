"""Spending bytes on matrices, beside trying every way."""

import itertools
import json
import random

import pytest
import torch

from helpers.processes import ROOT
from vllm_calib import CalibError
from vllm_calib.config.recipe import Recipe
from vllm_calib.config.sizes import fitted_size
from vllm_calib.quantization import fitting, gptq
from vllm_calib.quantization.formats.integers import BY_BITS


@pytest.mark.parametrize("seed", range(20))
def test_it_stays_within_the_room_and_comes_near_the_best(seed):
    rng = random.Random(seed)
    choices = [
        [fitting.Option(size * bits, worth * 4.0**-bits, str(bits)) for bits in (2, 3, 4, 6)]
        for size, worth in ((rng.randint(5, 10), rng.uniform(0.5, 2)) for _ in range(6))
    ]
    room = round(fitting.least_size(choices) * rng.uniform(1, 3))
    chosen = fitting.fit(choices, room)
    ways = (way for way in itertools.product(*choices) if sum(x.size for x in way) <= room)
    assert sum(option.size for option in chosen) <= room
    assert sum(option.kl for option in chosen) <= 1.2 * min(sum(x.kl for x in w) for w in ways)


def test_its_figures_are_the_measured_ones():
    measured = json.loads((ROOT / "benchmarks/results/sensitivity.json").read_text())
    ours = fitting.SENSITIVITIES | {"head": fitting.HEAD, "embedding": fitting.EMBEDDING}
    theirs = measured["kl"] | {"mlp": sum(measured["kl"][k] for k in ("gate", "up", "down")) / 3}
    assert ours == pytest.approx({name: theirs[name] for name in ours}, rel=0.02)
    errors = {name: measured["errors"][name] for name in fitting.ERRORS}
    assert pytest.approx(errors, rel=0.02) == fitting.ERRORS


def test_sizes_are_read_or_refused():
    recipe = Recipe.of("gguf,w4a16", size="12GB, 7.5 GiB")
    assert recipe.schemes == ("gguf-12gb", "gguf-7.5gib", "w4a16")
    assert list(map(fitted_size, recipe.schemes)) == [12 * 10**9, 15 << 29, None]
    for scheme, size, cause in [("gguf", "12", "a unit"), ("mixed", None, "need each other")]:
        with pytest.raises(CalibError, match=cause):
            Recipe.of(scheme, size=size)


@pytest.mark.parametrize("bits", BY_BITS)
def test_the_integers_errors_are_those_of_normal_weights(bits):
    weights = torch.randn(1, 512, 256, generator=torch.Generator().manual_seed(0))
    alike, tokens = torch.eye(512)[None], torch.tensor([10**6])
    solved = gptq.solve(
        weights, alike, gptq.factor(alike, tokens), BY_BITS[bits](128, torch.float32)
    )
    error = (weights - solved.rounded.dequantize()).square().mean() / weights.square().mean()
    assert float(error) == pytest.approx(fitting.INTEGER_ERRORS[bits], rel=0.03)
