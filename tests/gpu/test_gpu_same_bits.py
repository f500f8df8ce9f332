"""Kernels of ours that do a step of the model give the very bits of the vLLM ones they replace."""

from importlib import import_module

import pytest
import torch
import triton.language as tl

from helpers.kernel_cases.kernel_inputs import choices, grouped
from vllm_calib.kernels.choice_sum import choice_sum_triton
from vllm_calib.kernels.expert_gemm import expert_gemm, takes
from vllm_calib.kernels.gated_epilogue import GatedEpilogue

pytestmark = pytest.mark.gpu

HALVES = [torch.bfloat16, torch.float16]
UNUSED = dict.fromkeys(["use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"], False)


@pytest.fixture(autouse=True)
def ops():
    torch.manual_seed(0)
    return import_module("vllm._custom_ops")


def assert_same_bits(found, expected):
    known = ~expected.isnan()
    assert torch.equal(found.isnan(), ~known)
    assert torch.equal(found[known].view(torch.int16), expected[known].view(torch.int16))


def both_ways(x, matrices, top_k, dtype, scales=(None, None), bias=None, block_shape=None):
    """The activation from the first GEMM's epilogue, and from vLLM's two kernels."""
    invoke = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    mask, (experts, both, _) = torch.ones(len(x), dtype=torch.bool, device="cuda"), matrices.shape
    routing, is_fp8 = grouped(*choices(mask, top_k, experts), 64), scales[0] is not None
    product = torch.zeros(len(x), top_k, both, dtype=dtype, device="cuda")
    found, expected = product.new_zeros(2, len(x) * top_k, both // 2)
    config = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    for epilogue in GatedEpilogue(found, mask), None:
        invoke.invoke_fused_moe_triton_kernel(
            *(x, matrices, product, *scales, None, *routing[2:5], False, top_k, config),
            compute_type=tl.bfloat16 if is_fp8 else getattr(tl, str(dtype).removeprefix("torch.")),
            use_fp8_w8a8=is_fp8,
            per_channel_quant=is_fp8 and block_shape is None and scales[1].dim() > 1,
            block_shape=block_shape,
            B_bias=bias,
            calib_epilogue=epilogue,
            **UNUSED,
        )
    torch.ops._C.silu_and_mul(expected, product.flatten(0, 1))
    return found, expected


@pytest.mark.parametrize("dtype", HALVES)
def test_the_activation_of_every_possible_gate(dtype):
    gates = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    ups = torch.randn(4, 2**16, device="cuda").to(dtype)
    ups[0] = 1
    bias = torch.cat([gates.expand(4, -1), ups], 1)
    assert_same_bits(
        *both_ways(bias.new_zeros(1, 64), bias.new_zeros(4, 2**17, 64), 4, dtype, bias=bias)
    )


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_the_activation_of_a_product(dtype):
    x, matrices = (torch.randn(shape).to("cuda", dtype) for shape in [(300, 256), (4, 400, 256)])
    assert_same_bits(*both_ways(x, matrices / 8, 2, dtype))


@pytest.mark.parametrize(
    ("shapes", "block_shape"),
    [
        ([(1,), (4,)], None),
        ([(300, 1), (4, 768, 1)], None),
        ([(300, 2), (4, 6, 2)], [128, 128]),
    ],
)
def test_the_activation_of_an_fp8_product(shapes, block_shape):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    x, matrices = (
        torch.randn(shape).to("cuda", torch.float8_e4m3fn) for shape in [(300, 256), (4, 768, 256)]
    )
    scales = [torch.rand(shape, device="cuda") for shape in shapes]
    assert_same_bits(*both_ways(x, matrices, 2, torch.bfloat16, scales, block_shape=block_shape))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("top_k", [1, 2, 3, 4, 6, 8, 10])
def test_the_sum_of_choices(ops, dtype, top_k):
    for tokens, width in (1, 2048), (900, 2880):
        products = torch.randn(tokens, top_k, width, device="cuda").pow(5).to(dtype)
        found, expected = products.new_empty(2, tokens, width)
        choice_sum_triton(products, found)
        ops.moe_sum(products, expected)
        assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("tokens", "block_size"), [(2, None), (20, 16), (90, 32), (200, 64), (700, 128)]
)
@pytest.mark.parametrize(
    ("outputs", "inputs", "is_plain"), [(1536, 2048, True), (2880, 3000, False)]
)
def test_the_experts_gemms(dtype, tokens, block_size, outputs, inputs, is_plain):
    """Whatever blocks vLLM has.

    Unless plain: with a bias, partial tiles, an expert elsewhere, and blocks taken together.
    """
    invoke = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    x, matrices, bias = (
        torch.randn(shape, device="cuda").to(dtype) / 4
        for shape in [(tokens, inputs), (6, outputs, inputs), (6, outputs)]
    )
    if not takes(matrices):
        pytest.skip("needs a Hopper GPU")
    mask = torch.ones(tokens, dtype=torch.bool, device="cuda")
    routing = grouped(*choices(mask, 3, 6, elsewhere=not is_plain), block_size)
    results = []
    for gemm in expert_gemm, invoke.invoke_fused_moe_triton_kernel:
        config = {"BLOCK_SIZE_M": routing.block_size, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64}
        product, activations = x.new_ones(tokens, 3, outputs), x.new_ones(tokens * 3, outputs // 2)
        for epilogue in [GatedEpilogue(activations, mask)] * is_plain + [None]:
            gemm(
                *(x, matrices, product, None, None, routing.topk_weights, *routing[2:5]),
                *(epilogue is None, 3, config | {"GROUP_SIZE_M": 1}),
                compute_type=getattr(tl, str(dtype).removeprefix("torch.")),
                B_bias=None if is_plain else bias,
                calib_epilogue=epilogue,
                **UNUSED | {"use_fp8_w8a8": False, "per_channel_quant": False},
            )
        results.append((product, activations))
        routing = grouped(*routing[:2], 64 if routing.block_size <= 32 else 16)
    for found, expected in zip(*results, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("outputs", "inputs", "is_plain"), [(1536, 2048, True), (2944, 7168, False)]
)
def test_the_experts_gemms_in_block_fp8(dtype, outputs, inputs, is_plain):
    """Unless plain: with half a tile, an expert elsewhere, and blocks taken together."""
    invoke = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    x, matrices = (
        (64 * torch.randn(shape, device="cuda")).to(torch.float8_e4m3fn)
        for shape in [(700, inputs), (6, outputs, inputs)]
    )
    if not takes(matrices, [128, 128]):
        pytest.skip("needs a Hopper GPU")
    scales = [
        torch.rand(*shape, inputs // 128, device="cuda") / 256
        for shape in [(700,), (6, outputs // 128)]
    ]
    mask = torch.ones(700, dtype=torch.bool, device="cuda")
    chosen, results = choices(mask, 3, 6, elsewhere=not is_plain), []
    for gemm, block_size in (expert_gemm, 128), (invoke.invoke_fused_moe_triton_kernel, 64):
        routing = grouped(*chosen, block_size)
        config = {"BLOCK_SIZE_M": block_size, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128}
        product = torch.ones(700, 3, outputs, dtype=dtype, device="cuda")
        activations = product.new_ones(700 * 3, outputs // 2)
        for epilogue in [GatedEpilogue(activations, mask)] * is_plain + [None]:
            gemm(
                *(x, matrices, product, *scales, routing.topk_weights, *routing[2:5]),
                *(epilogue is None, 3, config | {"GROUP_SIZE_M": 1}),
                compute_type=tl.bfloat16,  # as vLLM has it for FP8, in float16 too
                block_shape=[128, 128],
                calib_epilogue=epilogue,
                **UNUSED | {"use_fp8_w8a8": True, "per_channel_quant": False},
            )
        results.append((product, activations))
    for found, expected in zip(*results, strict=True):
        assert_same_bits(found, expected)
