"""The questions that decide what is fused, with the same answers in both passes of a checkpoint.

A recomputation must save the tensors that its first pass saved. But hooks, dispatch modes and
context variables may come and go between the two.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from torch import Tensor, nn

from sgemm_bi.torch._core import private

_answers: weakref.WeakKeyDictionary[object, dict[Hashable, bool]] = weakref.WeakKeyDictionary()


def as_at_first(question: Hashable, answer: bool) -> bool:
    """Within a checkpoint, the first answer that the question had."""
    checkpoint = private.current_checkpoint()
    if checkpoint is None:
        return answer
    return _answers.setdefault(checkpoint, {}).setdefault(question, answer)


def has_hooks(module: nn.Module) -> bool:
    found = private.has_hooks(module)
    return found if private.current_checkpoint() is None else as_at_first(id(module), found)


def are_plain(*tensors: Tensor) -> bool:
    if private.current_checkpoint() is None:
        return private.are_plain(*tensors)
    is_watched = private.has_dispatch_mode()
    if as_at_first("is watched", is_watched):
        return False
    if not is_watched:
        return private.are_plain(*tensors)
    with private.without_modes():
        return private.are_plain(*tensors)
