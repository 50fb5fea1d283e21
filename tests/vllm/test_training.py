"""New weights, adapters and sleep, with a trainer in the same process."""

import random

import numpy as np
import peft
import pytest
import sgemm_bi
import torch
import transformers
from serving import DEVICE, assert_promise, engine, load, result_of, serve, trainer_of
from vllm.compilation.counter import compilation_counter
from vllm.lora.request import LoRARequest


def short_load(count):
    return [(prompt, settings | {"max_tokens": 5}) for prompt, settings in load(count)]


def served_by(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner.model


def test_weights_are_replaced_without_capturing_again(checkpoint):
    """The calls are TRL's, and then those of vLLM's own reloading."""
    folder, requests = checkpoint("qwen3_moe"), short_load(3)
    trainer = trainer_of(folder)
    with engine(folder, enable_sleep_mode=True) as llm:
        first, captured = serve(llm, requests), compilation_counter.num_cudagraph_captured
        assert bool(captured) == (DEVICE == "cuda")
        llm.sleep(level=1)
        llm.wake_up()
        assert list(map(result_of, serve(llm, requests))) == list(map(result_of, first))
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        for name, each in trainer.named_parameters():
            served_by(llm).load_weights([(name, each.data.mul_(1.125))])
        llm.reset_prefix_cache()
        llm.wake_up(tags=["kv_cache"])
        assert_promise(serve(llm, requests), requests, trainer)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        assert list(map(result_of, serve(llm, requests))) == list(map(result_of, first))
        assert compilation_counter.num_cudagraph_captured == captured


def state_of_the_process():
    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    devices = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    classes = dict(vars(transformers.Qwen3ForCausalLM)), dict(vars(transformers.Qwen3Model))
    return generators, [each.tolist() for each in devices], classes, torch.get_num_threads()


def gradients_of(trainer):
    tokens = torch.arange(20, device=DEVICE)[None]
    with sgemm_bi.set_batch_invariant_mode():
        loss = trainer(tokens, labels=tokens).loss
        return [each.tolist() for each in torch.autograd.grad(loss, list(trainer.parameters()))]


def test_a_trainer_is_not_disturbed(checkpoint):
    trainer, requests = trainer_of(checkpoint("qwen3")), short_load(2)
    before = gradients_of(trainer), state_of_the_process()
    with engine(checkpoint("qwen3")) as llm:
        unseeded = serve(llm, [([1, 2], {"max_tokens": 6})] * 2)
        assert not sgemm_bi.is_batch_invariant_mode_enabled()
    assert unseeded[0].outputs[0].token_ids != unseeded[1].outputs[0].token_ids
    assert (gradients_of(trainer), state_of_the_process()) == before
    with (
        sgemm_bi.set_batch_invariant_mode(),
        torch.autocast(DEVICE, torch.float16),
        engine(checkpoint("qwen3")) as llm,
    ):
        outputs = serve(llm, requests)
    assert_promise(outputs, requests, trainer)


def adapter(base, folder, number, **settings):
    torch.manual_seed(number)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    peft.get_peft_model(model, config).save_pretrained(folder / str(number))
    return LoRARequest(str(number), number, str(folder / str(number)))


def test_more_adapters_than_slots(checkpoint, tmp_path):
    base, requests = checkpoint("qwen3"), short_load(5)
    first, second, third = (
        adapter(base, tmp_path, number, r=rank, target_modules=targets)
        for number, rank, targets in ((1, 8, "all-linear"), (2, 3, None), (3, 4, ["up_proj"]))
    )
    adapters = [first, None, second, third, first]
    with engine(base, enable_lora=True, max_loras=2, max_lora_rank=8) as llm:
        for number, settings, message in (4, {"use_dora": True}, "use_dora"), (5, {"r": 9}, "rank"):
            with pytest.raises(ValueError, match=message):
                serve(llm, requests[:1], lora_request=adapter(base, tmp_path, number, **settings))
        outputs = serve(llm, requests, lora_request=adapters)
        assert_promise(serve(llm, requests[:1]), requests[:1], trainer_of(base))
    for output, request, own in zip(outputs, requests, adapters, strict=True):
        trainer = trainer_of(base)
        if own:
            trainer = peft.PeftModel.from_pretrained(trainer, own.lora_path)
        assert_promise([output], [request], trainer)


def test_quantised_weights(checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3"))
    sgemm_bi.quantize_model(model, "fp8").save_pretrained(tmp_path)
    with engine(str(tmp_path), tokenizer=checkpoint("qwen3")) as llm:
        assert_promise(serve(llm, short_load(2)), short_load(2), trainer_of(tmp_path))
