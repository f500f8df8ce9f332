"""Each kernel and its twin against NumPy: on the GPU if there is one, or else interpreted."""

import shutil
import sys

import numpy as np
import pytest
import torch

from conftest import HAS_GPU
from helpers.kernel_cases.kernel_inputs import (
    DEVICE,
    DOMAINS,
    DTYPES,
    activations,
    assert_totals,
    both,
    choices,
    exact,
    grouped,
    labels,
    real_pairs,
    row_mask,
)
from helpers.processes import TESTS, run
from vllm_calib.config.defaults import EMPTY_KEY
from vllm_calib.kernels.expert_epilogue import Epilogue
from vllm_calib.kernels.gram_triangles import packed, triangle_shape
from vllm_calib.kernels.pair_totals import Pairs, PairTotals

pytestmark = pytest.mark.compiles
dtypes = pytest.mark.parametrize("dtype", DTYPES)
groupings = pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "width", "block_size"),
    [(1, 2, 16, 40, None), (3, 1, 16, 300, None), (23, 3, 5, 257, 16), (70, 2, 2, 33, 64)],
)


@both("column_totals")
@dtypes
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 257), (33, 96), (1100, 130)])
def test_column_totals(kernel, dtype, rows, width):
    mask = row_mask(rows)
    x = activations(mask[:rows], width, dtype)
    real = exact(x[mask[:rows]])
    expected = {
        "counts": np.array([len(real)]),
        "squares": (real**2).sum(0, keepdims=True),
        "maxima": abs(real).max(0, keepdims=True),
    }
    assert_totals(lambda **totals: kernel(x, mask, **totals), expected)


@both("column_totals")
def test_a_long_sum_still_takes_small_terms(kernel):
    sums = torch.full((1, 4), 2.0**45, dtype=torch.float64, device=DEVICE)
    counts = torch.full((1,), 2**45, device=DEVICE)
    ones = torch.ones(3, 4, device=DEVICE)
    kernel(ones, ones[:, 0].bool(), counts, sums)
    assert sums.tolist() == [[2.0**45 + 3] * 4]
    assert counts.tolist() == [2**45 + 3]


@both("column_totals")
def test_a_maximum_keeps_a_nan_in_a_real_row(kernel):
    x = torch.tensor([[1, torch.nan], [-2, 3]], device=DEVICE)
    mask, maxima = x[:, 0].bool(), x.new_zeros(1, 2)
    for rows in x, x[1:]:
        kernel(rows, mask, mask.new_zeros(1, dtype=torch.int64), maxima=maxima)
    np.testing.assert_array_equal(exact(maxima), [[2, np.nan]])


@both("cache_maxima")
@dtypes
@pytest.mark.parametrize(("rows", "widths"), [(19, (130, 64)), (3, (1, 70))])
def test_cache_maxima(kernel, dtype, rows, widths):
    mask = row_mask(rows)
    parts = [activations(mask[:rows], width, dtype) for width in widths]
    counts = torch.zeros(2, 1, dtype=torch.int64, device=DEVICE)
    maxima = [torch.zeros(1, width, device=DEVICE) for width in widths]
    kernel(*parts, mask, *({"counts": counts[n], "maxima": maxima[n]} for n in range(2)))
    assert counts.tolist() == [[mask[:rows].sum()]] * 2
    for x, found in zip(parts, maxima, strict=True):
        np.testing.assert_array_equal(exact(found)[0], abs(exact(x[mask[:rows]])).max(0))


@both("cache_write")
@dtypes
@pytest.mark.parametrize(
    ("rows", "heads", "head_size", "heads_first"),
    [(1, 1, 8, False), (19, 3, 24, True), (1100, 2, 64, False)],
)
def test_cache_write(kernel, dtype, rows, heads, head_size, heads_first):
    mask, width, size = row_mask(rows), heads * head_size, 6
    parts = [activations(mask[: rows + 2], width, dtype) for _ in range(2)]
    blocks = rows // size + 2
    cache = torch.ones(blocks, 2, heads, size, head_size, dtype=dtype, device=DEVICE)
    cache = cache.permute(1, 0, 3, 2, 4)
    cache = cache if heads_first else cache.contiguous()
    # Unmarked rows are stored too, and a marked one may have no slot.
    slots = torch.randperm(blocks * size)[:rows].to(DEVICE)
    slots[1::3] = -1
    counts = torch.zeros(2, 1, dtype=torch.int64, device=DEVICE)
    maxima = torch.zeros(2, 1, width, device=DEVICE)
    maxima[..., 0] = 1e6
    totals = ({"counts": counts[n], "maxima": maxima[n]} for n in range(2))
    kernel(*parts, cache, slots, mask, *totals)
    assert counts.tolist() == [[mask[:rows].sum()]] * 2
    for x, stored, found in zip(parts, cache, maxima, strict=True):
        expected = np.ones((blocks * size, width))
        expected[slots[slots >= 0].tolist()] = exact(x[:rows][slots >= 0])
        np.testing.assert_array_equal(exact(stored).reshape(-1, width), expected)
        largest = abs(exact(x[:rows][mask[:rows]])).max(0)
        np.testing.assert_array_equal(exact(found)[0], [1e6, *largest[1:]])


