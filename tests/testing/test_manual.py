import re
from pathlib import Path

from rlloss.testing.checks import ESTIMATOR_CHECKS, LOSS_CHECKS

PAGE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()


def test_the_examples_run_and_print_what_the_page_shows(capsys):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
    names["test_my_loss"]()
    assert re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1] in capsys.readouterr().out


def test_the_page_lists_every_check():
    assert all(f"| `{name}` |" in PAGE for name in {**LOSS_CHECKS, **ESTIMATOR_CHECKS})
