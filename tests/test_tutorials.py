import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INDEX, *NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))


def links(path):
    return re.findall(r"\]\(([\w./-]+\.(?:ipynb|md))[#)]", path.read_text(encoding="utf-8"))


def test_the_index_lists_each_notebook_once():
    assert sorted(link for link in links(INDEX) if link.endswith(".ipynb")) == [path.name for path in NOTEBOOKS]


def test_the_notebooks_links_work_in_a_checkout():
    found = {link for path in (INDEX, *NOTEBOOKS) for link in links(path)}
    assert "../docs/update.md" in found
    assert [link for link in found if not (INDEX.parent / link).exists()] == []


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_the_pictures_it_is_stored_with(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("RLLOSS_QUICK", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    stored = pictures(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert pictures(notebook) == stored > 0
