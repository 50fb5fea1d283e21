"""Whether `allow` names an operator, or the one whose gradient is being computed."""

from __future__ import annotations

import re
from typing import Any

import torch

from sgemm_bi.torch._core import private

_MARK = "sgemm_bi allowed"


def _stem(name: str) -> str:
    """What an operator shares with its in-place form, its private kernels and its gradient."""
    word = name.partition(".")[0].removeprefix("aten::").replace("::", "").replace("_", "").lower()
    return re.sub(r"^generatedbackwardfor|(default|forward)?(backward\d*)*$", "", word)


def is_allowed(name: str, allow: tuple[str, ...]) -> bool:
    """An entry with an overload allows no other overload's forward pass."""
    if not allow:
        return False
    if name in allow or any("." not in each and _stem(each) == _stem(name) for each in allow):
        return True
    node = private.current_autograd_node()
    return node is not None and (_MARK in node.metadata or _stem(node.name()) in map(_stem, allow))


def allow_gradients(results: Any, arguments: Any) -> None:
    """Marks the nodes that autograd recorded while PyTorch ran an allowed composite operator."""
    given, made = (
        [each.grad_fn for each in private.tree_leaves(tree) if isinstance(each, torch.Tensor)]
        for tree in (arguments, results)
    )
    while made:
        node: Any = made.pop()
        if (
            node is not None
            and node.next_functions
            and node not in given
            and _MARK not in node.metadata
        ):
            node.metadata[_MARK] = True
            made += (each for each, _ in node.next_functions)
