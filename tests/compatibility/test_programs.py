"""A program that follows the last release's README, manual, tutorials or recipes still works."""

import ast
import json
import pkgutil
import re
import zipfile

import pytest
from torch.testing import assert_close

from rlloss.cli import main
from rlloss.training.files import read_json, read_tensors
from tests.compatibility.runs import STORED, tiny_run
from tests.compatibility.surface import breaks, signature, stored_signatures, surface
from tests.manual import BLOCK, run_page, run_readme

with zipfile.ZipFile(STORED / "release.zip") as archive:
    FILES = {name: archive.read(name).decode() for name in archive.namelist()}
PAGES = {name[5:-3]: text for name, text in FILES.items() if name.startswith("docs/") and BLOCK.search(text)}
RECIPES = [name[11:-3] for name in FILES if name.startswith("recipes/")]
# What only the first release showed, and a constructor that no manual did.
UNSHOWN = {"random_frames=...", "prefill_frames=...", "rlloss.Context"}
UNSHOWN |= {f"rlloss.training.Run.{name}" for name in ("backward", "captured", "compiled")}
# A default that has changed, with an upgrade step in the changelog.
UNSHOWN |= {"sample_state=True"}


def test_exported_signatures_keys_and_flags_are_kept():
    current, broken = surface(), {}
    for name, words in (item for stored in stored_signatures() for item in stored.items() if item[0] not in UNSHOWN):
        shown = [word for word in words if word not in UNSHOWN]
        if "compile=None" in current.get(name, ()):  # Another such default, but only a recipe's.
            shown = ["compile=None" if word == "compile=False" else word for word in shown]
        # A method may have moved to a base class, where the surface lists it.
        now = current[name] if name in current else signature(pkgutil.resolve_name(name))
        broken[name] = broken.get(name, []) + breaks(shown, now)
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        ("a b=1 * c=2 d=3", False),
        ("a b=1 c=2", False),
        ("b=1 a * c=2", True),
        ("a b=1 * c=5", True),
        ("a b=1 * c=2 d", True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(current, broken):
    assert bool(breaks(["a", "b=1", "*", "c=2"], current.split())) == broken


def names_in(text):
    yield from re.findall(r"(?<![\w/.-])rlloss(?:\.\w+)+", text)
    for statement in re.findall(r"^\s*(from rlloss[\w.]* import (?:\([^)]*\)|.*))", text, re.MULTILINE):
        node = ast.parse(statement).body[0]
        yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_name_that_it_shows_resolves():
    texts = [
        "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"]) if name.endswith(".ipynb") else text
        for name, text in FILES.items()
    ]
    names = {name for text in texts for name in names_in(text)}
    assert {"rlloss.SACLoss", "rlloss.training.minibatches", "rlloss.testing.check_loss"} <= names
    for name in names:
        pkgutil.resolve_name(name)


def test_its_readme_runs(monkeypatch):
    run_readme(FILES["README.md"], monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_its_manual_runs(page, request):
    run_page(page, PAGES[page], request)


@pytest.mark.parametrize(
    "module", [name if name in ("sac", "ppo") else pytest.param(name, marks=pytest.mark.slow) for name in RECIPES]
)
def test_a_copy_of_its_recipe_trains_and_resumes(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / f"my_{module}.py").write_text(FILES[f"recipes/my_{module}.py"])
    _, _, *flags = tiny_run(module.replace("_", "-"), run := tmp_path / "run")
    assert main(["train", str(file), *flags]) == 0
    before = read_tensors(run / "policy.pt")["weights"]
    assert main(["train", str(file), "--resume", "--out", str(run), "--frames", "120"]) == 0
    assert read_json(run / "summary.json")["frames"] >= 120
    assert any(not x.equal(before[name]) for name, x in read_tensors(run / "policy.pt")["weights"].items())


@pytest.mark.parametrize("module", ["td3", pytest.param("iql", marks=pytest.mark.slow)])
def test_a_copy_of_its_recipe_trains_as_todays_does_in_other_units(module, tmp_path):
    """Pendulum's actions lie between -2 and 2."""
    (file := tmp_path / f"my_{module}.py").write_text(FILES[f"recipes/my_{module}.py"])
    assert main(tiny_run(module, tmp_path / "today")) == 0
    assert main(["train", str(file), *tiny_run(module, tmp_path / "copy")[2:]]) == 0
    today, copied = (read_tensors(tmp_path / name / "policy.pt") for name in ("today", "copy"))
    assert copied["spaces"]["units"] == ((-2,), (2,))
    assert_close(copied["weights"], today["weights"])
