"""docs/examples/audit.py, as its manual runs it."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs/examples/audit.py"
SHORT = ["--steps", "5", "--every", "2", "--units", "3"]


@pytest.fixture
def audit(capsys):
    def run(*arguments):
        try:
            status = runpy.run_path(str(EXAMPLE))["main"](list(map(str, arguments))) or 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr()).strip()

    return run


@pytest.fixture
def text(tmp_path):
    """Every byte in the middle is in each sequence."""
    path = tmp_path / "text"
    path.write_text("The results never change,\nnot once.\n")
    return path


@pytest.fixture
def folder(audit, tmp_path, text):
    assert audit("train", tmp_path / "run", "--text", text, "--device", "cpu", *SHORT)[0] == 0
    return tmp_path / "run"


def test_a_cpu_confirms_a_run_under_torchrun(audit, device, folder, text, monkeypatch):
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    for ranks in (2,) if device == "cpu" else (1, 4):
        made = folder.with_name(f"on-{ranks}")
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command = [EXAMPLE, "train", made, "--text", text, "--device", device, *SHORT]
        subprocess.run(
            [sys.executable, *launcher, f"--nproc-per-node={ranks}", *command],
            check=True,
            timeout=200,
        )
        assert (made / "log.jsonl").read_text() == (folder / "log.jsonl").read_text()
        assert audit("replay", made)[1].startswith(
            f"Confirmed steps 1 to 5 of a run with {ranks} x"
        )
        assert audit("replay", made, "--first", 4, "--last", 4)[1].startswith(
            "Confirmed steps 3 to 4"
        )


def test_it_catches_a_flipped_bit_in_a_checkpoint(audit, folder):
    state = torch.load(folder / "checkpoint-2.pt")
    state["layers.1.linear1.weight"].view(torch.int32)[7, 9] ^= 1
    torch.save(state, folder / "checkpoint-2.pt")
    for first in 1, 3:
        assert audit("replay", folder, "--first", first) == (
            1,
            "step 2: layers.1.linear1.weight in checkpoint-2.pt differs from the log",
        )
    assert audit("replay", folder, "--first", 5)[0] == 0


def test_it_catches_a_bit_that_flipped_during_training(audit, tmp_path, text):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def flip(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][-2]
        if optimizer.state[weight]["step"] == 3:
            weight.detach().view(torch.int32)[0, 0] ^= 1

    with register_optimizer_step_post_hook(flip):
        assert audit("train", tmp_path, "--text", text, *SHORT)[0] == 0
    assert audit("replay", tmp_path) == (
        1,
        "step 3: head.weight in the replay differs from the log",
    )
    assert audit("replay", tmp_path, "--last", 2)[0] == 0


def test_it_catches_a_changed_token(audit, folder, text):
    clean = text.read_bytes()
    text.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    assert audit("replay", folder, "--first", 5)[0] == 0
    text.write_bytes(clean.replace(b"never", b"newer"))
    assert audit("replay", folder, "--first", 3) == (
        1,
        "step 3: tokens of unit 0 in the replay differs from the log",
    )


def test_bad_input_is_named(audit, folder, text):
    def refused(message, *arguments):
        status, said = audit(*arguments)
        assert status == 2
        assert message in said

    refused("already holds a run", "train", folder, "--text", text)
    refused("are 1 to 5", "replay", folder, "--last", 6)
    refused("No such file", "replay", folder / "elsewhere")
    log = (folder / "log.jsonl").read_text()
    (folder / "log.jsonl").write_text(log[:-100])
    refused("are 1 to 4", "replay", folder, "--first", 5)
    shutil.copy(text, folder / "checkpoint-2.pt")
    refused("checkpoint-2.pt is damaged", "replay", folder, "--first", 3)
    for data, message in (b"", "has 0 bytes"), (text.read_text().encode("utf-16"), "not UTF-8"):
        text.write_bytes(data)
        refused(message, "train", folder / "new", "--text", text)
    assert not (folder / "new").exists()


def test_a_stored_folder_still_replays(audit):
    stored = ROOT / "tests/data/audit-example"
    status, said = audit("replay", stored, "--text", ROOT / "LICENSE")
    assert (status, "Confirmed steps 1 to 1" in said) == (0, True)


def test_a_missing_field_is_damage_and_no_difference(audit, folder):
    for name, key in ("log.jsonl", '"tensors"'), ("run.json", '"seed"'):
        (folder / name).write_text((folder / name).read_text().replace(key, '"other"'))
        status, said = audit("replay", folder)
        assert (status, f"{name} is damaged" in said) == (2, True)
