"""What earlier releases stored opens whole. The stored outputs pin behaviour; other tests prove it."""

import copy
import pkgutil
import shutil

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rlloss
from rlloss import migrations
from rlloss.cli import main
from rlloss.recipes import sac, svg1
from rlloss.recipes.catalog import RECIPES
from rlloss.training.files import read_json
from rlloss.training.functions import pendulum_reward
from tests.cases import one_case_each
from tests.compatibility.runs import STORED, act, has_trained, stored_runs, weights
from tests.contract.registry import build
from tests.support import seeded

LOSSES = sorted(path.stem for path in (STORED / "losses").glob("*.pt"))
PICKLES = sorted(STORED.glob("pickles*/*.pt"))


def test_every_loss_has_a_stored_checkpoint():
    assert set(one_case_each((rlloss.Loss, rlloss.Estimator))) <= set(LOSSES) & {path.stem for path in PICKLES}


@pytest.mark.parametrize("case", LOSSES)
def test_a_stored_state_dict_loads_and_gives_its_numbers(case):
    stored = torch.load(STORED / "losses" / f"{case}.pt")
    with torch.device("cpu"):
        module, batch = build(case, seed=1)
        module.load_state_dict(stored["state"])
        output = seeded(module, TensorDict(stored["batch"], batch.shape))
    assert_close(output.select(*module.out_keys).to_dict(), stored["output"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_pickled_loss_opens_and_gives_its_numbers_and_gradients(path):
    stored = torch.load(path, weights_only=False, pickle_module=migrations)
    module = stored["module"]
    output = seeded(module, TensorDict(stored["batch"], stored["shape"]))
    assert_close(output.select(*module.out_keys).to_dict(), stored["output"], rtol=1e-4, atol=1e-4)
    if isinstance(module, rlloss.Loss):
        rlloss.total(output).backward()
        found = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        assert_close(found, stored["gradients"], rtol=1e-3, atol=1e-4)
    build(path.stem)[0].load_state_dict(copy.deepcopy(module).double().state_dict())


def test_every_recipe_has_a_stored_run_that_trained(tmp_path):
    for name in stored_runs():
        shutil.unpack_archive(STORED / "runs" / name, tmp_path / name)
    assert {recipe for name, recipe in stored_runs().items() if has_trained(tmp_path / name / "run")} == set(RECIPES)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), stored_runs().items())
def test_a_stored_run_acts_as_it_did_and_resumes(name, recipe, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "runs" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    assert_close(act(run), torch.load("action.pt"), rtol=1e-4, atol=1e-4)
    before, start = read_json(run / "summary.json")["frames"], weights(run)
    # The first runs of the value-gradient recipes end long before their warm-up does.
    frames = 100 if has_trained(run) else 1040
    assert main(["train", recipe, "--resume", "--out", "run", "--frames", str(frames)]) == 0
    assert read_json(run / "summary.json")["frames"] > before
    assert not torch.equal(weights(run), start)


def test_a_stored_function_path_names_the_same_function():
    config = svg1.Config.from_json({"reward": "rlloss.recipes.functions:pendulum_reward"})
    assert pkgutil.resolve_name(config.reward) is pendulum_reward


@pytest.mark.parametrize("name", ["random_frames", "prefill_frames", "warmup_frames"])
def test_a_stored_warm_up_is_read_under_each_of_its_names(name):
    assert sac.Config.from_json({name: 7}).warmup_frames == 7
