"""Statistics in bfloat16 or FP8. Rounding is chaotic there, so no oracle can match closely."""

import numpy as np

from helpers.checks.signal_checks import row_errors
from vllm_calib import open_run

BFLOAT16 = {"dense": 0.03, "experts": 0.1, "saliency": 0.03}
FP8 = {"dense": 0.1, "experts": 0.3, "saliency": 0.1}


def assert_near_unrounded(folder, trace, limits=FP8):
    """Exact where identities say what must hold, and near the oracle that does not round inputs."""
    run = open_run(folder)
    imatrix, absmax, routed = (run.statistic(n) for n in ("imatrix", "absmax", "routing-stats"))
    assert run.tokens == len(trace.position)
    assert set(trace.linear) < set(imatrix)
    worst = dict.fromkeys(limits, 0)
    for site, x in trace.linear.items():
        error = row_errors(imatrix[site]["sums"][0], (x**2).sum(0))
        worst["dense"] = max(worst["dense"], error)

    for site, layer in trace.moe.items():
        gate, inputs = site.replace("experts", "gate"), f"{site}.gate_up_proj"
        top_k, experts = layer.ids.shape[1], layer.logits.shape[1]
        # The router is not quantized. So the experts' input, too, was taken before any rounding.
        found = imatrix[inputs]["sums"].sum(0)
        np.testing.assert_allclose(found, top_k * imatrix[gate]["sums"][0], rtol=1e-5)
        np.testing.assert_array_equal(absmax[inputs]["maxima"].max(0), absmax[gate]["maxima"][0])
        counts = routed[site]["counts"].sum(0)
        for name in inputs, f"{site}.down_proj":
            np.testing.assert_array_equal(imatrix[name]["counts"], counts)

        # Rounding sends a few tokens elsewhere. An expert under another's name would be far off.
        expected = [(layer.mid[layer.ids == e] ** 2).sum(0) for e in range(experts)]
        errors = row_errors(imatrix[f"{site}.down_proj"]["sums"], expected)
        worst["experts"] = max(worst["experts"], np.median(errors))
        sizes = layer.g * np.linalg.norm(layer.f, axis=2)
        expected = [sizes[layer.ids == e].sum() for e in range(experts)]
        error = row_errors(run.statistic("reap-scores")[site]["sums"].sum(0), expected)
        worst["saliency"] = max(worst["saliency"], error)
    print("worst relative errors", worst)
    assert all(worst[kind] < limit for kind, limit in limits.items()), worst
