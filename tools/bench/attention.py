"""Attention beside PyTorch's cuDNN and FlashAttention back ends."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from sgemm_bi import _c
from sgemm_bi.flash_attn import flash_attn_func, flash_attn_with_kvcache
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timer import Case, Contender, Options, Suite, Work, mode, random

HEAD_DIMS, LENGTHS = (64, 128, 256), (1500, 4096, 8191, 32768)
CACHES = (1, 2000), (1, 64000), (8, 8191), (64, 2000), (64, 16000)  # batches and keys
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}

_MMA = ctypes.create_string_buffer(b"mma")


def stock(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    q, k, v = (item.transpose(1, 2) for item in (q, k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=True
    ).transpose(1, 2)


def peers(work: Work, options: Options) -> dict[str, Contender]:
    """Of the back ends that take the case."""
    found = {}
    for name, backend in BACKENDS.items() if options.baselines else ():
        try:
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                work()
            found[name] = Contender(work, partial(sdpa_kernel, backend))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
    return found


def tensors(batch: int, queries: int, keys: int, head_dim: int, grad: bool = False) -> list[Tensor]:
    """A model of width 4096, with a KV head for every four heads."""
    heads = 4096 // head_dim
    shapes = (queries, heads), (keys, heads // 4), (keys, heads // 4)
    return [random(batch, *shape, head_dim, grad=grad) for shape in shapes]


def passes(attention: Callable[..., Tensor], inputs: list[Tensor], causal: bool) -> Work:
    if not inputs[0].requires_grad:
        return lambda: attention(*inputs, causal=causal)
    grad = torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(attention(*inputs, causal=causal), inputs, grad)


@contextlib.contextmanager
def on_mma() -> Iterator[None]:
    """The kernels of every GPU but Hopper. No call may stay cached from before, or for after."""
    forced: dict[str, Any] = {
        call: partial(getattr(_c, call), force=ctypes.addressof(_MMA))
        for call in ("attention", "attention_backward")
    }
    with mock.patch.multiple(_c, **forced), mode():  # whose switches forget those calls
        yield


def prefill(trains: bool, context: Callable[[], Any], options: Options) -> Iterator[Case]:
    for head_dim, causal, length in itertools.product(HEAD_DIMS, (False, True), LENGTHS):
        batch = max(1, 8192 // length)
        name = f"{batch} x {length}, head_dim {head_dim}{', causal' * causal}"
        if options.wants(name):
            inputs = tensors(batch, length, length, head_dim, trains)
            ours = Contender(passes(flash_attn_func, inputs, causal), context)
            yield Case(name, "graph", ours, peers(passes(stock, inputs, causal), options))


def decoding(page: int, options: Options) -> Iterator[Case]:
    """`page` is 0, or the keys in a page. The baselines are never paged."""
    for head_dim, (batch, keys) in itertools.product(HEAD_DIMS, CACHES):
        q, k, v = inputs = tensors(batch, 1, keys, head_dim)
        lengths, table = torch.full((batch,), keys, dtype=torch.int32, device="cuda"), None
        if page:
            pages = -(-keys // page)
            table = torch.randperm(batch * pages, device="cuda").int().view(batch, pages)
            _, k, v = tensors(batch * pages, 0, page, head_dim)
        ours = partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, block_table=table)
        name = f"{batch} x {keys} keys, head_dim {head_dim}"
        yield Case(name, "graph", Contender(ours), peers(passes(stock, inputs, False), options))


def window(options: Options) -> Iterator[Case]:
    for head_dim in HEAD_DIMS:
        q, k, v = tensors(1, 8192, 8192, head_dim)
        attend = partial(flash_attn_func, q, k, v, causal=True)
        yield Case(
            f"1,024 of 8,192 tokens, head_dim {head_dim}",
            "graph",
            Contender(partial(attend, window_size=(1023, 0))),
            {"ours without a window": Contender(attend)},
        )


SUITES: dict[str, Suite] = {
    "attention-forward": partial(prefill, False, contextlib.nullcontext),
    "attention-training": partial(prefill, True, contextlib.nullcontext),
    "attention-decoding": partial(decoding, 0),
    "attention-paged": partial(decoding, 256),
    "attention-small-pages": partial(decoding, 16),
    "attention-window": window,
    "attention-mma-forward": partial(prefill, False, on_mma),
    "attention-mma-training": partial(prefill, True, on_mma),
}
