"""The model that vLLM sees."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.utils.torch_utils import set_default_torch_dtype

from sgemm_bi.torch._core.checks import DTYPES, BadInputError
from sgemm_bi.torch._core.reports import UncoveredError
from sgemm_bi.transformers.decoding.signatures import Signature
from sgemm_bi.transformers.fp8 import holding
from sgemm_bi.transformers.fp8.layers import masters_of
from sgemm_bi.transformers.pages import Shape, Unsuited
from sgemm_bi.transformers.quantizer import METHOD
from sgemm_bi.vllm import cache
from sgemm_bi.vllm.model.building import build
from sgemm_bi.vllm.model.lora import Slots
from sgemm_bi.vllm.model.programs import Decoder, Programs, record
from sgemm_bi.vllm.model.sharding import Shards
from sgemm_bi.vllm.model.weights import Weights
from sgemm_bi.vllm.options import SETTINGS
from sgemm_bi.vllm.states import States

_IDLE_WIDTHS = 8, 8  # the widths of a cache that nothing reads


def _all_gather(x: Tensor) -> Tensor:
    gathered: Tensor = get_tp_group().all_gather(x.contiguous(), -1)
    return gathered


@contextlib.contextmanager
def _refusing(served: Any) -> Iterator[None]:
    """A report's advice, to allow the operator, does not hold here."""
    try:
        yield
    except (Unsuited, UncoveredError) as why:
        reason = str(why).partition(", and the mode is strict")[0]
        raise BadInputError(
            f"sgemm-bi cannot serve the model {served.model}, because {reason}"
        ) from None


class ServedModel(nn.Module):
    """The prepared model is no child of it, or vLLM would replace the weights of its tapes."""

    supports_lora = True
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {}
    embedding_modules: ClassVar[dict[str, str]] = {}

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self._vllm_config, served, group = vllm_config, vllm_config.model_config, get_tp_group()
        shards = Shards(group.rank_in_group, group.world_size, _all_gather)
        device = torch.empty(0).device
        # The default device and type are those that a trainer has.
        with _refusing(served), torch.device("cpu"), set_default_torch_dtype(torch.float32):
            model = build(
                served.hf_config,
                served.dtype,
                device,
                shards,
                served.max_model_len,
                served.trust_remote_code,
                vllm_config.additional_config[SETTINGS]["fp8"],
            )
        self.decoder, self.config = Decoder(model, shards), model.config
        self.has_adapters = False  # in the next step
        self._weights = Weights(model, shards)
        self._programs: list[Programs] = []  # without adapters, and with them
        self._layers: list[cache.Layer] = []
        self._adopted: Signature | None = None  # of a trainer's model
        self._held: holding.Held | None = None  # the FP8 codes of its weights

    @staticmethod
    def get_model_state_cls() -> type:
        from sgemm_bi.vllm.runner import ModelState  # which only a worker may import

        return ModelState

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.decoder.model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.decoder.model.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.decoder.model.state_dict(*args, **kwargs)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Whole tensors, on every rank. Graphs stay valid."""
        return self._weights.load(weights)

    def record(self, slots: Slots | None) -> None:
        """Once the weights are there, and outside the memory that a deep sleep discards."""
        self._weights.finish_loading()
        decoders = [self.decoder, self.decoder._replace(slots=slots)][: 1 + (slots is not None)]
        with _refusing(served := self._vllm_config.model_config):
            self._programs = [record(each, served.max_model_len) for each in decoders]
        # vLLM needs some cache, even for a model with no attention.
        shapes = enumerate(self._programs[0].shapes or [Shape(1, _IDLE_WIDTHS, served.dtype)])
        self._layers = [cache.Layer(f"layers.{i}.attention", each) for i, each in shapes]
        most_tokens = self._vllm_config.scheduler_config.max_num_batched_tokens
        self.states = States(self._programs[0].states, most_tokens, self.decoder.model.device)
        known = self._vllm_config.compilation_config.static_forward_context
        known.update({each.layer_name: each for each in self._layers})

    def most_useful_bytes(self, requests: int) -> float:
        """Of the cache. vLLM makes an object for each page, and an idle cache has tiny ones."""
        config = self._vllm_config
        tokens = (requests + 1) * (
            config.model_config.max_model_len + config.cache_config.block_size
        )
        return math.inf if self._programs[0].shapes else tokens * sum(_IDLE_WIDTHS) * 4

    def serve_instead(self, model: Any) -> bool:
        """Runs a trainer's prepared model from now on, under the autocast that is in force.

        Gives whether anything has changed, in which case graphs must be captured again.
        """
        served, cached = self._vllm_config.model_config, self._programs[0].shapes
        with _refusing(served):
            if self._adopted and self._adopted.holds_for(Signature(model, model.device)):
                if self._held is not None:
                    self._held.refresh(always=True)
                return False
            with holding.holding(held := holding.room_for(masters_of(model), model.device)):
                programs = record(self.decoder._replace(model=model), served.max_model_len)
            if (programs.shapes, programs.states) != (cached, self.states.sizes):
                raise Unsuited(f"its cache is {served.dtype}, and the trainer's has another type")
        self._programs, self._adopted, self._held = [programs], Signature(model, model.device), held
        self._adopted.watch_code()
        return True

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        embedded: Tensor = self.decoder.model.get_input_embeddings()(input_ids)
        return embedded

    def forward(
        self, input_ids: Tensor, positions: Tensor, states: Any = None, **unused: Any
    ) -> Tensor:
        steps = get_forward_context().attn_metadata
        pages = cache.pages_of(self._layers, steps) if steps else None
        return self._programs[self.has_adapters].hidden_states(input_ids, positions, pages, states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._programs[0].logits(hidden_states)


class Quantization(QuantizationConfig):  # type: ignore[misc]
    """Lets vLLM accept what `quantize_model` has converted. The model builds those layers."""

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [each for each in DTYPES if each.itemsize == 2]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Quantization:
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> None:
        return None
