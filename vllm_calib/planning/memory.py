"""Count the bytes that one worker holds. The tests compare them with a live engine's."""

from collections import Counter
from math import ceil

from vllm_calib.config.defaults import GPU_BUFFER_TOKENS, GRAM_TILE, MAX_DOMAINS
from vllm_calib.config.registry import COVARIANCE
from vllm_calib.models.layers import Layer
from vllm_calib.planning.setup import Setup
from vllm_calib.planning.sites import sites_of
from vllm_calib.statistics import DECLARED
from vllm_calib.statistics.fields import Axis

MIB = 1 << 20
# Fitted to what vLLM's profiler finds. See docs/reference/performance.md.
LOGIT_BYTES = 14
HIDDEN_COPIES = 3
LIBRARIES = 250 * MIB
GRAPHS, A_GRAPHS_LAYER = 360 * MIB, 210 << 10
GRAPH_SIZES = 1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)
CACHE_BLOCK, LATENT_TOKENS = 16, 1 << 16
"""vLLM's tokens in a block of the KV cache, and the most that latent attention expands at once."""


class Worker:
    """Counts the memory of the first rank of one pipeline stage."""

    def __init__(self, setup: Setup, stage: int, layers: range | None = None) -> None:
        """Describe the worker. `layers` are those that are loaded, if the model is streamed."""
        self.setup, self.hidden, self.options = setup, setup.shape.hidden, setup.settings.options
        indices = setup.layers_of(stage) if layers is None else layers
        self.layers = [setup.shape.layers[index] for index in indices]
        self.is_first, self.is_last = stage == 0, stage == setup.stages - 1
        self.expert_ranks = setup.tensors * setup.engines
        self.owners = 1 if setup.given.get("enable_eplb") else self.expert_ranks
        """Ranks that divide the experts' totals. Load balancing may bring any expert to any."""

    def weights(self) -> int:
        setup, plain = self.setup, self.setup.value_bytes
        small = bits / 8 if (bits := setup.quantization.bits) else plain
        dense = plain if setup.quantization.method == "mxfp4" else small
        always = setup.shape.family.on_every_stage
        tables = (self.is_first or "embedding" in always) + (self.is_last or "head" in always)
        tables = min(tables, 1) if setup.shape.is_tied else tables
        total = tables * setup.shape.vocabulary * self.hidden * plain / setup.tensors
        for layer in self.layers:
            total += layer.embedded * plain / setup.tensors
            for _, inputs, outputs, split in layer.matrices:
                size = inputs * sum(outputs) * (plain if split == "router" else dense)
                total += size / setup.tensors if split == "sharded" else size
            if layer.cached and not layer.queries:  # ranks beyond the KV heads hold copies
                copied = self._cached(layer) - layer.cached / setup.tensors
                total += copied * self.hidden * dense
            if experts := layer.experts:
                held = (experts.number + self._redundant()) / self.expert_ranks
                total += held * experts.matrices * experts.width * experts.inputs * small
        return round(total)

    def statistics(self) -> dict[str, int]:
        """Count the bytes of each statistic except covariance."""
        setup, byte_counts = self.setup, Counter[str]()
        lengths: dict[Axis, int] = {"token": setup.step_tokens, "prompt": 0}
        lengths["slot"] = self.options.output_reservoir_cap
        for site in sites_of(self.layers, self.hidden, self.is_last, setup.tensors, self.owners):
            for name in setup.settings.capture:
                if name == COVARIANCE or site.source not in DECLARED[name].sources:
                    continue
                for field in (f for f in DECLARED[name].fields.values() if not f.derive):
                    copies = 2 if site.source == "router" and "sink" not in field.axes else 1
                    sizes = lengths | site.lengths
                    sizes["domain"] = 1 if "partner" in field.axes else MAX_DOMAINS
                    byte_counts[name] += copies * field.size(sizes, setup.value_bytes)
        return dict(byte_counts)

    def covariance(self, growth: int = 1) -> list[int]:
        """Count the covariance's bytes in each layer that has any.

        The buffers have `growth` times their least length.
        """
        setup, sizes = self.setup, []
        tokens = setup.step_tokens * (setup.engines if setup.shape.has_experts else 1)
        tokens = growth * max(tokens, GPU_BUFFER_TOKENS * setup.device.is_gpu)

        def size(matrices: int, width: int, rows: int = 1, top_k: int = 1) -> int:
            side = ceil(width / GRAM_TILE)
            sums = matrices * side * (side + 1) // 2 * GRAM_TILE**2 * 4
            return sums + tokens * (rows * width * setup.value_bytes + top_k * 4)

        for layer in self.layers:
            total = 0
            if experts := layer.experts:
                owned, top_k = ceil(experts.number / self.owners), experts.top_k
                total += size(owned, experts.inputs, 1, top_k)
                total += size(owned, experts.width, top_k, top_k) * self.options.input_cov_down
            if self.options.input_cov_dense or not setup.shape.has_experts:
                # Ranks take these by turns, so one may get a layer's largest.
                each = sorted((size(1, matrix.inputs) for matrix in layer.matrices), reverse=True)
                total += sum(each[:: setup.tensors])
            sizes.append(total)
        return list(filter(None, sizes))

    def working(self, loading: int = 0) -> int:
        """Estimate the bytes of activations, sampler, experts' workspace and CUDA graphs.

        `loading` bytes are added for a stage's load. Latent attention reuses them afterwards.
        """
        setup, workspace, widest = self.setup, 0, 0
        for layer in self.layers:
            widest = max(
                widest, *(sum(m.outputs) * 3 // 2 // setup.tensors for m in layer.matrices)
            )
            if experts := layer.experts:
                is_whole = setup.given.get("enable_expert_parallel")
                width = experts.width // (1 if is_whole else self.expert_ranks)
                rows = max(width, self.hidden) + max(2 * width, self.hidden)
                workspace = max(workspace, setup.engines * experts.top_k * rows)
        step = setup.step_tokens * setup.value_bytes
        logits = self.is_last * setup.sequences * setup.shape.vocabulary * LOGIT_BYTES
        forward = step * (widest + HIDDEN_COPIES * self.hidden)
        forward += max(self._latent_context() - loading, 0)
        total = step * workspace + max(forward, step * self.hidden + logits) + loading
        # vLLM captures a size once for mixed batches, and once more if decode can fill it.
        count = sum(size <= setup.sequences * n for size in GRAPH_SIZES for n in (1, 2))
        graphs = GRAPHS + A_GRAPHS_LAYER * count * len(self.layers)
        return total + LIBRARIES * setup.device.is_gpu + graphs * setup.has_graphs

    def token_cache(self) -> int:
        return sum(map(self._token_bytes, self.layers))

    def sequence_cache(self) -> int:
        """Count the bytes of the least KV cache with which vLLM starts: one longest request's."""
        setup, total = self.setup, 0
        for layer in self.layers:
            tokens = min(setup.context, (layer.sliding_window or setup.context) + setup.step_tokens)
            total += self._token_bytes(layer) * tokens
            total += layer.state // setup.tensors * setup.value_bytes
        return total

    def _latent_context(self) -> int:
        """Count the bytes into which latent attention expands earlier tokens' keys and values."""
        setup, matrices = self.setup, (m for layer in self.layers for m in layer.matrices)
        width = max((sum(m.outputs) for m in matrices if "kv_b_proj" in m.module), default=0)
        tokens = min(max(8 * setup.context, 4 * CACHE_BLOCK * setup.sequences), LATENT_TOKENS)
        return tokens * width // setup.tensors * setup.value_bytes * setup.device.is_gpu

    def _token_bytes(self, layer: Layer) -> int:
        """Count one token's bytes in a layer's KV cache.

        A GPU keeps the keys of sparse attention's index in FP8, with a scale for each 128.
        """
        setup = self.setup
        index = layer.indexed * (132 if setup.device.is_gpu else 128 * setup.value_bytes) // 128
        return self._cached(layer) * setup.cache_bytes + index

    def _cached(self, layer: Layer) -> int:
        return layer.cached // min(self.setup.tensors, layer.cache_heads)

    def _redundant(self) -> int:
        config = self.setup.given.get("eplb_config") or {}
        return (config if isinstance(config, dict) else vars(config)).get(
            "num_redundant_experts", 0
        )


def layer_weights(setup: Setup, indices: range) -> list[int]:
    """Count the bytes of each of these layers' weights, without the embedding and the head."""
    outside = Worker(setup, 0, range(0)).weights()
    return [Worker(setup, 0, range(index, index + 1)).weights() - outside for index in indices]