@both("choice_sum")
@dtypes
@pytest.mark.parametrize(("tokens", "top_k", "width"), [(1, 1, 1), (5, 3, 1030), (3, 10, 64)])
def test_choice_sum(kernel, dtype, tokens, top_k, width):
    torch.manual_seed(0)
    products = torch.randint(-20, 20, (tokens, top_k, width)).to(DEVICE, dtype)  # sums are exact
    total = products.new_full((tokens + 1, width), 7)
    kernel(products, total[:-1])
    np.testing.assert_array_equal(exact(total), [*exact(products).sum(1), [7] * width])


@both("expert_column_totals")
@pytest.mark.parametrize("block_size", [None, 16, 64])
def test_an_experts_maximum_keeps_a_nan_in_a_real_row(kernel, block_size):
    x = torch.tensor([[1, torch.nan], [-2, 3]], device=DEVICE)
    mask, maxima = x[:, 0].bool(), x.new_zeros(1, 2)
    routing = grouped(*choices(mask, 1, 1), block_size)
    kernel(x, routing, mask, mask.new_zeros(1, dtype=torch.int64), maxima=maxima)
    np.testing.assert_array_equal(exact(maxima), [[2, np.nan]])


@both("expert_column_totals")
@dtypes
@groupings
@pytest.mark.parametrize("row_per_pair", [False, True])
def test_expert_column_totals(
    kernel, dtype, row_per_pair, tokens, top_k, experts, width, block_size
):
    mask = row_mask(tokens)
    real = mask[:tokens]
    weights, ids = choices(real, top_k, experts, elsewhere=True)
    x = activations(real.repeat_interleave(top_k) if row_per_pair else real, width, dtype)
    counts, (squares, weighted, maxima) = np.zeros(experts), np.zeros((3, experts, width))
    for token, choice, expert in real_pairs(real, ids):
        row = exact(x[token * top_k + choice if row_per_pair else token])
        counts[expert] += 1
        squares[expert] += row**2
        weighted[expert] += (float(weights[token, choice]) * row) ** 2
        maxima[expert] = np.maximum(maxima[expert], abs(row))
    routing = grouped(weights, ids, block_size)
    assert_totals(
        lambda **totals: kernel(x, routing, mask, **totals),
        {"counts": counts, "squares": squares, "weighted_squares": weighted, "maxima": maxima},
    )


@both("router_totals")
@dtypes
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 1, 2), (70, 3, 7), (21, 8, 160), (1030, 1, 3)]
)
def test_router_totals(kernel, dtype, tokens, top_k, experts):
    mask = row_mask(tokens)
    real = mask[:tokens]
    logits = activations(real, experts, dtype, scale=2) + 100  # exp(100) overflows float32
    weights, ids = choices(real, top_k, experts)
    domains, positions = labels(real, DOMAINS), labels(real, 4)
    counts, sums, scores = np.zeros((3, DOMAINS, 2, experts))
    for token, choice, expert in real_pairs(real, ids):
        group = int(domains[token]), int(positions[token] == 0)
        counts[group][expert] += 1
        sums[group][expert] += float(weights[token, choice])
        powers = np.exp(exact(logits[token]))
        scores[group] += (choice == 0) * powers / powers.sum()
    assert_totals(
        lambda **totals: kernel(logits, weights, ids, mask, domains, positions, **totals),
        {"counts": counts, "weights": sums, "scores": scores},
        rtol=3e-6,
    )


