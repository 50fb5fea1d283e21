"""docs/examples/lm.c beside the same model in stock PyTorch, which checks its gradients."""

import subprocess
from pathlib import Path

import pytest
import torch

from tools.bench import lm

ROOT = Path(__file__).parents[2]
PROGRAM, STEPS = ROOT / "build/docs/examples/lm", 4


def weights_after(path, *options):
    command = [PROGRAM, ROOT / "LICENSE", "--device", "cpu", "--save", path, "--batch", "4"]
    subprocess.run([*command, "--samples", "0", *map(str, options)], check=True)
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32, offset=40)


@pytest.mark.skipif(not PROGRAM.exists(), reason="tools/test builds it")
def test_it_takes_the_steps_that_pytorch_takes(tmp_path):
    sizes, path = lm.Sizes(layers=2, width=128, context=64, batch=4), tmp_path / "lm.bin"
    first = weights_after(path, "--steps", 8)
    last = weights_after(path, "--steps", STEPS, "--load", path)
    model = lm.Llama(sizes)
    torch.nn.utils.vector_to_parameters(first.clone(), model.parameters())
    optimizer, batches = model.optimizer(), lm.batches((ROOT / "LICENSE").read_bytes(), sizes)
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = 0.4 / sizes.width * (1.1 - step / STEPS)
        model(next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    counts = [each.numel() for each in model.parameters()]
    for theirs, before, ours in zip(
        model.parameters(), first.split(counts), last.split(counts), strict=True
    ):
        # Adam magnifies rounding: PyTorch's own steps in bf16 and in f32 differ by up to 0.21.
        assert (theirs.flatten() - ours).norm() < 0.25 * (ours - before).norm()
