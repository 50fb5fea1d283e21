"""The benchmark's timer, its JSON lines and its tables. No test here judges a speed."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sgemm_bi
import torch
from architectures import tiny

from tools.bench import models, report, timer

ROOT = Path(__file__).parents[2]


def run(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_contenders_take_turns_in_their_own_contexts():
    seen = []

    def work(seconds):
        seen.append(sgemm_bi.is_batch_invariant_mode_enabled())
        time.sleep(seconds)

    contenders = {
        "slow": timer.Contender(lambda: work(0.05), timer.mode),
        "quick": timer.Contender(lambda: work(0.02)),
    }
    timings = timer.race(contenders, "wall", "cpu", 2)
    assert timings["slow"].seconds >= 0.05 and timings["quick"].seconds >= 0.02
    assert seen == [True] * 3 + [False] * 3 + [True, True, False, False] * 2


def test_a_suite_gives_json_lines_and_a_table(tmp_path):
    lines = run("tools.bench", "cliffs", "--device", "cpu", "--case", "sum").stdout
    records = [json.loads(line) for line in lines.splitlines()]
    assert [each["case"] for each in records] == ["sum [262144, 4]", "sum(0) [262144, 4]"]
    for each in records:
        assert each["speed"] == pytest.approx(each["baselines_us"]["stock"] / each["us"])
    (path := tmp_path / "run.jsonl").write_text(lines + "\n", "utf-8-sig", newline="\r\n")
    table = run("tools.bench.report", path, "--against", path).stdout.splitlines()
    assert len(table) == 5 and table[-1].endswith("| 1.00 (1.00) |")
    path.write_text("not JSON")
    assert "cannot be read" in run("tools.bench.report", path).stderr


def test_each_kind_of_baseline_counts_by_its_fastest():
    baselines = {"eager": 8.0, "eager, without cuDNN": 6.0, "compiled, sdpa": 1.0}
    record = {"us": 2.0, "baselines_us": baselines, "speed": 0.5}
    expected = {"compiled": 0.5, "eager": 3.0, "the fastest": 0.5, "the earlier run": 2.0}
    assert report.speeds(record, {"us": 4.0}) == expected


def test_the_compiled_baseline_computes_the_models_own_gradients(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function=None, **_: function or (lambda f: f))
    model, gradients = tiny("llama"), []
    monkeypatch.setattr(model, "zero_grad", lambda: gradients.append(model.lm_head.weight.grad))
    inputs = {"input_ids": torch.randint(model.config.vocab_size, (2, 9)), "use_cache": False}
    for make in models.eager_step, models.compiled_step:
        model.lm_head.weight.grad = None
        make(model, inputs)()
    torch.testing.assert_close(*gradients)


def test_an_engine_in_the_mode_and_one_outside_get_the_same_weights():
    config = models.decoder("qwen3", 1, 256, 512, 8, 1000)
    outside = dict(models.random_weights(config, "cpu"))
    with timer.mode():
        inside = dict(models.random_weights(config, "cpu"))
    torch.testing.assert_close(inside, outside, rtol=0, atol=0)
    assert outside["lm_head.weight"].float().std() == pytest.approx(3**-0.5 / 32, rel=0.02)
