"""Tells vLLM's cache manager what each layer needs, and takes a step's pages from it."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention import backend

from sgemm_bi.transformers.outside_cache import Pages, Requests
from sgemm_bi.transformers.pages import Shape
from sgemm_bi.vllm import _private


class _Builder(backend.AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, spec: Any, names: list[str], config: Any, device: Any) -> None:
        super().__init__(spec, names, config, device)
        self.window = config.compilation_config.static_forward_context[names[0]].shape.window

    @classmethod
    def get_cudagraph_support(cls, config: Any, spec: Any) -> Any:
        return backend.AttentionCGSupport.UNIFORM_BATCH

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **unused: Any) -> Requests:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        return Requests(
            step.query_start_loc_cpu.diff().tolist(),
            step.query_start_loc,
            step.seq_lens[:count],
            step.max_seq_len,
            step.block_table_tensor[:count],
            step.slot_mapping,
            self.kv_cache_spec.block_size,
            self.window,
        )


class _Backend(backend.AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "SGEMM_BI"

    @staticmethod
    def get_impl_cls() -> Any:
        """The model's tape calls attention by itself."""
        return backend.AttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return _Builder

    @staticmethod
    def get_kv_cache_shape(
        pages: int, page_size: int, heads: int, head_size: int, **unused: Any
    ) -> tuple[int, ...]:
        """Later releases have this shape without asking. A key and its value make a row."""
        return pages, heads, page_size, 2 * head_size

    @classmethod
    def supported_kv_cache_layouts(cls) -> Any:
        return _private.layouts_by_head()


class Layer(AttentionLayerBase):  # type: ignore[misc]
    kv_cache: Tensor  # which vLLM gives it

    def __init__(self, name: str, shape: Shape) -> None:
        self.layer_name, self.shape = name, shape

    def get_attn_backend(self) -> Any:
        return _Backend

    def get_kv_cache_spec(self, config: Any) -> Any:
        heads, widths, dtype, window, _ = self.shape
        sizes = {"num_kv_heads": heads, "head_size": -(-sum(widths) // 2), "dtype": dtype}
        return _private.cache_spec(window, block_size=config.cache_config.block_size, **sizes)

    get_kv_cache_config = get_kv_cache_spec  # its name in later releases


def pages_of(layers: list[Layer], steps: dict[str, Requests]) -> list[Pages]:
    """What `Requests` derive is derived afresh, so that a graph has it even after a warm-up."""
    fresh = {id(each): each for each in steps.values()}
    fresh = {key: dataclasses.replace(each) for key, each in fresh.items()}
    found = []
    for layer in layers:
        (keys, values), rows = layer.shape.widths, layer.kv_cache
        requests = fresh[id(steps[layer.layer_name])]
        found.append(Pages(rows[..., :keys], rows[..., keys : keys + values], requests))
    return found
