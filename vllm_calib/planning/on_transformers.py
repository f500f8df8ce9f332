"""Estimate the memory that Transformers' code needs, where it differs from vLLM's."""

from vllm_calib.models.config import Config
from vllm_calib.models.shape import Shape

SCORE_BYTES = 12
"""For each head and pair of tokens: five copies of the score, with a quarter more keys."""
MASK_BYTES = 8
COPIES = 12
"""Of a step's hidden states, which code without fused kernels holds at a time."""
SLACK = 3 << 29
"""For CUDA's libraries, and for blocks that torch keeps after use: 1.2 GiB on an H200."""
INDEX_HEAD_KEYS = "index_n_heads", "indexer_n_heads"


def streams(shape: Shape) -> int:
    """Count a token's hidden states. Hyper-connections carry several side by side."""
    return Config(shape.config).size("hc_mult", "hc_count") or 1


def squared_heads(shape: Shape) -> int:
    """Count the heads whose scores are held for all pairs of tokens, as in sparse attention."""
    config = Config(shape.config)
    has_sinks = shape.architecture.startswith(("GptOss", "MiMoV2"))
    index_heads = config.size(*INDEX_HEAD_KEYS)
    return max(index_heads, shape.heads) if index_heads or has_sinks else 0


def attention_bytes(shape: Shape, longest: int, step_tokens: int) -> int:
    """Count the bytes that grow with the square of a prompt's length."""
    pairs = longest * max(longest, step_tokens)
    return pairs * (SCORE_BYTES * squared_heads(shape) + MASK_BYTES)


def longest_prompt(shape: Shape, room: int) -> int:
    """Find the longest prompt, as a power of two, whose attention fits into so many bytes."""
    return max((2**n for n in range(24) if attention_bytes(shape, 2**n, 0) <= room), default=1)


def working_bytes(shape: Shape, tokens: int, value_bytes: int) -> int:
    """Estimate a step's activations, beside those of attention."""
    experts = (layer.experts for layer in shape.layers if layer.experts)
    routed = max((3 * each.top_k * (each.inputs + each.width) for each in experts), default=0)
    widest = max(sum(matrix.outputs) for layer in shape.layers for matrix in layer.matrices)
    return tokens * value_bytes * (max(routed, 3 * widest) + COPIES * streams(shape) * shape.hidden)


def slack_bytes(shape: Shape, value_bytes: int) -> int:
    """Count what stages leave free of a GPU, if they can. A comparison holds a second head."""
    return SLACK + shape.vocabulary * shape.hidden * value_bytes
