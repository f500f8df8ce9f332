"""The bytes that one worker holds. tests/plan_checks.py holds them against a live engine's."""

from collections import Counter
from math import ceil

from vllm_calib.defaults import GPU_BUFFER_TOKENS, GRAM_TILE, MAX_DOMAINS
from vllm_calib.plan.setup import Setup
from vllm_calib.plan.shape import Experts, Layer

MIB = 1 << 20
# Fitted to what vLLM's profiler finds. See docs/planning.md.
LOGIT_BYTES = 14
HIDDEN_COPIES = 3
LIBRARIES = 250 * MIB
GRAPHS, A_GRAPHS_LAYER = 360 * MIB, 210 << 10
GRAPH_SIZES = 1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)
# vLLM builds these on every pipeline stage, though one stage uses them.
HEAD_ON_ALL = {"GptOss", "GraniteMoe", "Mixtral", "Olmoe", "Qwen2Moe", "Qwen3Moe", "Qwen3Next"}
EMBEDDING_ON_ALL = {*HEAD_ON_ALL, "Qwen3_5Moe"}


class Worker:
    """The first rank of one pipeline stage."""

    def __init__(self, setup: Setup, stage: int) -> None:
        self.setup, self.hidden, self.options = setup, setup.shape.hidden, setup.settings.options
        self.layers = [setup.shape.layers[index] for index in setup.layers_of(stage)]
        self.is_first, self.is_last = stage == 0, stage == setup.stages - 1
        self.expert_ranks = setup.tensors * setup.engines

    def weights(self) -> int:
        setup, plain = self.setup, self.setup.value_bytes
        small = bits / 8 if (bits := setup.quantization.bits) else plain
        dense = plain if setup.quantization.method == "mxfp4" else small
        name = setup.shape.architecture.partition("For")[0]
        tables = (self.is_first or name in EMBEDDING_ON_ALL) + (self.is_last or name in HEAD_ON_ALL)
        tables = min(tables, 1) if setup.shape.is_tied else tables
        total = tables * setup.shape.vocabulary * self.hidden * plain / setup.tensors
        for layer in self.layers:
            for inputs, outputs, split in layer.matrices:
                size = inputs * sum(outputs) * (plain if split == "router" else dense)
                total += size / setup.tensors if split == "sharded" else size
            if layer.cached and not layer.queries:  # ranks beyond the KV heads hold copies
                copied = self._cached(layer) - layer.cached / setup.tensors
                total += copied * self.hidden * dense
            if experts := layer.experts:
                held = (experts.number + self._redundant()) / self.expert_ranks
                total += held * 3 * experts.width * self.hidden * small
        return round(total)

    def statistics(self) -> dict[str, int]:
        """All but covariance."""
        setup, found = self.setup, Counter[str]()
        inputs = self.hidden * self.is_last / setup.tensors
        for layer in self.layers:
            inputs += (sum(m.inputs for m in layer.matrices) + layer.queries) / setup.tensors
            found["absmax"] += 4 * ceil(layer.cached / setup.tensors)
            if not (experts := layer.experts):
                continue
            owned, sample = self._owned(experts), self.hidden * setup.value_bytes + 8
            inputs += owned * (self.hidden + experts.width)
            # Each has a count beside its value. The router's keep sinks apart.
            found["reap-scores"] += MAX_DOMAINS * owned * 16
            found["per-expert-max"] += MAX_DOMAINS * owned * 12
            found["routing-stats"] += MAX_DOMAINS * experts.number * 32
            found["router-logits-stats"] += MAX_DOMAINS * experts.number * 32
            found["wanda-scalar-row"] += owned * self.hidden * 8
            found["output-reservoir"] += owned * self.options.output_reservoir_cap * sample
            found["block-outputs"] += setup.step_tokens * self.hidden * setup.value_bytes
        found.update({"imatrix": round(8 * inputs), "absmax": round(4 * inputs)})
        return {name: found[name] for name in setup.settings.capture if name in found}

    def covariance(self, growth: int = 1) -> list[int]:
        """For each layer that has any, with buffers of so many times their least length."""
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
                owned, top_k = self._owned(experts), experts.top_k
                total += size(owned, self.hidden, 1, top_k)
                total += size(owned, experts.width, top_k, top_k) * self.options.input_cov_down
            if self.options.input_cov_dense or not setup.shape.has_experts:
                # Ranks take these by turns, so one may get a layer's largest.
                each = sorted((size(1, matrix.inputs) for matrix in layer.matrices), reverse=True)
                total += sum(each[:: setup.tensors])
            sizes.append(total)
        return list(filter(None, sizes))

    def working(self) -> int:
        """An estimate of activations, the sampler, the experts' workspace and CUDA graphs."""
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
        total = step * workspace + max(forward, step * self.hidden + logits)
        # vLLM captures a size once for mixed batches, and once more if decode can fill it.
        count = sum(size <= setup.sequences * n for size in GRAPH_SIZES for n in (1, 2))
        graphs = GRAPHS + A_GRAPHS_LAYER * count * len(self.layers)
        return total + LIBRARIES * setup.device.is_gpu + graphs * setup.has_graphs

    def token_cache(self) -> int:
        return sum(map(self._cached, self.layers)) * self.setup.cache_bytes

    def sequence_cache(self) -> int:
        """The least KV cache with which vLLM starts: that of one longest request."""
        setup, total = self.setup, 0
        for layer in self.layers:
            tokens = min(setup.context, (layer.window or setup.context) + setup.step_tokens)
            total += self._cached(layer) * tokens * setup.cache_bytes
            total += layer.state // setup.tensors * setup.value_bytes
        return total

    def _cached(self, layer: Layer) -> int:
        return layer.cached // min(self.setup.tensors, layer.cache_heads)

    def _owned(self, experts: Experts) -> int:
        """With load balancing, any expert may come to any rank."""
        if self.setup.given.get("enable_eplb"):
            return experts.number
        return ceil(experts.number / self.expert_ranks)

    def _redundant(self) -> int:
        config = self.setup.given.get("eplb_config") or {}
        return (config if isinstance(config, dict) else vars(config)).get(
            "num_redundant_experts", 0
        )
