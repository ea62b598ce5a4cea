"""The code and the commands in the README and the manual run."""

import re
from pathlib import Path

import pytest
import torchrl.objectives
import torchrl.objectives.llm

from rlloss.cli import main
from rlloss.recipes.catalog import recipe_module
from tests import scores
from tests.manual import BLOCK, run_page, run_readme

ROOT = Path(__file__).parents[1]
# The examples of testing.md have a test of their own, which compares what they print.
PAGES = [p for p in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(p.read_text()) and p.stem != "testing"]


@pytest.mark.slow
def test_the_readmes_code_runs(monkeypatch):
    run_readme((ROOT / "README.md").read_text(), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_code_runs(page, request):
    run_page(page.stem, page.read_text(), request)


@pytest.mark.parametrize("command", [*scores.rows(), scores.logs()["runs/hopper-log"].removeprefix("rlloss train ")])
def test_a_command_on_the_page_of_scores_is_valid(command, monkeypatch):
    name, *flags = command.split()
    monkeypatch.setattr(
        recipe_module(name), "train", lambda config: config.check() or {"eval_episodes": 0, "wall_seconds": 0}
    )
    assert main(["train", name, *flags]) == 0


def test_the_page_of_scores_says_how_to_make_each_log_that_it_reads():
    read = set(re.findall(r"--data (\S+)", " ".join(scores.rows())))
    assert {path.removesuffix("/experience.npz") for path in read} == set(scores.logs())


def test_each_of_torchrls_losses_has_a_row():
    exports = [(name, getattr(x, name)) for x in (torchrl.objectives, torchrl.objectives.llm) for name in x.__all__]
    losses = {name for name, x in exports if isinstance(x, type) and torchrl.objectives.LossModule in x.__mro__[1:]}
    first_cells = re.findall(r"^\|(.+?) \|", (ROOT / "docs" / "from-torchrl.md").read_text(), re.MULTILINE)
    assert len(losses) > 40
    assert losses - set(re.findall(r"\w+", " ".join(first_cells))) == set()


@pytest.mark.parametrize("page", ["constraints", "shared-encoder"])
def test_an_algorithm_from_public_parts_takes_at_most_25_lines(page):
    assert max(block.count("\n") for block in BLOCK.findall((ROOT / "docs" / f"{page}.md").read_text())) <= 25
