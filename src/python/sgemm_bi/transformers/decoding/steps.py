"""A decoder's steps within one `generate`: replays of a CUDA graph, or else its own calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sgemm_bi._progress import logger
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.decoding import capturing
from sgemm_bi.transformers.decoding.fusing import fuse
from sgemm_bi.transformers.decoding.hoisting import Hoisted
from sgemm_bi.transformers.decoding.playing import Player
from sgemm_bi.transformers.decoding.signatures import Signature
from sgemm_bi.transformers.decoding.tape import Recorder, Tape
from sgemm_bi.transformers.fp8 import holding
from sgemm_bi.transformers.limits import require_mode
from sgemm_bi.transformers.pages import (
    PAGE,
    Pages,
    Shape,
    Unsuited,
    bytes_for,
    length_of,
    shapes_of,
)
from sgemm_bi.transformers.patterns import has_gaps

FEWEST_STEPS = 3  # that repay copying the cache
_LEAST_ROOM = 512  # for new tokens
_MOST_GRAPHS = 4  # of one model
_VARYING = "input_ids", "position_ids", "attention_mask"
_OF_IMAGES = "mm_token_type_ids", "image_grid_thw", "video_grid_thw"  # for the prompt's positions


class _Kind(NamedTuple):
    """Calls of one kind take the same way through a model's code."""

    shapes: tuple[Shape, ...]
    batch: int
    positions: tuple[Any, ...] | None  # their shape and type
    padded: bool  # where it is given no positions
    constants: tuple[tuple[str, Any], ...]


class _Graph:
    """A step, and the tensors that it reads. It moves them on to the next token by itself."""

    def __init__(self, kind: _Kind, capacity: int, inputs: dict[str, Any]) -> None:
        self.pages = Pages(kind.shapes, kind.batch, capacity, inputs["input_ids"].device)
        self.tokens = inputs["input_ids"].clone()
        self.positions = inputs["position_ids"].clone() if kind.positions else None
        # Without a mask, some models would look for padding on the host.
        self.constants = dict(
            kind.constants, attention_mask=torch.ones_like(self.tokens, dtype=torch.bool)
        )
        self.hoisted: Hoisted
        self.replay: Callable[[], Tensor]

    def _forward(self, model: nn.Module, cache_name: str) -> Tensor:
        positions = {} if self.positions is None else {"position_ids": self.positions}
        with capturing.without_kept_casts():
            outputs = model(
                input_ids=self.tokens, **{cache_name: self.pages}, **positions, **self.constants
            )
        if any(each.waiting is not None for each in self.pages.layers):
            raise Unsuited("it changes its keys or values after it has cached them")
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def record(self, model: nn.Module, cache_name: str) -> tuple[Callable[[], Tensor], Tensor]:
        """Runs the model once. Gives its fused step, which moves on a token, and its logits."""
        counters = self.pages.counts, self.pages.seen, self.positions
        with Recorder() as recorder, capturing.Trial():  # type: ignore[no-untyped-call]
            logits = self._forward(model, cache_name)
        result, lengths, totals = map(
            recorder.value_of, (logits, self.pages.lengths, self.pages.totals)
        )
        self.hoisted = Hoisted(recorder.calls, result, (*model.parameters(), *model.buffers()))
        self.hoisted.refresh(True)
        calls = fuse(recorder.calls, result, require_mode().tensor_cores, {lengths: totals})
        play = Player(Tape(calls, result))

        def step() -> Tensor:
            with torch.autocast(logits.device.type, enabled=False):
                found = play()
            for each in counters:
                if each is not None:
                    each.add_(1)
            return found

        return step, logits


@dataclass
class _Known:
    """About a model, for as long as its signature holds."""

    signature: Signature
    verdicts: dict[_Kind, str] = field(default_factory=dict)  # why it is unsuited, or ""
    graphs: dict[tuple[Any, ...], _Graph] = field(default_factory=dict)  # the newest is last


_known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


