"""The manual's programs run as they stand, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_page(name, device, monkeypatch):
    """Its blocks of Python, as one program."""
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.M | re.S)
    names = {"__name__": "__main__"}
    exec(compile("".join(blocks), name, "exec"), names)
    assert names["device"] == device


@pytest.mark.download
def test_the_first_example(device, monkeypatch, capsys):
    run_page("README.md", device, monkeypatch)
    assert capsys.readouterr().out == "True\n"


def test_the_tutorial(device, monkeypatch, capsys):
    with pytest.warns(UserWarning, match="aten::i0"):
        run_page("docs/tutorial.md", device, monkeypatch)
    assert 'allow=["aten::i0"]' in capsys.readouterr().out


def test_the_layouts(device, monkeypatch):
    run_page("docs/layouts.md", device, monkeypatch)


@pytest.mark.parametrize("op", ["delta", "fp8"])
def test_an_ops_page(op, device, monkeypatch, capsys):
    run_page(f"docs/ops/{op}.md", device, monkeypatch)
    assert capsys.readouterr().out == "True\n"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_has_its_target():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
