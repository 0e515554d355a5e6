import re
import runpy
import sys

import pytest


@pytest.mark.parametrize("name", ["grpo", "multi_turn"])
def test_an_example_runs_without_a_mismatch(name, smollm, pytestconfig, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, smollm, "--steps", "1", "--prompts", "1", "--group", "2"])
    runpy.run_path(f"{pytestconfig.rootpath}/examples/{name}.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert re.fullmatch(r"step 1  reward \S+  .*mismatches 0/[1-9]\d*\n", printed)
    assert "turns 1.0" not in printed  # the tool was called
