"""The mode's settings."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    strict: bool
    tensor_cores: bool
    allow: tuple[str, ...] = ()  # whole names of operators, with or without an overload
    tracing: bool = False  # only custom ops will do, as when the tensors have no memory