def _free_bytes(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _allocate(size: int, device: torch.device) -> Tensor:
    """Leaving the pages may take as much again."""
    try:
        if device.type != "cuda" or 2 * size < _free_bytes(device):
            return capturing.set_apart(size, device).zero_()
    except torch.OutOfMemoryError:
        pass
    raise Unsuited(f"there is no room for twice its cache of {size >> 20} MiB")


class Steps:
    """`kwargs` are transformers' `model_kwargs` after the prefill. Call `close` at the end."""

    def __init__(self, model: Any, kwargs: dict[str, Any], cache_name: str, longest: int) -> None:
        self.model, self.kwargs, self.cache_name, self.longest = model, kwargs, cache_name, longest
        self.graph: _Graph | None = None
        self.room = 0  # for how many more steps that graph has
        self._replayed = 0  # steps that the cache and the rest of `kwargs` lack
        self._known: _Known | None = None  # which no other thread has meanwhile
        self._refused, self._held = False, holding.current.get()
        self._taken: Tensor | None = None  # the logits, if the model has taken this step to compare

    def logits_after(self, sequences: Tensor) -> Tensor:
        """They last until the next call."""
        if self.graph is not None and not self.room:
            self._leave(True, 0)
        if self.graph is None:
            inputs = self.model.prepare_inputs_for_generation(
                sequences, next_sequence_length=1, **self.kwargs
            )
            inputs["return_dict"] = True
            return self._begin(inputs, self.longest - sequences.shape[1])
        self.graph.tokens.copy_(sequences[:, -1:])
        return self._replay(self.graph)

    def may_run_ahead(self, wants_cache: bool) -> bool:
        """By a step that may not be needed, which a recurrent state could not take back."""
        layers = self.graph.pages.layers if self.graph and wants_cache else ()
        return self.room > 0 and not any(each.shape.state for each in layers)

    def close(self, wants_cache: bool, unused: int) -> None:
        """The logits of that many last steps were not needed."""
        self._leave(wants_cache, unused)
        if self._known is not None:
            _known[self.model] = self._known

    def _replay(self, graph: _Graph) -> Tensor:
        self.room -= 1
        self._replayed += 1
        graph.hoisted.refresh(False)
        if self._held is not None:
            self._held.refresh()
        return graph.replay()

    def _eager(self, inputs: dict[str, Any]) -> Tensor:
        outputs = self.model(**inputs)
        self.kwargs = getattr(self.model, _private.NEXT_ARGUMENTS)(outputs, self.kwargs)
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def _leave(self, wants_cache: bool, unused: int) -> None:
        graph, count = self.graph, self._replayed - unused
        self.graph, self.room, self._replayed = None, 0, 0
        if graph is None:
            return
        try:
            if wants_cache and count:
                graph.pages.store(self.kwargs[self.cache_name], count, unused)
                advance = getattr(self.model, _private.NEXT_ARGUMENTS)
                self.kwargs = advance({}, self.kwargs, num_new_tokens=count)
        finally:
            graph.pages.place(None)

    def _begin(self, inputs: dict[str, Any], steps: int) -> Tensor:
        self._taken = None
        if not self._refused and steps >= FEWEST_STEPS:
            try:
                return self._first_replay(inputs, *self._load(inputs, steps))
            except Unsuited as why:
                logger.info("generate runs without a CUDA graph, because %s", why)
                self._refused = True
                self._leave(False, 0)
        return self._eager(inputs) if self._taken is None else self._taken

    def _recall(self, device: torch.device) -> _Known:
        """Forgets what is known if the model has changed."""
        signature = Signature(self.model, device)
        known = self._known or _known.pop(self.model, None)
        if known is None or not known.signature.holds_for(signature):
            signature.watch_code()
            known = _Known(signature)
        self._known = known
        return known

    def _kind_of(self, inputs: dict[str, Any], real: Tensor, longest: int) -> _Kind:
        constants = {
            name: each
            for name, each in inputs.items()
            if name not in (*_VARYING, *_OF_IMAGES, self.cache_name) and each is not None
        }
        for name, each in constants.items():
            if not isinstance(each, bool | int | float | str):
                raise Unsuited(f"each step is given {name}")
        shapes, positions = (
            shapes_of(self.kwargs[self.cache_name], longest),
            inputs.get("position_ids"),
        )
        if any(each.window for each in shapes) and has_gaps(real):
            raise Unsuited("it has a window, and padding inside a sequence")
        return _Kind(
            shapes,
            len(real),
            None if positions is None else (positions.shape, positions.dtype),
            positions is None and not real.all(),
            tuple(constants.items()),
        )

    def _load(self, inputs: dict[str, Any], steps: int) -> tuple[_Known, _Kind, _Graph, Any]:
        """Finds or makes a graph, and copies the cache to its pages."""
        cache, tokens = self.kwargs[self.cache_name], inputs.get("input_ids")
        length, mask = length_of(cache), self.kwargs.get("attention_mask")
        if tokens is None or inputs.get(self.cache_name) is not cache or tokens.shape[1] != 1:
            raise Unsuited("it prepares a step's inputs in a way of its own")
        real = tokens.new_ones((len(tokens), length + 1)) if mask is None else mask
        if real.shape != (len(tokens), length + 1) or not (length and real[:, -1].all()):
            raise Unsuited("its attention mask does not follow its cache")
        known, real = self._recall(tokens.device), real.to(tokens.device, torch.bool)
        kind = self._kind_of(inputs, real, length + steps)
        if reason := known.verdicts.get(kind):
            raise Unsuited(reason)
        capacity = min(
            -(-(length + steps) // PAGE) * PAGE, 1 << (length + _LEAST_ROOM).bit_length()
        )
        memory = _allocate(bytes_for(kind.shapes, kind.batch, capacity), tokens.device)
        key = kind, capacity, memory.data_ptr(), self._held and self._held.address
        self.graph = graph = known.graphs.pop(key, None) or _Graph(kind, capacity, inputs)
        self.room = capacity - length
        graph.pages.place(memory)
        graph.pages.load(cache, real[:, :-1])
        graph.tokens.copy_(tokens)
        if graph.positions is not None:
            graph.positions.copy_(inputs["position_ids"])
        return known, kind, graph, key

    def _capture(self, inputs: dict[str, Any], known: _Known, kind: _Kind, graph: _Graph) -> Tensor:
        """Gives the first replay. The first of a kind must match the model's own step."""
        try:
            step, expected = graph.record(self.model, self.cache_name)
        except Unsuited:
            raise
        except Exception as error:  # a true fault shows again in the model's own step
            raise Unsuited(f"its trial raised {error!r}") from None
        graph.pages.load_states(self.kwargs[self.cache_name])  # which that run has moved on
        if kind not in known.verdicts:
            if not known.signature.holds_for(Signature(self.model, expected.device)):
                raise Unsuited("a step changes its modules")
            expected = self._taken = self._eager(inputs)
            self._replayed -= 1
        graph.replay = capturing.capture(step, expected.device)
        logits = self._replay(graph)
        if not torch.equal(*(each.contiguous().view(torch.uint8) for each in (logits, expected))):
            raise Unsuited("a replay has other logits than its own step")
        return logits

    def _first_replay(
        self, inputs: dict[str, Any], known: _Known, kind: _Kind, graph: _Graph, key: Any
    ) -> Tensor:
        if hasattr(graph, "replay"):
            graph.hoisted.refresh(True)
            logits = self._replay(graph)
        else:
            logger.info("capturing a step of %d sequences of up to %d tokens", kind.batch, key[1])
            try:
                logits = self._capture(inputs, known, kind, graph)
            except Unsuited as why:
                known.verdicts[kind] = str(why)
                raise
        known.verdicts[kind], known.graphs[key] = "", graph
        if len(known.graphs) > _MOST_GRAPHS:
            del known.graphs[next(iter(known.graphs))]
        return logits
