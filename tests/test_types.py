import subprocess
import sys
from pathlib import Path

import pytest

TERM = """
import rlloss

class Term(rlloss.ClippedSurrogateLoss):
    def right(self) -> object:
        return self.actor, self.tensor_keys.advantage

    def wrong(self) -> object:
        return self.actr, self.tensor_keys.advantge

class Mine(rlloss.GAE):
    def wrong(self) -> object:
        return self.gama, self.tensor_keys.rewrd
"""


@pytest.mark.slow
def test_mypy_finds_a_misspelt_attribute_or_key(tmp_path):
    (tmp_path / "term.py").write_text(TERM)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "term.py"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    errors = [line for line in result.stdout.splitlines() if "error:" in line]
    assert sorted(line.split('has no attribute "')[1].split('"')[0] for line in errors) == [
        "actr",
        "advantge",
        "gama",
        "rewrd",
    ]
