"""Causal attention over vLLM's paged cache, one request at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from vllm_calib.errors import CalibError


class TorchAttentionBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type:
        return CommonMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        return 2, num_blocks, block_size, num_kv_heads, head_size


class CommonMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the parent
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        return common_attn_metadata


class TorchAttention(CPUAttentionBackendImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        lacking = {
            "ALiBi": self.alibi_slopes is not None,
            "soft-capped attention": self.logits_soft_cap,
            "attention sinks": self.sinks is not None,
            "shared KV caches": self.kv_sharing_target_layer_name,
            "encoder attention": self.attn_type != AttentionType.DECODER,
        }
        for feature, needed in lacking.items():
            if needed:
                raise CalibError(f"this model needs a GPU: the CPU engine lacks {feature}")

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        batch: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if batch is None:  # a warm-up pass, before the cache exists
            return output.zero_()
        slots = kv_cache.flatten(1, 2)
        rows = batch.num_actual_tokens
        slots[:, batch.slot_mapping[:rows]] = torch.stack([key[:rows], value[:rows]])

        block_size, bounds = kv_cache.shape[2], batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens.tolist()):
            span = slice(bounds[request], bounds[request + 1])
            positions = torch.arange(length)
            blocks = batch.block_table_tensor[request, positions // block_size].long()
            keys, values = slots[:, blocks * block_size + positions % block_size]
            output[span] = self._attend(query[span], keys, values)
        return output

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The queries are the sequence's last positions. All are [tokens, heads, size]."""
        past = len(keys) - len(queries)
        visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril_(past)
        if (reach := self.sliding_window[0]) >= 0:
            visible.triu_(past - reach)
        by_head = [tensor.transpose(0, 1)[None] for tensor in (queries, keys, values)]
        result = scaled_dot_product_attention(
            by_head[0], by_head[1], by_head[2], visible, scale=self.scale, enable_gqa=True
        )
        return result[0].transpose(0, 1)
