"""record=, and python -m sgemm_bi.audit, with trainer_runs.py as the user's script."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import sgemm_bi
import torch
import trainer_runs as runs
from sgemm_bi.audit.__main__ import main
from sgemm_bi.audit.checksums import checksums_of
from sgemm_bi.torch._ops.checksums import checksums
from torch.optim.optimizer import register_optimizer_step_post_hook

DATA = Path(__file__).parents[1] / "data"
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with sgemm_bi.set_batch_invariant_mode():
        model = runs.save_model(folder / "model", attention_dropout=0.1)
        runs.run("sft", model, folder / "out", 4, record=folder / "record", **SAVING)
    return folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "moved")


def command(folder, *options, kind="sft", **settings):
    script = [
        runs.__file__,
        kind,
        folder / "model",
        folder / "out",
        json.dumps({"record": "any"} | settings),
    ]
    return list(map(str, [*options, folder / "record", *script]))


@pytest.fixture
def audit(folder, capsys):
    def run(*options, **settings):
        capsys.readouterr()
        status = main(command(folder, *options, **settings))
        said = capsys.readouterr()
        return status, (said.out or said.err).strip().splitlines()[-1].replace(f"{folder}/", "")

    return run


def test_a_checksum_follows_its_formula_and_adds_up_over_parts(device):
    data = torch.randint(256, (40_001,), dtype=torch.uint8)
    expected = 0
    for i in range(0, len(data), 4):
        key = (i // 4 + 1) * 0x9E3779B97F4A7C15 % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        expected += (key ^ key >> 31 | 1) * int.from_bytes(
            bytes(data[i : i + 4].tolist()), "little"
        )
    assert checksums_of({"x": data.to(device)}) == {"x": f"{expected % 2**64:016x}"}
    firsts = [0, 0, *range(1, 40_000, 3001)]
    parts = data.to(device).tensor_split(firsts[1:])
    assert sum(checksums(parts, firsts).tolist()) % 2**64 == expected % 2**64


def test_it_confirms_steps_and_changes_no_file(audit, folder):
    def files():
        return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}

    before = files()
    assert audit(**SAVING)[1].startswith("Confirmed steps 1 to 4 of a run on 1 x")
    status, said = audit("--first", 3, "--last", 3)
    assert (status, said[:22]) == (0, "Confirmed steps 3 to 3")
    assert files() == before


def test_a_cpu_confirms_a_grpo_run_with_one_command(device, folder):
    settings = {"lora": True, "beta": 0.1, "generation_batch_size": 24, "save_steps": 1}
    shutil.rmtree(folder / "record")
    with sgemm_bi.set_batch_invariant_mode():
        runs.run(
            "grpo",
            str(folder / "model"),
            folder / "out",
            3,
            device,
            record=folder / "record",
            **SAVING | settings,
        )
    for place in {"cpu", device}:
        arguments = command(folder, "--first", 2, "--device", place, kind="grpo", **settings)
        done = subprocess.run(
            [sys.executable, "-m", "sgemm_bi.audit", *arguments],
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(
            f"Confirmed steps 2 to 4 of a run on 1 x {sgemm_bi.fingerprint(device)['device']}"
        )
        assert "step 3 of 4 agrees" in done.stderr


def test_it_names_the_first_step_and_tensor_that_differ(audit, folder, monkeypatch):
    assert audit(learning_rate=0.02) == (
        1,
        "step 1: model.embed_tokens.weight differs in the replay",
    )
    assert audit(data_seed=5) == (1, "step 1: input_ids of unit 0 differs in the replay")

    def flip(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][1]
        if optimizer.state[weight]["step"] == 3:
            weight.detach().view(torch.int32)[0, 0] ^= 1

    with register_optimizer_step_post_hook(flip):
        assert audit() == (
            1,
            "step 3: model.layers.0.self_attn.q_proj.weight differs in the replay",
        )
    path = folder / "out/checkpoint-2/model.safetensors"
    state = safetensors.torch.load(path.read_bytes())
    state["model.norm.weight"].view(torch.int32)[9] ^= 1
    safetensors.torch.save_file(state, path)
    for first in 1, 3:
        assert audit("--first", first) == (
            1,
            "step 2: model.norm.weight differs in out/checkpoint-2",
        )


def test_a_damaged_or_mismatched_record_is_no_difference(audit, folder):
    def refused(message, *options, **settings):
        status, said = audit(*options, **settings)
        assert (status, message in said) == (2, True), said

    refused("unit_tokens = 40, but this run has 50", unit_tokens=50)
    refused("trained model.embed_tokens.weight", lora=True)
    refused("did not train with prepare_trainer", record=None, max_steps=1)
    refused("not among the record's, 1 to 4", "--last", 5)
    assert audit(no_such_setting=1)[0] == 3
    (folder / "out/checkpoint-2/optimizer.pt").write_text("no")
    refused("checkpoint-2 is damaged", "--first", 3)
    log = folder / "record/steps.jsonl"
    lines = log.read_text().splitlines(True)
    for text, message in (
        ("".join(lines)[:-50], "record's, 1 to 3"),
        (
            "".join(lines).replace('"weights": "', '"weights": "0', 2),
            "line 1 of record/steps.jsonl is damaged",
        ),
        ("".join(lines[:2] + lines[3:]), "step 3 follows 1"),
        ("[]\n", "no JSON object"),
        ("", "no whole line"),
    ):
        log.write_text(text)
        refused(message, "--last", 4)
    header = folder / "record/run.json"
    header.write_text(header.read_text().replace('"seed": 42', '"seed": 43'))
    refused("run.json is damaged")
    shutil.copy(DATA / "audit-example/run.json", header)
    refused("python docs/examples/audit.py replay")
    header.unlink()
    refused("No such file")


def test_a_record_that_an_editor_has_saved_is_the_same(audit, folder):
    for path in (folder / "record").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().strip().replace(b"\n", b"\r\n"))
    assert audit("--first", 4)[0] == 0


def test_a_record_goes_on_after_a_crash_and_is_never_overwritten(folder, mode):
    log = folder / "record/steps.jsonl"
    whole, resume = log.read_text(), folder / "out/checkpoint-2"
    log.write_text(whole[:-50])

    def train(**settings):
        runs.run("sft", str(folder / "model"), folder / "again", 2, record=log.parent, **settings)

    with pytest.raises(ValueError, match="already holds a run"):
        train()
    with pytest.raises(ValueError, match=r"differs from .* in step 3"):
        train(resume=resume, max_grad_norm=0.01)
    assert log.read_text() == whole[:-50]
    train(resume=resume)
    assert log.read_text() == whole
