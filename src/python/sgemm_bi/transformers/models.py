"""`prepare_model`, which imports transformers on its first call."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

Model = TypeVar("Model", bound="nn.Module")


def prepare_model(model: Model) -> Model:
    """Makes a transformers model ignore padding, caches and batches, and fuses it, in place.

    The model may lie inside a wrapper, such as PEFT's. Its parameters and checkpoints stay as they
    were. This call and the prepared model need the mode, and whatever may still
    differ is reported as uncovered operators are. A second call prepares modules that are new.
    """
    from sgemm_bi.transformers.preparing import prepare

    prepare(model)
    return model
