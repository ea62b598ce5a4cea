"""What earlier releases exported and stored still works. The stored outputs pin behaviour; other tests prove it."""

import json
import shutil

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rlloss
from rlloss.recipes.cli import main
from rlloss.recipes.config import RECIPES
from rlloss.recipes.files import read_json
from tests.cases import one_case_each
from tests.compatibility.runs import STORED, act
from tests.compatibility.surface import breaks, surface
from tests.contract.registry import build
from tests.support import seeded

LOSSES = sorted(path.stem for path in (STORED / "losses").glob("*.pt"))


def test_exported_signatures_keys_and_flags_are_kept():
    stored, current = json.loads((STORED / "signatures.json").read_text()), surface()
    broken = {
        name: breaks(words, current[name]) if name in current else ["it is gone"] for name, words in stored.items()
    }
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}
    assert current == stored, "Pin what is new with: python -m tests.compatibility.record"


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


def test_every_loss_has_a_stored_checkpoint():
    assert set(one_case_each((rlloss.Loss, rlloss.Estimator))) <= set(LOSSES)


@pytest.mark.parametrize("case", LOSSES)
def test_a_stored_state_dict_loads_and_gives_its_numbers(case):
    stored = torch.load(STORED / "losses" / f"{case}.pt")
    with torch.device("cpu"):
        module, batch = build(case, seed=1)
        module.load_state_dict(stored["state"])
        output = seeded(module, TensorDict(stored["batch"], batch.shape))
    assert_close(output.select(*module.out_keys).to_dict(), stored["output"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stored_run_acts_as_it_did_and_resumes(recipe, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "runs" / f"{recipe}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    with torch.device("cpu"):
        assert_close(act(run), torch.load("action.pt"), rtol=1e-4, atol=1e-4)
        before = read_json(run / "summary.json")["frames"]
        assert main(["train", recipe, "--resume", "--out", "run", "--frames", "100"]) == 0
    assert read_json(run / "summary.json")["frames"] > before
