"""The reservoir is uniform, follows its seed, and merges."""

import random

import numpy as np
import pytest

from helpers.checks.signal_checks import TOLERANCE, row_errors
from helpers.oracles import signal_oracle
from helpers.processes import write_jsonl
from helpers.tiny_models import VOCABULARY
from vllm_calib import calibrate

pytestmark = pytest.mark.cpu

CAP, LENGTH = 16, 60
rng = random.Random(3)
PROMPTS = [rng.choices(range(VOCABULARY), k=LENGTH) for _ in range(20)]


@pytest.fixture(scope="module")
def sample(tiny, tmp_path_factory):
    def run(prompts, **keywords):
        folder = tmp_path_factory.mktemp("reservoir")
        data = write_jsonl(folder / "ids.jsonl", [{"prompt_token_ids": ids} for ids in prompts])
        keywords |= {"capture": "output-reservoir", "output_reservoir_cap": CAP}
        return calibrate(tiny("qwen3_moe"), data, folder, **keywords).statistic("output-reservoir")

    return run


@pytest.fixture(scope="module")
def halves(sample):
    return sample(PROMPTS[:5]), sample(PROMPTS[5:])


def test_a_merge_is_uniform_over_requests_and_positions(halves, tiny):
    tokens, expected = [], []
    for site, layer in signal_oracle.trace(tiny("qwen3_moe"), PROMPTS).moe.items():
        keys, samples = (np.hstack([h[site][f] for h in halves]) for f in ("keys", "samples"))
        for expert, order in enumerate(keys.argsort(1)):
            own, outputs = (
                np.flatnonzero((layer.ids == expert).any(1)),
                layer.f[layer.ids == expert],
            )
            kept = samples[expert, order[: min(CAP, len(own))]]
            tokens += [own[np.linalg.norm(outputs - row, axis=1).argmin()] for row in kept]
            expected += [(token, len(kept) / len(own)) for token in own]
    population, chances = np.array(expected).T
    for label in (lambda token: token // (5 * LENGTH)), (lambda token: token % LENGTH // 15):
        found = np.bincount(label(np.array(tokens)))
        wanted = np.bincount(label(population.astype(int)), chances)
        # A token has one key in all of its 4 pairs, which can make the variance 4 times as large.
        assert (abs(found - wanted) < 3 * np.sqrt(4 * wanted * 0.75)).all(), (found, wanted)


def test_the_sample_follows_the_seed_and_not_the_batching(halves, sample):
    rebatched = sample(PROMPTS[:5], chunk_size=2, max_num_batched_tokens=17)
    reseeded = sample(PROMPTS[:5], output_reservoir_seed=1)
    for site, fields in halves[0].items():
        np.testing.assert_array_equal(rebatched[site]["keys"], fields["keys"])
        assert row_errors(rebatched[site]["samples"], fields["samples"]).max() <= TOLERANCE
        full = fields["counts"] > CAP
        assert not set(reseeded[site]["keys"][full].flat) & set(fields["keys"].flat)
        assert not set(halves[1][site]["keys"].flat) & set(fields["keys"][full].flat)
