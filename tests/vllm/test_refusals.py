"""Whatever would break the promise is refused, with its name."""

import pytest
from serving import SMALL, engine, serve
from vllm.engine.arg_utils import EngineArgs


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("attention_backend", "FLASH_ATTN"),
        ("kv_cache_dtype", "fp8"),
        ("quantization", "awq"),
        ("pipeline_parallel_size", 2),
        ("disable_sliding_window", True),
        ("enable_prompt_embeds", True),
        ("logits_processors", ["some.module:Processor"]),
        ("cpu_offload_gb", 1),
        ("load_format", "sharded_state"),
        ("runner", "pooling"),
        ("compilation_config", {"mode": 3}),
        ("worker_cls", "some.module.Worker"),
    ],
)
def test_an_option(checkpoint, option, value):
    with pytest.raises(ValueError, match=f"sgemm-bi cannot promise .* {option}"):
        EngineArgs(checkpoint("qwen3"), **SMALL, **{option: value}).create_engine_config()


@pytest.mark.parametrize(
    ("name", "value"), [("VLLM_BATCH_INVARIANT", "1"), ("VLLM_USE_V2_MODEL_RUNNER", "0")]
)
def test_a_variable(checkpoint, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        EngineArgs(checkpoint("qwen3"), **SMALL).create_engine_config()


def test_a_draft_model(checkpoint):
    drafts = {"method": "draft_model", "model": checkpoint("qwen3"), "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match=r"speculative_config\.method='draft_model'"):
        EngineArgs(checkpoint("qwen3"), **SMALL, speculative_config=drafts).create_engine_config()


def test_a_checkpoint_of_another_quantiser(checkpoint):
    foreign = {"quantization_config": {"quant_method": "experts_int8"}}
    with pytest.raises(ValueError, match="quantization='experts_int8'"):
        EngineArgs(checkpoint("qwen3"), **SMALL, hf_overrides=foreign).create_engine_config()


@pytest.mark.parametrize(
    ("name", "reason"), [("xglm", "attention by hand"), ("mamba", "keeps a state")]
)
def test_a_model(checkpoint, name, reason):
    with (
        pytest.raises(ValueError, match=f"cannot serve the model .*{reason}"),
        engine(checkpoint(name)),
    ):
        pass


def test_a_request_is_refused_alone(checkpoint):
    with engine(checkpoint("qwen3")) as llm:
        with pytest.raises(ValueError, match="routed_experts_prompt_start"):
            serve(llm, [([1, 2], {"routed_experts_prompt_start": 1})])
        with pytest.raises(ValueError, match="seed"):
            serve(llm, [([1, 2], {"seed": 2**64})])
        assert len(serve(llm, [([1, 2], {"max_tokens": 2})])[0].outputs[0].token_ids) == 2
