"""LoRA adapters by token, with the bits of PEFT's layers.

The slots' matrices lie side by side, and a token's terms outside its own slot are zeros, which
change no bit of a sum.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.vllm.model.sharding import Shards, is_linear, outputs_of

# Settings of PEFT's with which an adapter computes more than its term, or changes other weights.
_VARIANTS = (
    "use_dora use_qalora use_bdlora lora_bias alora_invocation_tokens arrow_config modules_to_save "
    "layer_replication target_parameters trainable_token_indices"
)
_KEEPING_THE_BASE = True, False, "gaussian", "eva", "orthogonal"  # of `init_lora_weights`
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class Term(NamedTuple):
    """One layer's, which is `scaling` times x a^T b^T."""

    a: Tensor
    b: Tensor
    scaling: float


Adapter = dict[str, Term]  # by the layer's name


def _scaling(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (each for key, each in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha: float = next(matching, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def read_adapter(folder: str | Path, most_rank: int) -> Adapter:
    """From what PEFT's `save_pretrained` wrote."""
    folder = Path(folder)
    config = json.loads((folder / "adapter_config.json").read_bytes())
    refused = [name for name in _VARIANTS.split() if config.get(name)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (
        config.get("init_lora_weights", True) not in _KEEPING_THE_BASE
    )
    if refused:
        raise BadInputError(
            f"sgemm-bi serves no adapter with {refused[0]}={config.get(refused[0])!r}"
        )
    if (stored := folder / "adapter_model.bin").exists():
        tensors = torch.load(stored, "cpu", weights_only=True)
    else:
        tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    adapter = {}
    for key, each in tensors.items():
        if not (found := _KEY.fullmatch(key)):
            raise BadInputError(f"the adapter has {key}, but sgemm-bi adapts only linear layers")
        if not each.isfinite().all():  # which the zeros of other requests would not cancel
            raise BadInputError(f"the adapter's {key} is not finite")
        a, b = (tensors.get(f"base_model.model.{found[1]}.lora_{side}.weight") for side in "AB")
        if a is None or b is None or not a.ndim == b.ndim == 2 or len(a) != b.shape[1]:
            raise BadInputError(f"the adapter's matrices for {found[1]} do not fit together")
        if len(a) > most_rank:
            raise BadInputError(f"the adapter's rank is {len(a)}, but max_lora_rank is {most_rank}")
        adapter[found[1]] = Term(a, b, _scaling(config, found[1], len(a)))
    return adapter


def adaptable(model: Any, targets: Collection[str] | None) -> dict[str, nn.Module]:
    """The linear layers but the LM head, or those of them whose last name is among `targets`."""
    return {
        name: each
        for name, each in model.named_modules()
        if is_linear(each)
        and each is not model.get_output_embeddings()
        and not name.endswith(".router")
        and (not targets or name.rpartition(".")[2] in targets)
    }


def sizes_of(layers: dict[str, Any], shards: Shards) -> dict[str, tuple[int, int]]:
    """Their inputs, and the outputs that all ranks have together."""
    shared = {name.rpartition(".")[0] for name in shards.dims}
    return {
        name: (
            getattr(each, "in_features", None) or each.nx,
            outputs_of(each) * (shards.size if name in shared else 1),
        )
        for name, each in layers.items()
    }


def check_fit(adapter: Adapter, sizes: dict[str, tuple[int, int]]) -> None:
    for name, term in adapter.items():
        if name not in sizes:
            raise BadInputError(f"the adapter has {name}, which is no layer that can be adapted")
        if (found := (term.a.shape[1], len(term.b))) != sizes[name]:
            raise BadInputError(
                f"the adapter's {name} is {found}, but the model's is {sizes[name]}"
            )


def _by_input(sizes: dict[str, tuple[int, int]]) -> Iterator[list[str]]:
    """A guess, which changes no bit: siblings read one input, apart from the last."""
    for _, siblings in itertools.groupby(sizes, lambda name: name.rpartition(".")[0]):
        *firsts, last = siblings
        yield from (
            list(each) for _, each in itertools.groupby(firsts, lambda name: sizes[name][0])
        )
        yield [last]


class _Place(NamedTuple):
    """Of one layer's matrices, for all slots."""

    number: int
    joint: Tensor  # its `a`, and that of the other layers on its input
    part: int
    b: Tensor


class Slots:
    """Room for `count` adapters. Each rank has all of their weights."""

    def __init__(
        self,
        layers: dict[str, nn.Module],
        sizes: dict[str, tuple[int, int]],
        count: int,
        rank: int,
        most_tokens: int,
        like: Tensor,
    ) -> None:
        self._layers, self.sizes, self.count, self.rank = layers, sizes, count, rank
        self.of_tokens = like.new_full((most_tokens,), count, dtype=torch.int64)  # `count` is none
        self._of_columns = torch.arange(count * rank, device=like.device) // rank
        self._scalings = like.new_zeros(count + 1, len(sizes), dtype=torch.float32)
        self._places: dict[str, _Place] = {}
        for group in _by_input(sizes):
            joint = like.new_zeros(len(group) * count * rank, sizes[group[0]][0])
            for part, name in enumerate(group):
                b = like.new_zeros(sizes[name][1], count * rank)
                self._places[name] = _Place(len(self._places), joint, part, b)

    def fill(self, slot: int, adapter: Adapter) -> None:
        for name, (number, joint, part, b) in self._places.items():
            own_a = joint.view(-1, self.count, self.rank, joint.shape[1])[part, slot].zero_()
            own_b = b.view(len(b), self.count, self.rank)[:, slot].zero_()
            if term := adapter.get(name):
                own_a[: len(term.a)], own_b[:, : len(term.a)] = term.a, term.b
                self._scalings[slot, number] = term.scaling

    @contextlib.contextmanager
    def adapting(self, tokens: int) -> Iterator[None]:
        """For one call of the model."""
        slots = self.of_tokens[:tokens]
        is_foreign, scalings = slots[:, None, None] != self._of_columns, self._scalings[slots]
        latest: list[Any] = [None] * 3  # an input, a group's matrix, and their product

        def add_term(place: _Place, module: Any, args: Any, result: Tensor) -> Tensor:
            if args[0] is not latest[0] or place.joint is not latest[1]:
                reduced = functional.linear(args[0].flatten(0, -2).to(place.b.dtype), place.joint)
                reduced = reduced.view(tokens, -1, place.b.shape[1]).masked_fill(is_foreign, 0)
                latest[:] = args[0], place.joint, reduced
            term = functional.linear(latest[2][:, place.part], place.b)
            term = (term * scalings[:, place.number, None]).to(term.dtype)
            return (result + term.view(result.shape)).to(result.dtype)

        with contextlib.ExitStack() as hooks:
            for name, layer in self._layers.items():
                add = functools.partial(add_term, self._places[name])
                hooks.enter_context(layer.register_forward_hook(add))
            yield
