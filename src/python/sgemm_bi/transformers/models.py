"""`prepare_model`, which imports transformers on its first call."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

Model = TypeVar("Model", bound="nn.Module")


def prepare_model(model: Model, *, fp8: bool = False) -> Model:
    """Makes a transformers model ignore padding, caches and batches, and fuses it, in place.

    The model may lie inside a wrapper, such as PEFT's. Its parameters and checkpoints stay as they
    were. This call and the prepared model need the mode, and whatever may still
    differ is reported as uncovered operators are. A second call prepares modules that are new.

    With `fp8`, its linear layers and experts multiply in FP8 from then on, apart from its heads
    and routers. It keeps its 16-bit weights, and a 16-bit backward pass. The layers of an FP8
    checkpoint multiply in FP8 either way, and its other layers never do.
    """
    from sgemm_bi.transformers.preparing import prepare

    prepare(model, fp8)
    return model
