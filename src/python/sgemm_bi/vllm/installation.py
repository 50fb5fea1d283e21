"""Puts the plug-in between vLLM's arguments and its engine, in this process."""

from __future__ import annotations

import copy
import functools
import os
from typing import Any

from vllm import ModelRegistry
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import register_quantization_config

from sgemm_bi.transformers.quantizer import METHOD
from sgemm_bi.vllm import _private, hybrids, options, requests
from sgemm_bi.vllm.holding import holding_for_a_batch
from sgemm_bi.vllm.served import Quantization, ServedModel


def _create_config(stock: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    def create(changes: dict[str, Any]) -> Any:
        arguments = copy.copy(given)
        vars(arguments).update(changes)
        options.adapt(arguments)
        return stock(arguments, *args, **kwargs)

    config = create({})
    if changes := hybrids.changes_for(config, given):
        config = create(changes)
    options.settle(config, given)
    return config


@functools.cache
def install_once() -> None:
    if _private.HAS_V1_RUNNER:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
    ModelRegistry.register_model(options.ARCHITECTURE, ServedModel)
    register_quantization_config(METHOD)(Quantization)
    _private.wrap(EngineArgs, "create_engine_config", _create_config)
    _private.keep_configurations()
    _private.allow_ngrams()
    _private.check_requests_with(requests.check_sampling, requests.check_adapter)
    _private.run_batches_within(holding_for_a_batch)
