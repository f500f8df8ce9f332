"""A run's two halves by their definition, from a signal_oracle trace."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np

from helpers.checks.signal_checks import Checks, count
from vllm_calib import open_run
from vllm_calib.passes.run.checkpoints import Checkpoints
from vllm_calib.store.halves import both_halves, first_half


def picked(prompts):
    """The numbers of the first half's prompts, as docs/reference/formats.md defines them."""
    coins = [hashlib.sha256(np.uint64(pair).tobytes()).digest()[0] for pair in range(prompts // 2)]
    return [2 * pair + coin % 2 for pair, coin in enumerate(coins)]


def noting_the_cut(file, then=lambda: None):
    """For forked.command's `before`. Where a run that generates is cut depends on its batches."""

    def install():
        keep = Checkpoints.keep_half

        def noting(self):
            read = dict.fromkeys(range(self.progress.sent), 10**9)
            read |= {number: request.captured for number, request in self.progress.open.items()}
            file.write_text(json.dumps(list(read.values())))
            keep(self)

        Checkpoints.keep_half = noting
        then()

    return install


def before_the_cut(file, trace):
    read = json.loads(file.read_text())
    return trace.position < np.pad(read, (0, len(trace.lengths) - len(read)))[trace.request]


def part_of(trace, tokens):
    return SimpleNamespace(
        position=trace.position[tokens],
        domain=trace.domain[tokens],
        linear={site: x[tokens] for site, x in trace.linear.items()},
        moe={
            site: SimpleNamespace(**{name: array[tokens] for name, array in vars(layer).items()})
            for site, layer in trace.moe.items()
        },
    )


def assert_halves(folder, trace, first):
    """`first` marks the tokens of the first half."""

    def saliency(layer, pairs):
        return (layer.g[pairs] * np.linalg.norm(layer.f[pairs], axis=1)).sum()

    run = open_run(folder)
    half = first_half(run)
    assert 0 < half.tokens == first.sum() < run.tokens
    for index, tokens in enumerate([first, ~first]):
        found = {
            name: {s: both_halves(f, sites[s])[index] for s, f in run.statistic(name).items()}
            for name, sites in half.statistics.items()
        }
        checks = Checks(folder, part_of(trace, tokens))
        checks.worst = 0.0
        checks.imatrix(found["imatrix"])
        checks.by_domain(found["reap-scores"], sums=saliency, counts=count)
        if "expert-pairs" in run.manifest["statistics"]:
            checks.expert_pairs(found["expert-pairs"])
