"""Keeps the tables of weights that depend only on a call's sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Table = TypeVar("Table")

_in_graphs: dict[int, object] = {}  # a CUDA graph reads them at every replay


def table_cache(count: int) -> Callable[[Callable[..., Table]], Callable[..., Table]]:
    """For a function whose last argument is the device. It keeps that many results."""

    def decorate(make: Callable[..., Table]) -> Callable[..., Table]:
        tables: dict[Any, Table] = {}

        def find(*key: Any) -> Table:
            captures = key[-1].type == "cuda" and torch.cuda.is_current_stream_capturing()
            table = tables.pop(key, None)
            if table is None:
                with torch.inference_mode(False):
                    table = make(*key)
                if captures:  # it has no values until the graph runs
                    return table
                if key[-1].type == "cuda":  # other streams may use it
                    torch.cuda.current_stream(key[-1]).synchronize()
            tables[key] = table
            if captures:
                _in_graphs[id(table)] = table
            if len(tables) > count:
                tables.pop(next(iter(tables.copy())), None)
            return table

        return functools.wraps(make)(find)

    return decorate
