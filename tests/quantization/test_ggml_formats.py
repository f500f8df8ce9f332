"""llama.cpp's types against the `gguf` package's decoder, and against ggml's own encoder."""

import ctypes

import gguf
import numpy as np
import pytest
import torch

from helpers.kernel_cases.kernel_inputs import DEVICE, exact
from helpers.oracles import llama_cpp
from vllm_calib.errors import CalibError
from vllm_calib.quantization import group_gptq
from vllm_calib.quantization.formats.ggml import GGML_FORMATS
from vllm_calib.quantization.layer import quantize_rows

formats = pytest.mark.parametrize("format", GGML_FORMATS.values(), ids=GGML_FORMATS)
WIDTH = 512


def decoded(blocks, format):
    return gguf.quants.dequantize(blocks.cpu().numpy(), format.ggml_type)


def awkward_rows():
    torch.manual_seed(0)
    plain, signs = torch.randn(WIDTH), torch.randn(WIDTH).sign()
    return {
        "zeros": 0 * plain,
        "a block of zeros": plain * (torch.arange(WIDTH) >= 256),
        "a group of zeros": plain * (torch.arange(WIDTH) // 32 != 2),
        "below float32's normal numbers": plain * 1e-42,
        "below float16": plain * 1e-12,
        "subnormal units": plain * 2e-5,
        "usual": plain / 50,
        "huge": plain * 1e4,
        "at float16's limit": (plain * 3e4).clamp(-65504, 65504),
        "only the limit": signs * 65504,
        "positive": plain.abs(),
        "negative": -plain.abs(),
        "constant": torch.full((WIDTH,), -0.3),
        "uneven groups": plain * torch.logspace(-3, 0, WIDTH),
    }


@formats
def test_gguf_decodes_the_weights_that_were_chosen(format):
    rows = awkward_rows()
    weights = torch.stack([*rows.values()], 1)
    weights = torch.stack([weights, weights.flip(0)]).to(DEVICE)
    x = (torch.randn(2, 2000, WIDTH) + torch.randn(2, 2000, 1) / 2).to(DEVICE)
    hessians, tokens = x.mT @ x, torch.tensor([2000, 2000], device=DEVICE)
    factors = group_gptq.factor(hessians, tokens, format.group_size, format.vector_size)
    for rounded in (
        group_gptq.solve(weights, hessians, factors, format, are_experts=True).rounded,
        group_gptq.round_with_feedback(weights, format.choose_units(weights), factors, format),
        group_gptq.round_without_feedback(weights, None, format),
    ):
        blocks = format.pack(rounded)["blocks"]
        assert blocks.dtype == torch.uint8 and blocks.shape[:2] == (2, len(rows))
        assert {"blocks": blocks[0].numel()} == format.tensor_sizes(len(rows), WIDTH)
        found = decoded(blocks, format)
        np.testing.assert_array_equal(found, rounded.dequantize().mT.cpu())
        errors = ((found - exact(weights.mT)) ** 2).mean((0, 2)) ** 0.5
        sizes = (exact(weights) ** 2).mean((0, 1)) ** 0.5
        # Zeros would be off by the whole size. No scale is finer than float16's least number.
        limits = 3 * 2**-format.bits * sizes + 4 * 2**-24
        assert [
            name for name, is_near in zip(rows, errors <= limits, strict=True) if not is_near
        ] == []
        assert not found[:, 0].any()
    assert not found[0, 1, :256].any(), "without feedback, nothing moves a block of zeros"


@pytest.mark.cpu
@formats
def test_the_scale_search_is_as_good_as_ggmls(format):
    torch.manual_seed(0)
    weights = torch.distributions.StudentT(8).sample((64, WIDTH)) * (torch.rand(WIDTH) + 0.5) / 50
    importance = torch.randn(WIDTH).exp()
    theirs = torch.empty(64, format.tensor_sizes(1, WIDTH)["blocks"], dtype=torch.uint8)
    folder = llama_cpp._installed(llama_cpp.TOOLS, "llama-quantize").parents[1]
    ctypes.CDLL(folder / "lib/libggml-base.so").ggml_quantize_chunk(
        int(format.ggml_type),
        *(ctypes.c_void_p(x.data_ptr()) for x in (weights, theirs)),
        *map(ctypes.c_int64, (0, *weights.shape)),
        ctypes.c_void_p(importance.data_ptr()),
    )
    our_loss, their_loss = (
        ((decoded(blocks, format) - exact(weights)) ** 2 @ exact(importance)).sum()
        for blocks in (quantize_rows(weights, format, importance), theirs)
    )
    assert our_loss <= their_loss


@pytest.mark.parametrize("name", ["q8_0", "q4_k", "iq3_xxs"])
def test_rows_are_quantized_in_pieces_and_whatever_the_importance(name, monkeypatch):
    torch.manual_seed(0)
    format, weights = GGML_FORMATS[name], torch.randn(7, WIDTH, device=DEVICE).bfloat16()
    whole = quantize_rows(weights, format)
    assert whole.shape == (7, WIDTH // format.block_weights * format.block_bytes)
    pieces = dict.fromkeys([True, False], 3 * WIDTH)
    monkeypatch.setattr("vllm_calib.quantization.layer.PIECE_WEIGHTS", pieces)
    assert torch.equal(quantize_rows(weights, format), whole)

    plain = ((decoded(whole, format) - exact(weights)) ** 2).mean(0)
    spike = torch.ones(WIDTH).index_fill_(0, torch.tensor([5]), 1e12)
    for importance in torch.zeros(WIDTH), torch.arange(WIDTH) % 2, spike, spike * 1e-30:
        found = decoded(quantize_rows(weights, format, importance), format)
        squares = ((found - exact(weights)) ** 2).mean(0)
        assert squares @ exact(importance) <= plain @ exact(importance)
        assert squares.max() < 1, "an input of no importance is still better than zeros"


@pytest.mark.parametrize(
    ("weight", "width", "importance", "message"),
    [
        (torch.nan, 256, None, "NaN or infinity in its weights"),
        (-1e9, 256, None, "1e.09, too large for q4_k"),
        (1, 288, None, "does not take rows of 288"),
        (1, 256, torch.full((256,), -1.0), "importance"),
        (1, 256, torch.full((256,), torch.inf), "importance"),
        (1, 256, torch.ones(512), "importance"),
    ],
)
def test_what_would_give_wrong_numbers_is_refused(weight, width, importance, message):
    weights = torch.ones(2, width)
    weights[1, 3] = weight
    with pytest.raises(CalibError, match=message):
        quantize_rows(weights, GGML_FORMATS["q4_k"], importance)
