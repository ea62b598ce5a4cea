import re
from pathlib import Path

import pytest

from rlloss.testing import CONVENTIONS, LAWS
from rlloss.testing.problems import TASKS
from rlloss.testing.token_problems import TOKEN_TASKS

PAGE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()


def pattern(shown):
    return "(?s)" + ".*".join(map(re.escape, shown.strip().split(": ", 1)[1].split("...")))


def test_the_plain_function_fails_as_the_page_shows():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[:2]:
        exec(block, names)
    names["test_q_learning"]("broadcast")
    faulty = names["as_loss"](lambda batch: names["q_learning"](batch, keepdim=False), trains=[names["q"]])
    with pytest.raises(AssertionError, match=pattern(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)[1])):
        names["check_loss"](faulty, names["batch"])


def test_the_examples_run_and_print_what_the_page_shows(capsys):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
    names["test_my_loss"]()
    names["test_my_loss_learns"]()
    reason, _, failure, table = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    printed = capsys.readouterr().out
    assert reason in printed
    assert table in printed
    with pytest.raises(AssertionError, match=pattern(failure)):
        names["check_learning"](lambda problem: names["build"](problem, sign=-1.0), "discrete")


def test_the_page_lists_every_check():
    names = [*LAWS, *CONVENTIONS, *TASKS, *TOKEN_TASKS]
    assert all(re.search(rf"^\|[^|]*`{name}`", PAGE, re.MULTILINE) for name in names)
