"""Turns transformers' description of a mask into lengths, windows and packing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import PADDING
from sgemm_bi.transformers.limits import report_limit
from sgemm_bi.transformers.packing import Packing


class Rule(NamedTuple):
    """Which keys a query sees, as in SgbAttention. `sequences` numbers each token's, if packed."""

    causal: bool = False
    window: int = 0
    lookahead: int = 0
    sequences: Tensor | None = None


class Order(NamedTuple):
    """Moves a flattened batch's real tokens to the front, and back again."""

    forth: Tensor
    back: Tensor


class _Reordered(torch.autograd.Function):
    """A permutation's gradient is another one, which needs no sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Order) -> Tensor:
        ctx.order = order
        return x.index_select(0, order.forth)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, ctx.order.back), None


def reordered(x: Tensor, order: Order | None) -> Tensor:
    function: Any = _Reordered
    moved: Tensor = x if order is None else function.apply(x, order)
    return moved


class Layout(NamedTuple):
    """`arrays` are fields of the kernels' inputs. With `cu_seqlens_q`, the batch is flattened."""

    arrays: dict[str, Any]
    queries: Order | None = None
    keys: Order | None = None
    longest: int = 0  # of packed sequences, if it is known


def _parts(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """The functions that it intersects, after transformers' name for each and its arguments."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        yield "", {}, function
        return
    name = function.__qualname__.partition(".")[0]
    cells = (each.cell_contents for each in function.__closure__ or ())
    given = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if name == "and_masks":
        for each in given["mask_functions"]:
            yield from _parts(each)
    elif name == "remap_positions_for_packed_sequence":
        yield from _parts(given["mask_function"])
    else:
        yield name, given, function


def _rule_of(function: Callable[..., Any]) -> Rule | None:
    parts = dict(listed := [each[:2] for each in _parts(function)])
    parts.pop("bidirectional_mask_function", None)
    rule = Rule(parts.pop("causal_mask_function", None) is not None)
    if given := parts.pop("packed_sequence_mask_function", None):
        rule = rule._replace(sequences=given["packed_sequence_mask"])
    if given := parts.pop("sliding_window_overlay", None):
        rule = rule._replace(window=given["sliding_window"])
    elif not rule.causal and (given := parts.pop("sliding_window_bidirectional_overlay", None)):
        rule = Rule(True, given["sliding_window"] + 1, given["sliding_window"], rule.sequences)
    return None if parts or len(dict(listed)) < len(listed) else rule


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _order_of(real: Tensor) -> Order:
    forth = real.flatten().logical_not().to(torch.uint8).argsort(stable=True)
    return Order(
        forth,
        torch.empty_like(forth).scatter_(0, forth, torch.arange(len(forth), device=forth.device)),
    )


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_gaps(real: Tensor) -> Tensor:
    """Whether any row of [batch, positions] has padding between two real tokens."""
    return (real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1) > 1).any()


def has_early_padding(real: Tensor) -> Tensor:
    return (real[:, 1:] > real[:, :-1]).any()


def _with_packing(given: dict[str, Any], packing: Packing) -> dict[str, Any]:
    """It takes the place of whatever packing transformers has found."""
    if not given["q_length"] == given["kv_length"] == packing.sequences.shape[1]:
        raise BadInputError("packed sequences need as many keys as tokens, so no static cache")
    parts = [
        each
        for name, _, each in _parts(given["mask_function"])
        if name != "packed_sequence_mask_function"
    ]
    own = masking_utils.packed_sequence_mask_function(packing.sequences)
    return given | {"mask_function": masking_utils.and_masks(*parts, own), "attention_mask": None}


class Pattern:
    """One mask, as the arguments of `sdpa_mask`. All layers share what is derived from them."""

    def __init__(
        self, given: dict[str, Any], dtype: torch.dtype, packing: Packing | None = None
    ) -> None:
        self.offsets = None
        if packing is not None:
            given, self.offsets = _with_packing(given, packing), packing.offsets
        if isinstance(given["q_offset"], Tensor):  # a static cache goes on to change it
            given["q_offset"] = given["q_offset"].clone()
        self.given, self.rule = given, _rule_of(given["mask_function"])
        self.batch, self.queries, self.keys = (
            given["batch_size"],
            given["q_length"],
            given["kv_length"],
        )
        self.dropped, self.device = given["kv_offset"], given["device"]
        self.end = given["q_offset"] - self.dropped + self.queries  # of the queries, among the keys
        self.padding = masking_utils.prepare_padding_mask(
            given["attention_mask"], self.keys, self.dropped
        )
        self.dtype = dtype
        self._layouts: dict[bool, Layout] = {}

    @functools.cached_property
    def dense(self) -> Tensor:
        make = masking_utils.sdpa_mask if self.dtype == torch.bool else masking_utils.eager_mask
        mask: Tensor = make(
            **self.given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        )
        return mask

    @functools.cached_property
    def has_gaps(self) -> bool:
        return self.padding is not None and bool(has_gaps(self.padding))

    @functools.cached_property
    def altered_window(self) -> int:
        """Of a window that shows, and that the model has combined with a mask of its own; or 0."""
        parts = {name: given for name, given, _ in _parts(self.given["mask_function"])}
        own = parts.get("sliding_window_overlay", {}).get("sliding_window")
        window: int = own or self.given.get("local_size") or 0
        slides = self.rule is None and "chunked_overlay" not in parts
        return window if slides and self.dropped + self.keys > window else 0

    @functools.cached_property
    def unwindowed(self) -> Pattern | None:
        """Without that window, unless that cannot be taken out or has lost its first keys."""
        parts = list(_parts(self.given["mask_function"]))
        rest = [each for name, _, each in parts if name != "sliding_window_overlay"]
        packed = any(name == "packed_sequence_mask_function" for name, _, _ in parts)
        if len(rest) == len(parts) or packed or self.dropped:
            return None
        changes = {"mask_function": masking_utils.and_masks(*rest), "local_size": None}
        return Pattern(self.given | changes, self.dtype)

    @functools.cached_property
    def real_first(self) -> Tensor | None:
        """Each row's keys with the padding moved to the end, or None if it is there already."""
        if self.padding is None or not has_early_padding(self.padding):
            return None
        real: Tensor = self.padding[:, self.dropped : self.dropped + self.keys]
        return real.logical_not().to(torch.uint8).argsort(stable=True)

    def layout(self, rule: Rule, for_backward: bool) -> Layout:
        if for_backward not in self._layouts:
            self._layouts[for_backward] = self._find_layout(rule, for_backward)
        return self._layouts[for_backward]

    def _filled(self, number: int | Tensor) -> Tensor:
        return torch.zeros(self.batch, dtype=torch.int32, device=self.device).add_(number)

    def _find_layout(self, rule: Rule, for_backward: bool) -> Layout:
        if self.offsets is not None:
            return Layout({"cu_seqlens_q": self.offsets, "cu_seqlens_k": self.offsets})
        if rule.sequences is not None:
            starts = rule.sequences.diff(prepend=rule.sequences[:, :1] - 1).flatten().nonzero()
            offsets = torch.nn.functional.pad(
                starts[:, 0].int(), (0, 1), value=rule.sequences.numel()
            )
            return Layout(
                {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
                longest=int(offsets.diff().max()),
            )
        arrays, padding = {}, self.padding
        if self.dropped:
            arrays["first_positions"] = self._filled(
                self.dropped if padding is None else padding[:, : self.dropped].sum(1)
            )
        ends_with_keys = not rule.causal or (isinstance(self.end, int) and self.end == self.keys)
        if padding is None and ends_with_keys:
            return Layout(arrays)
        columns = torch.arange(self.keys, device=self.device)
        real = columns < self._filled(self.end if rule.causal else self.keys)[:, None]
        if padding is not None:
            real &= padding[:, self.dropped : self.dropped + self.keys]
        if not is_capturing(real):
            lost = ~real[:, : self.keys - self.queries].all(1) & (
                arrays.get("first_positions", 0) > 0
            )
            facts = real.all(), real[:, 0].all(), has_gaps(real), lost.any()
            whole, starts_at_once, gaps, lacks_keys = torch.stack(facts).tolist()
            if lacks_keys and gaps | (not starts_at_once):
                report_limit(
                    PADDING, "padding inside a window, whose cache has dropped keys for it"
                )
            sees_ahead = not rule.causal or rule.lookahead > 0
            if whole or (starts_at_once and ends_with_keys and not (gaps or sees_ahead)):
                return Layout(arrays)
            if not (gaps or for_backward or rule.lookahead):
                starts = real.to(torch.uint8).argmax(1).int()
                ends = self._filled(starts + real.sum(1) if sees_ahead else self.end)
                return Layout(arrays | {"key_starts": starts, "key_lengths": ends})
        arrays["cu_seqlens_k"] = _offsets(real.sum(1))
        if not rule.causal:
            return Layout(
                arrays | {"cu_seqlens_q": _offsets(self._filled(self.queries))},
                None,
                _order_of(real),
            )
        asking = real[:, columns[: self.queries] + (self.end - self.queries)]
        arrays["cu_seqlens_q"] = _offsets(asking.sum(1))
        return Layout(arrays, _order_of(asking), _order_of(real))
