import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "better"),
    [("admission", max)]
    + [
        pytest.param(*case, marks=pytest.mark.long)
        for case in [("cooling", min), ("recommendation", max), ("onboarding", max)]
    ],
)
def test_each_example_beats_its_rule(name, better, tmp_path):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=280, cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    rule, learned = map(float, re.search(r"([\d.]+), learned ([\d.]+)$", result.stdout).groups())
    assert better(rule, learned) == learned != rule, result.stdout
