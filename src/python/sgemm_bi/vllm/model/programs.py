"""Records a prepared decoder, and fuses that tape into programs for any number of tokens."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._ops.decoding import MOST_ROWS
from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.transformers import _private, outside_cache, routing
from sgemm_bi.transformers.decoding.capturing import Trial, without_kept_casts
from sgemm_bi.transformers.decoding.experts import fuse_experts, fuse_routers
from sgemm_bi.transformers.decoding.flow import Flow
from sgemm_bi.transformers.decoding.fusing import fuse_projections, rotation_before
from sgemm_bi.transformers.decoding.playing import Player
from sgemm_bi.transformers.decoding.tape import Call, Recorder, Tape, without_unused
from sgemm_bi.transformers.hybrids import serving
from sgemm_bi.transformers.hybrids.mixing import Mixing
from sgemm_bi.transformers.inputs import first_position
from sgemm_bi.transformers.limits import require_mode
from sgemm_bi.transformers.outside_cache import Pages, Requests, Served, attend_served
from sgemm_bi.transformers.pages import Shape, Unsuited
from sgemm_bi.transformers.patching import parameters_of
from sgemm_bi.vllm.model.joining import join_projections
from sgemm_bi.vllm.model.lora import Slots
from sgemm_bi.vllm.model.sharding import Shards

_RECORDED = 9  # tokens, and then one more
CHECKED_TOKENS, _PAGE = MOST_ROWS + 6, 16  # of the request that checks the programs, and its cache


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Decoder(NamedTuple):
    """A prepared model, and the slots of its adapters if it is to run with those."""

    model: Any
    shards: Shards
    slots: Slots | None = None

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        given = {"attention_mask": tokens.new_ones(1, len(tokens), dtype=torch.bool)}
        if "position_ids" in parameters_of(self.model):
            first = first_position(self.model)
            given["position_ids"] = (positions + first if first else positions)[None]
        with (
            self.shards.gathering(),
            self.slots.adapting(len(tokens)) if self.slots else contextlib.nullcontext(),
        ):
            logits: Tensor = self.model(input_ids=tokens[None], use_cache=False, **given).logits[0]
        return logits


def _record(decoder: Decoder, count: int) -> tuple[Tape, Tape]:
    """The calls up to the LM head's input, and those from there to the logits."""
    model, recorder, cuts = decoder.model, Recorder(), []
    tokens = torch.zeros(count, dtype=torch.int32, device=model.device)
    positions = torch.arange(count, device=model.device)

    def cut(module: Any, args: Any) -> None:
        cuts.append((len(recorder.calls), recorder.value_of(args[0][0])))

    with (
        model.get_output_embeddings().register_forward_pre_hook(cut),
        _setting(outside_cache.recording, itertools.count()),
        without_kept_casts(),
        recorder,
        Trial(),  # type: ignore[no-untyped-call]
    ):
        logits = recorder.value_of(decoder.logits(tokens, positions))
    if len(cuts) != 1 or not cuts[0][1].is_whole():
        raise Unsuited("it does not call its LM head once")
    (place, hidden), inputs = cuts[0], tuple(map(recorder.value_of, (tokens, positions)))
    body, head = recorder.calls[:place], recorder.calls[place:]
    return Tape(without_unused(body, hidden), hidden, inputs), Tape(head, logits, (hidden,))


def _with_pages(tape: Tape) -> list[Call]:
    flow = Flow(tape.calls, tape.result)
    for place, call in enumerate(tape.calls):
        if call.function is torch.ops.sgemm_bi.attend_on_pages.default:
            x, places = Served(*call.args), [place]
            if found := rotation_before(flow, place, call.args[:3]):
                ((q, k, v), *rotation), places = found
                x = x._replace(q=q, k=k, v=v, rotation=tuple(rotation))
            flow.replace(places, place, Call(attend_served, x, {}, call.results))
        elif call.function is torch.ops.sgemm_bi.mix_on_states.default:
            flow.replace([place], place, call._replace(function=serving.mix_served))
    return flow.in_order()


