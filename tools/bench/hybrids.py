"""The gated delta rule beside flash-linear-attention, and Mamba-2's scan beside transformers'."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import sgemm_bi
import torch
from sgemm_bi import _c
from sgemm_bi.torch._ops.delta import delta, state_bytes
from sgemm_bi.torch._ops.sequences import Sequences
from torch import Tensor
from torch.nn import functional

from .timer import Case, Contender, Options, Suite, Work, in_turns, random

KEY_HEADS, HEADS, DIM = 16, 32, 128
MAMBA2 = 8, 128, 128, 64  # Nemotron-H 8B's groups and heads, and their sizes
PACKS = {
    "1 x 8192": [8192],
    "2 x 8192": [8192] * 2,
    "4 x 4096": [4096] * 4,
    "8 x 4096": [4096] * 8,
    "packed, 6 long": [1530, 5011, 777, 3000, 4096, 1970],
    "packed, 40 short": [37 + 211 * each % 750 for each in range(40)],
}
BATCHES = 1, 4, 16, 64, 256
_COLD = 256  # sequences' states that are read before one comes round again, so that none is in L2


def _inputs(
    batch: int,
    length: int,
    shape: tuple[int, ...] = (KEY_HEADS, HEADS, DIM, DIM),
    likeness: float = 0,
) -> list[Tensor]:
    """Decays run from almost none to almost total, head by head."""
    groups, heads, key_dim, value_dim = shape
    q, k = (
        functional.normalize(random(batch, length, groups, key_dim) + likeness, dim=-1)
        for _ in range(2)
    )
    gates = random(2, batch, length, heads, dtype=torch.float32)
    g = -torch.logspace(-4, 1, heads, device="cuda") * functional.softplus(gates[0])
    return [q, k, random(batch, length, heads, value_dim), g, gates[1].sigmoid()]


def _peer() -> Any:
    from fla.ops import gated_delta_rule

    return gated_delta_rule


def _backward(out: Tensor, inputs: list[Tensor]) -> Contender:
    return Contender(
        partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
    )


def _passes(options: Options) -> Iterator[Case]:
    for name, lengths in PACKS.items():
        is_packed = len(set(lengths)) > 1
        x = _inputs(*((1, sum(lengths)) if is_packed else (len(lengths), lengths[0])))
        ends = (
            torch.tensor([0, *itertools.accumulate(lengths)], device="cuda") if is_packed else None
        )
        ours = partial(
            sgemm_bi.gated_delta_rule, *x, cu_seqlens=ends if ends is None else ends.int()
        )
        peers = (
            {"fla": Contender(partial(_peer().chunk_gated_delta_rule, *x, cu_seqlens=ends))}
            if options.baselines
            else {}
        )
        yield Case(f"forward, {name}", "graph", Contender(ours), peers)
        if options.wants(f"backward, {name}") and name in ("1 x 8192", "8 x 4096"):
            x = [each.requires_grad_() for each in x]
            yield Case(f"backward, {name}", "graph", _backward(ours(), x))


def _stepping(x: list[Tensor], rule: int, layers: int) -> Work:
    """The layers share their lengths, as a model's do. So chunks close as often as in use."""
    batch, _, heads, value_dim = x[2].shape
    size = state_bytes(rule, x[2].dtype, heads, x[1].shape[3], value_dim)
    states = torch.zeros(layers, batch, size, dtype=torch.uint8, device="cuda")
    lengths = 96 + 37 * torch.arange(batch, dtype=torch.int32, device="cuda")

    def work() -> None:
        for each in states:
            delta(
                *x,
                None,
                None,
                rule,
                DIM**-0.5,
                True,
                0.0,
                0.0,
                sequences=Sequences(None, each, None, lengths),
            )
        lengths.add_(1)

    return work


def _call_on_each(function: Any, firsts: Any, *rest: Any) -> None:
    for each in firsts:
        function(each, *rest)


def _timed_steps(name: str, ours: Work, peers: dict[str, Work], layers: int) -> Case:
    """The mean of 64 steps, in which each sequence is at each row of a chunk once."""
    replays: dict[str, Work] = {}
    for each, work in {"ours": ours, **peers}.items():
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        replays[each] = partial(
            _call_on_each, torch.cuda.CUDAGraph.replay, [graph] * _c.DELTA_CHUNK
        )
    seconds = {
        each: whole / _c.DELTA_CHUNK / layers for each, whole in in_turns(replays, 3).items()
    }
    return Case(name, "graph", seconds.pop("ours"), seconds)