@both("stored_epilogue")
@dtypes
@pytest.mark.parametrize(("pairs", "width"), [(2, 5), (35, 300)])
def test_stored_epilogue(kernel, dtype, pairs, width):
    stored = activations(torch.ones(pairs, dtype=torch.bool), width, dtype).contiguous()
    squares, maxima = torch.zeros(2, -(-width // 256), pairs, device=DEVICE)
    samples = stored.new_zeros(3, width)
    rows = torch.tensor([2] + [-1] * (pairs - 2) + [0], dtype=torch.int32, device=DEVICE)
    kernel(Epilogue(squares, maxima, None, samples, rows), stored)
    np.testing.assert_allclose(exact(squares).sum(0), (exact(stored) ** 2).sum(1), 1e-6)
    np.testing.assert_array_equal(exact(maxima).max(0), abs(exact(stored)).max(1))
    assert torch.equal(samples, torch.stack([stored[-1], 0 * stored[0], stored[0]]))


@both("output_totals")
@groupings
def test_output_totals(kernel, tokens, top_k, experts, width, block_size):
    mask = row_mask(tokens)
    real = mask[:tokens]
    weights, ids = choices(real, top_k, experts, elsewhere=True)
    domains, tiles = labels(real, DOMAINS), -(-width // 64)
    squares, largest = (
        activations(real.repeat_interleave(top_k), tiles, torch.float32).abs().T.contiguous()
        for _ in range(2)
    )
    counts, saliency, maxima = np.zeros((3, DOMAINS, experts))
    for token, choice, expert in real_pairs(real, ids):
        place, pair = (int(domains[token]), expert), token * top_k + choice
        counts[place] += 1
        saliency[place] += float(weights[token, choice]) * exact(squares[:, pair]).sum() ** 0.5
        maxima[place] = max(maxima[place], exact(largest[:, pair]).max())
    routing = grouped(weights, ids, block_size)
    products = torch.randint(20, (tokens, top_k, width), device=DEVICE).float()
    summed, epilogue = (products, products.new_zeros(tokens, width)), Epilogue(squares, largest)
    assert_totals(
        lambda **totals: kernel(epilogue, routing, mask, domains, summed, **totals),
        {"counts": counts, "saliency": saliency, "maxima": maxima},
    )
    np.testing.assert_array_equal(exact(summed[1]), exact(products).sum(1))


@both("output_totals")
@groupings
def test_pair_totals(kernel, tokens, top_k, experts, width, block_size):
    mask = row_mask(tokens)
    real = mask[:tokens]
    weights, partners = choices(real, top_k, experts)
    ids, domains = torch.where(partners == 1, -1, partners), labels(real, DOMAINS)
    squares = activations(real.repeat_interleave(top_k), 3, torch.float32).abs().T.contiguous()
    a = exact(weights) * exact(squares).sum(0).reshape(tokens, top_k) ** 0.5
    expected = np.zeros((2, DOMAINS, experts, experts))
    for token, choice, expert in real_pairs(real, ids):
        for other, partner in enumerate(partners[token].tolist()):
            expected[:, int(domains[token]), expert, partner] += (
                a[token, choice] * a[token, other],
                1,
            )
    sums, counts = (
        torch.zeros(expected.shape[1:], dtype=t, device=DEVICE)
        for t in (torch.float64, torch.int64)
    )
    totals = PairTotals(sums, counts, counts.new_tensor([sums.data_ptr(), counts.data_ptr()]))
    products = torch.randint(20, (tokens, top_k, width), device=DEVICE).float()
    summed, routing = (
        (products, products.new_zeros(tokens, width)),
        grouped(weights, ids, block_size),
    )
    for _ in range(2):
        given = Epilogue(squares), routing, mask, domains, summed, torch.zeros_like(counts[:, 0])
        kernel(*given, paired=Pairs(totals, squares, partners))
    np.testing.assert_allclose(exact(sums), 2 * expected[0], 1e-6)
    np.testing.assert_array_equal(exact(counts), 2 * expected[1])
    np.testing.assert_array_equal(exact(summed[1]), exact(products).sum(1))


def test_expert_epilogue():
    """vLLM decides once, at import, whether it has Triton. So this needs a process of its own."""
    interpreted = {} if HAS_GPU else {"CUDA_VISIBLE_DEVICES": ""}
    log = run(
        sys.executable,
        "-m",
        "pytest",
        TESTS / "helpers/kernel_cases/epilogue_cases.py",
        **interpreted,
    ).stdout
    assert " passed" in log


@both("draw_samples")
@pytest.mark.parametrize(
    ("steps", "top_k", "experts", "capacity"),
    [([1, 2], 2, 16, 1), ([9, 30, 1, 17], 3, 5, 7), ([1100, 40], 2, 3, 20)],
)
def test_draw_samples(kernel, steps, top_k, experts, capacity):
    keys = torch.full((experts, capacity), EMPTY_KEY, device=DEVICE)
    counts, written = keys.new_zeros(experts), keys.clone()
    offered = [[] for _ in range(experts)]
    for tokens in steps:
        mask = row_mask(tokens)
        _, ids = choices(mask[:tokens], top_k, experts, stray=0)
        row_keys = (torch.randint(2**20, (tokens,)) + 2**61).to(DEVICE)  # all equal as floats
        row_keys[-1] = row_keys[0]
        won = kernel(ids, mask, row_keys, keys, counts).long()
        assert len(won[won >= 0].unique()) == (won >= 0).sum()
        written.view(-1)[won[won >= 0]] = row_keys.repeat_interleave(top_k)[won >= 0]
        for token, _, expert in real_pairs(mask[:tokens], ids):
            offered[expert].append(int(row_keys[token]))
    assert counts.tolist() == [len(seen) for seen in offered]
    assert keys.sort().values.tolist() == [sorted(s + [EMPTY_KEY] * 20)[:capacity] for s in offered]
    assert written.tolist() == keys.tolist()


@both("buffer_rows")
@dtypes
@pytest.mark.parametrize(
    ("tokens", "top_k", "rows_per_token", "width"), [(1, 0, 1, 1), (19, 3, 1, 600), (11, 2, 2, 33)]
)
def test_buffer_rows(kernel, dtype, tokens, top_k, rows_per_token, width):
    mask = row_mask(tokens)
    real = mask[:tokens]
    ids = choices(real, top_k, 7)[1] if top_k else None
    x = activations(real.repeat_interleave(rows_per_token), width, dtype)
    size, pairs, filled = rows_per_token * width, max(top_k, 1), 2
    values = x.new_full((32 + (filled + tokens) * size,), 5)
    experts = mask.new_full((3 + (filled + tokens) * pairs,), 9, dtype=torch.int32)
    expected = exact(values), exact(experts)

    def check(*place):
        numbers = (torch.tensor(given, device=DEVICE) for given in (place, [filled]))
        kernel(x, ids, mask, *numbers, values, experts)
        np.testing.assert_array_equal(exact(values), expected[0])
        np.testing.assert_array_equal(exact(experts), expected[1])

    check(-1, -1)
    for token in real.nonzero().flatten().tolist():
        expected[0][32:].reshape(-1, size)[filled + token] = exact(x).reshape(tokens, -1)[token]
        expected[1][3:].reshape(-1, pairs)[filled + token] = exact(ids[token]) if top_k else 0
    check(32, 3)


@both("gram_triangles")
@dtypes
@pytest.mark.parametrize(
    ("tokens", "top_k", "rows_per_token", "experts", "width"),
    [(1, 1, 1, 1, 1), (90, 2, 1, 4, 300), (5, 3, 3, 16, 129), (6000, 1, 1, 1, 16)],
)
def test_gram_triangles(kernel, dtype, tokens, top_k, rows_per_token, experts, width):
    real = row_mask(tokens)[:tokens]
    _, ids = choices(real, top_k, experts, stray=experts, elsewhere=True)
    x = activations(real.repeat_interleave(rows_per_token), width, dtype).contiguous()
    triangles = x.new_zeros(experts, *triangle_shape(width), dtype=torch.float32)
    counts = real.new_zeros(experts, dtype=torch.int64)
    for _ in range(2):
        kernel(x, ids.flatten(), triangles, counts)
    by_pair, lower = exact(x).repeat(top_k // rows_per_token, 0), np.tril_indices(width)
    for expert in range(experts):
        rows = by_pair[exact(ids).ravel() == expert]
        gram = 2 * rows.T @ rows
        scale = np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))[lower]
        assert (abs(exact(packed(triangles, width)[expert]) - gram[lower]) <= 2e-5 * scale).all()
        assert counts[expert] == 2 * len(rows)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    "file", ["kernels/test_kernels.py", "helpers/kernel_cases/epilogue_cases.py"]
)
def test_compute_sanitizer_is_clean(tool, file):
    ours = (
        "--kernel-name",
        "regex=_totals_|_maxima_|_samples_kernel|_rows_kernel|_triangles|_epilogue|fused_moe"
        "|cache_write|choice_sum|expert_gemm",
    )
    tests = (
        TESTS / file,
        "-k",
        "not _torch and not test_expert_epilogue and not dtype0 and not dtype1",
    )
    log = run(
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *ours),
        *(sys.executable, "-m", "pytest", *tests),
        PYTORCH_NO_CUDA_MEMORY_CACHING=1,  # or an overrun would land inside torch's own block
    ).stdout
    print(*log.splitlines()[-2:], sep="\n")
    assert "SUMMARY: 0 " in log