def _for_few(tape: Tape) -> Tape:
    if not require_mode().tensor_cores:
        return tape
    calls = without_unused(fuse_experts(tape.calls), tape.result)
    flow = Flow(without_unused(fuse_routers(calls), tape.result), tape.result)
    fuse_projections(flow)
    return tape._replace(calls=flow.in_order())


def _shape_of(x: Any) -> Shape:
    return Shape(x.k.shape[1], (x.k.shape[3], x.v.shape[3]), x.k.dtype, x.window)


class Programs(NamedTuple):
    """They read the model's weights where those lie, and never call it again."""

    few: Player  # for up to MOST_ROWS tokens
    many: Player
    head: Player
    shapes: list[Shape]  # of each layer's cache, on this rank
    states: dict[int, int]  # the bytes of a request's recurrent states, by the layers' indices

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        pages: Sequence[Pages] | None,
        states: dict[int, Sequences] | None = None,
    ) -> Tensor:
        player = self.few if len(tokens) <= MOST_ROWS else self.many
        with _setting(outside_cache.current, pages), _setting(serving.current, states):
            return player(len(tokens) - _RECORDED, tokens, positions)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(len(hidden_states) - _RECORDED, hidden_states)


def _programs_of(decoder: Decoder) -> Programs:
    shards = decoder.shards
    bodies, heads = zip(*(_record(decoder, _RECORDED + i) for i in (0, 1)), strict=True)
    tapes = [shards.localized(each._replace(calls=_with_pages(each))) for each in bodies]
    shapes = [_shape_of(each.args) for each in tapes[0].calls if each.function is attend_served]
    few, many = (Player(*map(fuse, tapes)) for fuse in (_for_few, join_projections))
    mixers = (each.args for each in tapes[0].calls if each.function is serving.mix_served)
    states = {index: Mixing(*fields).state_bytes() for index, *fields in mixers}
    return Programs(few, many, Player(*map(shards.bound, heads)), shapes, states)


def _served_logits(programs: Programs, tokens: Tensor, ends: Sequence[int]) -> Tensor:
    """Of one request, in steps that end at those tokens."""
    places, pages, parts = (
        torch.arange(len(tokens), device=tokens.device),
        len(tokens) // _PAGE + 1,
        [],
    )
    caches = [
        [
            tokens.new_zeros(pages, each.heads, _PAGE, width, dtype=each.dtype)
            for width in each.widths
        ]
        for each in programs.shapes
    ]
    table = torch.arange(pages, dtype=torch.int32, device=tokens.device)[None]
    memory = {
        i: tokens.new_empty((1, size), dtype=torch.uint8) for i, size in programs.states.items()
    }
    for start, end in itertools.pairwise([0, *ends]):
        count, own = end - start, places[start:end]
        requests = Requests(
            [count], tokens.new_tensor([0, count]), tokens.new_tensor([end]), end, table, own, _PAGE
        )
        layers = [Pages(keys, values, requests) for keys, values in caches]
        bounds, seen = requests.starts if count > 1 else None, tokens.new_tensor([start])
        states = {i: Sequences(bounds, each, None, seen) for i, each in memory.items()}
        parts.append(programs.hidden_states(tokens[start:end], own, layers, states))
    return programs.logits(torch.cat(parts))


@torch.no_grad()
def record(decoder: Decoder, longest: int) -> Programs:
    """Raises `Unsuited` unless they give a short request the logits that the model gives it."""
    count, model = min(CHECKED_TOKENS, longest), decoder.model
    if _private.attention_of(model) not in (routing.KERNELS, routing.ADDITIVE):
        raise Unsuited("it writes out its attention by hand")
    positions = torch.arange(count, device=model.device)
    tokens = (positions * 7 + 3) % model.get_input_embeddings().num_embeddings
    expected = decoder.logits(tokens, positions)  # first, since a model may keep what it computes
    programs = _programs_of(decoder)
    ends = [each for each in (count - 4, count - 1, count) if each > 0]
    with torch.autocast(tokens.device.type, enabled=False):  # its casts are on the tapes
        served = _served_logits(programs, tokens.int(), ends)
    if not torch.equal(*(each.contiguous().view(torch.uint8) for each in (served, expected))):
        raise Unsuited("it has other logits on a paged cache than in one pass")
    return programs