def _steps(options: Options) -> Iterator[Case]:
    for batch in BATCHES:
        if not options.wants(name := f"step, batch {batch}"):
            continue
        x, layers = _inputs(batch, 1), max(_COLD // batch, 4)
        states = torch.zeros(layers, batch, HEADS, DIM, DIM, device="cuda")

        def peer(x: list[Tensor] = x, states: Tensor = states) -> None:
            for each in states:
                _peer().fused_recurrent_gated_delta_rule(
                    *x[:3], g=x[3], beta=x[4], initial_state=each, output_final_state=True
                )

        yield _timed_steps(
            name,
            _stepping(x, _c.RULE_DELTA, layers),
            {"fla": peer} if options.baselines else {},
            layers,
        )


def _in_f64(*inputs: Tensor) -> Tensor:
    q, k, v, g, beta = (each.double() for each in inputs)
    q, k = (each.repeat_interleave(HEADS // KEY_HEADS, 2) for each in (q, k))
    state, outs = v.new_zeros(len(v), HEADS, DIM, DIM), []
    for n in range(v.shape[1]):
        state = state * g[:, n, :, None, None].exp()
        new = beta[:, n, :, None, None] * (v[:, n, :, None] - k[:, n, :, None] @ state)
        state = state + k[:, n, :, :, None] * new
        outs.append((q[:, n, :, None] @ state)[:, :, 0] * DIM**-0.5)
    return torch.stack(outs, 1)


def _errors(options: Options) -> Iterator[Case]:
    """`likeness` points the keys one way, which magnifies every rounding."""
    for likeness in (0, 1, 4):
        if options.wants(name := f"errors, likeness {likeness}") and options.baselines:
            x = _inputs(1, 1024, likeness=likeness)
            exact, ours = _in_f64(*x), partial(sgemm_bi.gated_delta_rule, *x)
            outs = {"error": ours(), "fla_error": _peer().chunk_gated_delta_rule(*x)[0]}
            facts = {
                key: ((each - exact).norm() / exact.norm()).item() for key, each in outs.items()
            }
            yield Case(name, "graph", Contender(ours), facts=facts)


def _mamba2(options: Options) -> Iterator[Case]:
    from transformers.models.mamba2 import modeling_mamba2 as stock

    scan, update = map(
        inspect.unwrap, (stock.mamba2_chunk_scan, stock.mamba2_selective_state_update)
    )
    _, heads, state_size, head_dim = MAMBA2
    a = -torch.arange(1.0, heads + 1, device="cuda") / 16
    if options.wants("Mamba-2 forward, 1 x 2048") or options.wants("Mamba-2 backward, 1 x 2048"):
        c, b, x, _, dt = _inputs(1, 2048, MAMBA2)
        works = (
            partial(sgemm_bi.mamba2_scan, x, dt, a, b, c),
            partial(scan, x, dt, a, b, c, chunk_size=128),
        )
        yield Case(
            "Mamba-2 forward, 1 x 2048", "gpu", Contender(works[0]), {"stock": Contender(works[1])}
        )
        inputs = [each.requires_grad_() for each in (x, dt, a, b, c)]
        ours, peer = (_backward(each(), inputs) for each in works)
        yield Case("Mamba-2 backward, 1 x 2048", "gpu", ours, {"stock": peer})
    for batch in (1, 64):
        if options.wants(name := f"Mamba-2 step, batch {batch}"):
            token, layers = _inputs(batch, 1, MAMBA2), max(_COLD // 4 // batch, 2)
            c, b, x, _, dt = (each[:, 0] for each in token)
            states = torch.zeros(layers, batch, heads, head_dim, state_size, device="cuda")
            given = (
                x,
                dt[..., None].expand(x.shape),
                a.detach()[:, None, None].expand(states.shape[2:]),
                b,
                c,
            )
            peers: dict[str, Work] = {"stock": partial(_call_on_each, update, states, *given)}
            yield _timed_steps(name, _stepping(token, _c.RULE_MAMBA2, layers), peers, layers)


def delta_rule(options: Options) -> Iterator[Case]:
    for cases in (_passes, _steps, _errors, _mamba2):
        yield from cases(options)


SUITES: dict[str, Suite] = {"delta": delta_rule}
