"""Finds routers and experts among a recorded step's calls, and puts one call in the place of each.

transformers sorts the tokens by expert, runs two grouped GEMMs, and undoes the order. For a few
tokens, those two dozen small kernels take far longer than reading the experts' weights.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops.decoding import MOST_ROWS, Layer, mix_experts, route
from sgemm_bi.transformers.decoding.tape import Call, Memory, Value

_MOST_EXPERTS, _MOST_CHOSEN = 512, 16


class _Term(NamedTuple):
    """A tensor as a formula. One that is not all of an operator's result has no name.

    A name has no underscore at either end, so an operator in place has that of its other form.
    """

    name: str
    args: tuple[Any, ...]
    value: Value  # as its reader views it
    origin: tuple[int, int] = (-1, 0)  # the call's place, and which of its results this is


class _Formulas:
    """Of each call's results. Writing to a memory gives it a new formula."""

    def __init__(self, calls: list[Call]) -> None:
        self.latest: dict[Memory, _Term] = {}
        self.of_calls: list[_Term | None] = []
        for place, call in enumerate(calls):
            name = getattr(call.function, "overloadpacket", call.function).__name__.strip("_")
            name = "to" if name == "to_copy" else name
            if name not in ("to", "arange", "empty_like", "cumsum") and call.kwargs:
                name = ""
            args = tuple(map(self._operand, call.args))
            made = [each for each in (*call.results, *call.written) if each is not None]
            for i, each in enumerate(made):
                self.latest[each.memory] = _Term(name * each.is_whole(), args, each, (place, i))
            self.of_calls.append(self.latest[made[0].memory] if made else None)

    def _operand(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self._operand(each) for each in given]
        return self.term_of(given) if isinstance(given, Value) else given

    def term_of(self, value: Value) -> _Term:
        found = self.latest.get(value.memory, _Term("", (), value))
        is_same = value.is_whole() and value.dtype == found.value.dtype
        return found._replace(name=found.name * is_same, value=value)

    def lasts(self, term: _Term) -> bool:
        """Whether it is contiguous, and no later call writes to it."""
        return term.value.is_contiguous() and self.term_of(term.value).origin == term.origin


def _uncast(term: _Term) -> _Term:
    return term.args[0] if term.name == "to" else term


class _Order:
    """The tokens' choices, sorted by expert. `order` is the permutation that does that."""

    def __init__(self, order: _Term, experts: int) -> None:
        self.order, self.experts = order, experts

    def is_order(self, term: _Term) -> bool:
        return (term.name, term.origin, term.value) == ("sort", self.order.origin, self.order.value)

    def is_sorted(self, term: _Term) -> bool:
        return (term.name, term.origin) == ("sort", (self.order.origin[0], 0))

    def are_offsets(self, term: _Term) -> bool:
        match term:
            case _Term("cumsum", (_Term("histc", (chosen, bins, 0, last)), 0)):
                return (
                    (bins, last + 1) == (self.experts, self.experts)
                    and chosen.value.dtype in (torch.int32, torch.float32)
                    and self.is_sorted(_uncast(chosen))
                )
        return False

    def unmasked(self, term: _Term) -> _Term:
        """Rows of a choice beyond the last expert become zeros, as they do in the fused call."""
        match term:
            case _Term(
                "masked_fill", (_Term() as rows, _Term("ge", (chosen, self.experts)), 0)
            ) if self.is_sorted(chosen):
                return rows._replace(value=term.value)
        return term

    def input_of(self, term: _Term, parts: int) -> tuple[_Term, Layer] | None:
        """Of a grouped GEMM on these groups, with its weights as [experts, outputs, inputs].

        FP8 weights must have that many parts.
        """
        match self.unmasked(term):
            case _Term("grouped_mm", (rows, _Term(value=given), offsets)) if self.are_offsets(
                offsets
            ):
                (count, k, n), (apart, down, across) = given.shape, given.strides
                weights = dataclasses.replace(
                    given, shape=(count, n, k), strides=(apart, across, down)
                )
                if (
                    count == self.experts
                    and k % 8 == 0
                    and len(rows.value.shape) == 2
                    and weights.is_aligned()
                ):
                    return self.unmasked(rows), Layer(weights)
            case _Term(
                "fp8_product",
                (rows, codes, scales, format, own_parts, None, _Term() as offsets, *_),
            ):
                if (
                    self.are_offsets(offsets)
                    and own_parts == parts
                    and codes.value.shape[2] % 16 == 0
                    and codes.value.is_aligned()
                    and scales.value.is_contiguous()
                ):
                    return self.unmasked(rows), Layer(codes.value, None, scales.value, format)
        return None


def _unsorted(term: _Term) -> tuple[_Term, _Term] | None:
    """What is put back in the tokens' order, and the permutation that had sorted it."""
    match term:
        case _Term(
            "index", (rows, [_Term("index_put", (_, [order], _Term("arange", (count,))))])
        ) if (
            order.name == "sort"
            and order.origin[1] == 1
            and len(order.args) == 1
            and order.value.shape == rows.value.shape[:1] == (count,)
        ):
            return rows, order
    return None


