"""TRL's trainers with a colocated engine."""

import contextlib
import functools
import gc
import os
from unittest import mock

import pytest
import sgemm_bi
import torch
import trainer_runs as runs
from serving import DEVICE, SMALL
from sgemm_bi.vllm import served
from transformers import TrainerCallback
from trl.import_utils import is_vllm_available
from vllm import LLM

pytestmark = pytest.mark.skipif(is_vllm_available("0.36.0"), reason="TRL 1.20 does not take it")
HYBRID = {
    "kind": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
COLOCATED = {
    "use_vllm": True,
    "vllm_max_model_length": 64,
    "vllm_gpu_memory_utilization": 0.02,
}


@contextlib.contextmanager
def colocated(*arguments, fp8=False, **settings):
    """TRL sets a launcher's variables for vLLM."""
    before = dict(os.environ)
    gc.freeze()
    small = functools.partial(LLM, kv_cache_memory_bytes=SMALL["kv_cache_memory_bytes"])
    with mock.patch("trl.generation.vllm_generation.LLM", small):  # the GPU may be shared
        trainer = runs.make(*arguments, **COLOCATED | settings)
    try:
        yield sgemm_bi.prepare_trainer(trainer, unit_tokens=runs.UNIT_TOKENS, fp8=fp8)
    finally:
        trainer.vllm_generation.llm.llm_engine.engine_core.shutdown()
        os.environ.clear()
        os.environ.update(before)


@pytest.mark.parametrize(
    ("kind", "dtype", "settings"),
    [
        ("grpo", torch.bfloat16, {"lora": True}),
        ("grpo", torch.float32, {}),
        ("rloo", torch.bfloat16, {"top_k": 20}),
        ("grpo", torch.bfloat16, {"hybrid": True}),
        ("grpo", torch.float32, {"fp8": True}),
    ],
)
def test_vllm_and_generate_give_the_same_weights(kind, dtype, settings, tmp_path):
    settings = settings | {"max_steps": 3}
    with sgemm_bi.set_batch_invariant_mode():
        hybrid = HYBRID if settings.pop("hybrid", False) else {}
        model = runs.save_model(tmp_path / "model", dtype=dtype, **hybrid)
        expected = runs.run(kind, model, tmp_path, 12, **settings)
        sleeps = {"vllm_enable_sleep_mode": kind == "rloo"}
        with colocated(kind, model, tmp_path, 2, DEVICE, **settings | sleeps) as trainer:
            trainer.train()
            assert sgemm_bi.digest(runs.weights_of(trainer)) == expected
    for logged in trainer.state.log_history[:-1] if kind == "grpo" else ():
        assert [
            logged[f"sampling/raw_importance_sampling_ratio/{each}"] for each in ("min", "max")
        ] == [1, 1]
        assert logged["sampling/sampling_logp_difference/max"] == 0


class Rescaling(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        for layer in model.modules() if state.global_step == 2 else ():
            if hasattr(layer, "scale_layer"):
                layer.scale_layer(64)


def test_the_engine_follows_a_rescaled_adapter_and_records_only_then(tmp_path):
    with sgemm_bi.set_batch_invariant_mode():
        model = runs.save_model(tmp_path / "model", dtype=torch.bfloat16)
        with (
            colocated("grpo", model, tmp_path, 12, DEVICE, lora=True, max_steps=4) as trainer,
            mock.patch.object(served, "record", wraps=served.record) as record,
        ):
            trainer.add_callback(Rescaling())
            trainer.train()
    logs = trainer.state.log_history[:-1]
    assert [each["sampling/sampling_logp_difference/max"] for each in logs] == [0] * 4
    assert record.call_count == 2


def under_fsdp2(rank, folder, fp8):
    import conftest  # noqa: F401 (which turns the plug-in on)

    with sgemm_bi.set_batch_invariant_mode():
        model = runs.save_model(folder / "model", dtype=torch.bfloat16)
        expected = runs.run("grpo", model, folder, 12, max_steps=2, fp8=fp8)
        runs.join(rank, 1, folder / "rendezvous", "nccl" if DEVICE == "cuda" else "gloo")
        launched = {"fsdp": True, "ddp_backend": None, "fp8": fp8}
        with colocated("grpo", model, folder, 2, DEVICE, max_steps=2, **launched) as trainer:
            trainer.train()
            assert sgemm_bi.digest(runs.weights_of(trainer)) == expected
            trainer.model.model.norm.variance_epsilon = 1
            with pytest.raises(ValueError, match="other logits than the trainer's"):
                trainer.vllm_generation.sync_weights()


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_a_sharded_model_is_copied_to_vllm(tmp_path, fp8):
    torch.multiprocessing.spawn(under_fsdp2, (tmp_path, fp8))
