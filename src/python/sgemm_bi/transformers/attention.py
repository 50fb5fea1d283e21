"""The attention kernels as an attention function of transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core.checks import DTYPES, BadInputError, needs_gradient
from sgemm_bi.torch._core.reports import LENGTH
from sgemm_bi.torch._ops.attention import Arrays, Inputs, Options, attend, modes_dropout_seed
from sgemm_bi.transformers import outside_cache, pages
from sgemm_bi.transformers.limits import report_limit, require_mode
from sgemm_bi.transformers.masks import LazyMask, made_dense
from sgemm_bi.transformers.patching import uncompiled
from sgemm_bi.transformers.patterns import Layout, Order, Rule, is_capturing, reordered


def _packed(x: Tensor, order: Order | None) -> Tensor:
    return reordered(x.transpose(1, 2).flatten(0, 1), order)[None].transpose(1, 2)


def _attend(x: Inputs, options: Options) -> Tensor:
    return attend(x, options, None, False, modes_dropout_seed)[0].transpose(1, 2)


def _run(x: Inputs, options: Options, rule: Rule, layout: Layout) -> Tensor:
    """Gives [batch, queries, heads, head_dim]."""
    batch, _, queries, _ = x.q.shape
    options = options._replace(
        causal=rule.causal, end_aligned=True, window=rule.window, lookahead=rule.lookahead
    )
    x = x.with_arrays(**layout.arrays) if layout.arrays else x
    if x.arrays.cu_seqlens_q is None:
        return _attend(x, options)
    options = options._replace(
        most_queries=options.most_queries or layout.longest or queries,
        most_keys=options.most_keys or layout.longest or x.k.shape[2],
    )
    x = x._replace(
        q=_packed(x.q, layout.queries), k=_packed(x.k, layout.keys), v=_packed(x.v, layout.keys)
    )
    out = _attend(x, options).squeeze(0)
    back = None if layout.queries is None else Order(*reversed(layout.queries))
    return reordered(out, back).view(batch, queries, *out.shape[1:])


def _with_dense_mask(
    x: Inputs, options: Options, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        if pattern.altered_window and pattern.unwindowed and bias is None:
            # In the mask it would move each query's origin, which a later step's window will not.
            options, end = options._replace(window=pattern.altered_window), int(pattern.end)
            x, pattern = x._replace(k=x.k[:, :, :end], v=x.v[:, :, :end]), pattern.unwindowed
        mask = made_dense(pattern, True)
    if mask is not None:
        mask = mask[..., : x.k.shape[2]]
    if bias is not None and mask is not None:
        bias = bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    mask = mask if bias is None else bias
    if mask is not None and mask.dtype not in (torch.bool, torch.float32):
        mask = mask.to(x.q.dtype)
    return _attend(x._replace(mask=mask), options)


def _of_given_lengths(
    module: nn.Module, x: Inputs, options: Options, rule: Rule, given: dict[str, Any]
) -> Tensor:
    """For sequences that a collator, or continuous batching, has packed."""
    starts, ends = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
    longest: Any = [
        given.get(f"max_length_{each}", given.get(f"max_seqlen_{each}")) for each in "qk"
    ]
    if (
        "max_seqlen_q" in given and given.get("cache") is not None
    ):  # transformers 5.17's paged cache
        k, v = given["cache"].update(
            x.k, x.v, module.layer_idx, given["read_index"], given["write_index"]
        )
        x = x._replace(k=k[None].transpose(1, 2), v=v[None].transpose(1, 2))
        if isinstance(ends, dict):
            kind = "sliding_attention" if rule.window else "full_attention"
            ends, longest[1] = ends[kind], longest[1][kind]
    arrays = {
        "cu_seqlens_q": starts.to(x.q.device, torch.int32),
        "cu_seqlens_k": ends.to(x.q.device, torch.int32),
    }
    if rule.window and "read_index" in given:
        if given.get("position_ids") is None:
            report_limit(LENGTH, f"{type(module).__name__} has a paged window, but no positions")
        else:
            positions = given["position_ids"].flatten()
            first = positions[starts[:-1].clamp(max=len(positions) - 1)]
            arrays["first_positions"] = (first - ends.diff() + starts.diff()).int()
    if is_capturing(x.q):  # a replay may have longer sequences, which the kernels would cut short
        longest[1] = 0
    options = options._replace(
        most_queries=int(longest[0] or 0),
        most_keys=int(longest[1] or 0),
        checked="read_index" not in given,
    )
    return _run(x, options, rule, Layout(arrays))


def _on_pages(x: Inputs, options: Options, rule: Rule | None, layer: pages.Layer) -> Tensor:
    """Appends the one new token of each sequence."""
    if rule is None or not rule.causal or rule.lookahead or rule.sequences is not None:
        raise pages.Unsuited("its attention takes a mask or a bias of its own")
    if layer.shape.window and not 0 < rule.window <= layer.shape.window:
        raise pages.Unsuited("its cache has another window than its attention")
    if x.k.dtype != layer.shape.dtype:
        raise pages.Unsuited(f"it caches {layer.shape.dtype}, but attends in {x.k.dtype}")
    k, v = (each.transpose(1, 2) for each in layer.pages)
    layout = Layout({"key_lengths": layer.lengths, "block_table": layer.table})
    return _run(x._replace(k=k, v=v, new_k=x.k, new_v=x.v), options, rule, layout)


def _alike(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """In one type, as autocast gives them to `scaled_dot_product_attention`, and with one batch."""
    tensors = [q, k, v]
    kind = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and q.dtype in DTYPES:
        tensors = [each.to(torch.get_autocast_dtype(kind)) for each in tensors]
    elif not q.dtype == k.dtype == v.dtype:  # a cache that was filled under autocast
        tensors = [each.to(q.dtype) for each in tensors]
    if q.shape[0] != k.shape[0]:
        tensors = [each.expand(max(len(q), len(k)), -1, -1, -1) for each in tensors]
    return tensors


@uncompiled
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    if given.get("output_attentions"):
        raise BadInputError(
            "output_attentions needs the weights, which a prepared model never forms"
        )
    q, k, v = _alike(query, key, value)
    sinks = None if s_aux is None else s_aux.float()
    x = Inputs(q, k, v, sinks=sinks, arrays=Arrays(alibi_slopes=alibi_slopes))
    scale = q.shape[3] ** -0.5 if scaling is None else float(scaling)
    options = Options(
        scale, softcap=softcap or 0.0, dropout=dropout, tensor_cores=require_mode().tensor_cores
    )
    pattern = attention_mask.pattern if isinstance(attention_mask, LazyMask) else None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    rule = pattern.rule if pattern else None
    if (numbers := outside_cache.recording.get()) is not None:
        rule = rule if position_bias is None else None
        return outside_cache.record(x, options, rule, numbers), None
    if (layer := pages.layer_of(key)) is not None and value is layer.waiting:
        layer.waiting = None
        return _on_pages(x, options, rule if position_bias is None else None, layer), None
    if given.get("cu_seq_lens_q") is not None and (
        attention_mask is None
        or (rule and pattern and pattern.padding is None and position_bias is None)
    ):
        window = given.get("sliding_window") or getattr(module, "sliding_window", None)
        rule = rule or Rule(causal or "read_index" in given, window or 0)
        return _of_given_lengths(module, x, options, rule, given), None
    fits = pattern and (pattern.batch, pattern.keys) == k.shape[::2]
    if (
        pattern
        and rule
        and fits
        and position_bias is None
        and (not rule.causal or pattern.queries == q.shape[2])
    ):
        # A reentrant checkpoint's first pass has no gradient, but must drop what its second drops.
        trains = dropout > 0 or needs_gradient(q, k, v, s_aux)
        return _run(x, options, rule, pattern.layout(rule, trains)), None
    causal = causal and attention_mask is None and q.shape[2] > 1
    return _with_dense_mask(
        x, options._replace(causal=causal, end_aligned=not causal), attention_mask, position_bias
    ), None
