import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RECIPES = "tests/cuda/test_recipes.py"


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [[RECIPES], ["tests/cuda", f"--ignore={RECIPES}"]], ids=["recipes", "library"])
def test_the_cuda_tests_pass_on_the_simulated_device(chosen):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--cuda", "simulated"]
    result = subprocess.run([*command, *chosen], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