def _weighted(term: _Term) -> tuple[_Term, _Term, _Term] | None:
    """The sorted results, the tokens' weights and the permutation, in whichever order they act."""
    match term, _unsorted(term):
        case _Term("mul", (rows, weights)), _ if found := _unsorted(rows):
            fits = (
                weights.value.shape == (*term.value.shape[:2], 1)
                and rows.value.shape == term.value.shape
            )
            return (found[0], weights, found[1]) if fits else None
        case _, (_Term("mul", (rows, _Term("index", (weights, [order]), taken))), permutation):
            fits = order.origin == permutation.origin and taken.shape == (
                *weights.value.shape,
                1,
            ) == (*order.value.shape, 1)
            return (rows, weights, permutation) if fits else None
    return None


def _mlp_of(results: _Term, order: _Term, top_k: int) -> tuple[_Term, Any, int] | None:
    """The tokens, the layers and the activation that those sorted results come from."""
    gemm = results.args[0] if results.name == "masked_fill" else results
    if (
        gemm.name not in ("grouped_mm", "fp8_product")
        or len(shape := gemm.args[1].value.shape) != 3
    ):
        return None
    sorting = _Order(order, shape[0])
    match sorting.input_of(results, 1):
        case _Term("gated", (halves, None, activation, True)), down:
            match sorting.input_of(halves, 2):
                case _Term("index", (x, [_Term("floor_divide", (taken, by))])), gate_up if (
                    by == top_k
                    and sorting.is_order(taken)
                    and gate_up.weight.shape[1] == 2 * down.weight.shape[2]
                    and gate_up.format == down.format
                ):
                    return x, (gate_up, down), activation
    return None


def _experts_for(term: _Term, formulas: _Formulas) -> tuple[Any, ...] | None:
    """The arguments of `mix_experts`, if it gives that."""
    match _uncast(term):
        case _Term("sum", (products, [1]), summed) if len(products.value.shape) == 3:
            found, (rows, top_k, k) = _weighted(products), products.value.shape
        case _:
            return None
    if not found or not (mlp := _mlp_of(found[0], found[2], top_k)):
        return None
    weights, indices, (x, layers, activation) = found[1], found[2].args[0], mlp
    experts, outputs, _ = layers[1].weight.shape
    fits = (
        x.value.shape == (rows, k) == (rows, outputs)
        and x.value.dtype == term.value.dtype != torch.float32
        and all(each.format or each.weight.dtype == x.value.dtype for each in layers)
        and weights.value.dtype in DTYPES
        and summed.dtype == torch.promote_types(x.value.dtype, weights.value.dtype)
        and indices.value.dtype == torch.int64
        and 0 < rows <= MOST_ROWS
        and top_k <= min(_MOST_CHOSEN, experts)
        and experts <= _MOST_EXPERTS
        and x.value.is_aligned()
        and all(map(formulas.lasts, (weights, indices)))
    )
    return (x.value, (weights.value, indices.value), layers, activation) if fits else None


def _with_residual(term: _Term, formulas: _Formulas) -> tuple[Any, ...] | None:
    if term.name != "add":
        return _experts_for(term, formulas)
    layout = term.value.shape, term.value.dtype
    if not all(
        isinstance(each, _Term) and (each.value.shape, each.value.dtype) == layout
        for each in term.args
    ):
        return None
    for own, other in term.args, term.args[::-1]:
        if (arguments := _experts_for(own, formulas)) and formulas.lasts(other):
            return *arguments, other.value
    return None


def fuse_experts(calls: list[Call]) -> list[Call]:
    """It leaves the calls that are then unused."""
    formulas, fused = _Formulas(calls), list(calls)
    for place, term in enumerate(formulas.of_calls):
        if term and not calls[place].written and (arguments := _with_residual(term, formulas)):
            fused[place] = Call(mix_experts, arguments, {}, [term.value])
    return fused


def _router_for(weights: _Term) -> tuple[_Term, _Term, bool] | None:
    """The logits, their `topk`, and whether its values are then divided by their sum."""
    top, normalize = _uncast(weights), False
    match top:
        case _Term("div", (values, _Term("sum", (same, [-1], True)))) if values == same:
            top, normalize = values, True
    match top:
        case _Term("topk", (_Term("softmax", (logits, -1, *_), chances), count), _, (_, 0)) if (
            chances.dtype == top.value.dtype == torch.float32
            and len(chances.shape) == 2
            and chances.shape == logits.value.shape
            and top.value.shape == (chances.shape[0], count)
            and 0 < count <= _MOST_CHOSEN
            and chances.shape[1] <= _MOST_EXPERTS
        ):
            return (
                _uncast(logits) if logits.value.dtype == torch.float32 else logits,
                top,
                normalize,
            )
    return None


def fuse_routers(calls: list[Call]) -> list[Call]:
    """Of those whose experts are fused. One call makes new weights and indices just before them."""
    formulas, fused = _Formulas(calls), []
    for call, term in zip(calls, formulas.of_calls, strict=True):
        if term is None or call.function is not mix_experts:
            fused.append(call)
            continue
        x, routing, *rest = call.args
        weights, indices = map(formulas.term_of, routing)
        match _router_for(weights):
            case logits, top, normalize if (
                (indices.name, indices.origin) == ("topk", (top.origin[0], 1))
                and logits.value.dtype in DTYPES
                and formulas.lasts(logits)
            ):
                routing = tuple(
                    dataclasses.replace(each, memory=Memory(each.memory.size)) for each in routing
                )
                count, shape = top.value.shape[1], top.args[0].value.shape
                given = dataclasses.replace(logits.value, shape=shape, strides=(shape[1], 1))
                fused.append(
                    Call(route, (given, count, normalize, weights.value.dtype), {}, list(routing))
                )
        fused.append(call._replace(args=(x, routing, *rest)))
    return fused
