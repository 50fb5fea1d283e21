"""The manual's program runs as it stands."""

import re
from pathlib import Path

import pytest


@pytest.mark.download
def test_the_manual_on_a_real_model(capsys):
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text("utf-8")
    (program,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    exec(program, names := {"__name__": "__main__"})
    names["llm"].llm_engine.engine_core.shutdown()
    assert capsys.readouterr().out.endswith("True\n")
