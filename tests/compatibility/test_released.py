"""What earlier releases exported and stored still works. The stored outputs pin behaviour; other tests prove it."""

import copy
import dataclasses
import importlib
import json
import shutil

import pytest
import torch
import tyro
from tensordict import TensorDict
from torch.testing import assert_close

import rlloss
from rlloss.recipes import sac, svg1
from rlloss.recipes._shared.catalog import RECIPES
from rlloss.recipes.cli import main
from rlloss.training.files import read_json
from rlloss.training.functions import pendulum_reward
from tests.cases import one_case_each
from tests.compatibility.runs import STORED, act, has_trained, stored_runs, tiny_run, weights
from tests.compatibility.surface import breaks, stored_signatures, surface
from tests.contract.registry import build
from tests.support import seeded

LOSSES = sorted(path.stem for path in (STORED / "losses").glob("*.pt"))
PICKLES = sorted(path.stem for path in (STORED / "pickles").glob("*.pt"))


def test_exported_signatures_keys_and_flags_are_kept():
    recordings, current = stored_signatures(), surface()
    for stored in recordings:
        broken = {
            name: breaks(words, current[name]) if name in current else ["it is gone"] for name, words in stored.items()
        }
        assert {name: reasons for name, reasons in broken.items() if reasons and name != "rlloss.Context"} == {}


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
    assert set(one_case_each((rlloss.Loss, rlloss.Estimator))) <= set(LOSSES) & set(PICKLES)


@pytest.mark.parametrize("case", LOSSES)
def test_a_stored_state_dict_loads_and_gives_its_numbers(case):
    stored = torch.load(STORED / "losses" / f"{case}.pt")
    with torch.device("cpu"):
        module, batch = build(case, seed=1)
        module.load_state_dict(stored["state"])
        output = seeded(module, TensorDict(stored["batch"], batch.shape))
    assert_close(output.select(*module.out_keys).to_dict(), stored["output"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", PICKLES)
def test_a_pickled_loss_opens_and_gives_its_numbers_and_gradients(case):
    stored = torch.load(STORED / "pickles" / f"{case}.pt", weights_only=False)
    module = stored["module"]
    output = seeded(module, TensorDict(stored["batch"], stored["shape"]))
    assert_close(output.select(*module.out_keys).to_dict(), stored["output"], rtol=1e-4, atol=1e-4)
    if isinstance(module, rlloss.Loss):
        rlloss.total(output).backward()
        found = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        assert_close(found, stored["gradients"], rtol=1e-3, atol=1e-4)
    build(case)[0].load_state_dict(copy.deepcopy(module).double().state_dict())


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


@pytest.mark.parametrize("recipe", ["sac", "td3", "ppo"])
def test_a_copy_of_a_released_recipe_trains_and_resumes(recipe, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STORED / "recipes")
    copied = importlib.import_module(f"my_{recipe}")
    config = tyro.cli(copied.Config, args=tiny_run(recipe, tmp_path)[2:])
    copied.train(config)
    assert has_trained(tmp_path)
    assert copied.train(dataclasses.replace(config, resume=True, frames=100))["frames"] == 100


@pytest.mark.parametrize(("path", "names"), json.loads((STORED / "modules.json").read_text()).items())
def test_every_released_module_imports_with_its_names(path, names):
    if path.endswith("kernels.cuda"):
        pytest.importorskip("triton")
    module = importlib.import_module(path)
    assert [name for name in names if not hasattr(module, name)] == []


def test_old_modules_are_attributes_of_their_packages_and_share_their_names(monkeypatch):
    assert rlloss.losses.base.Loss is rlloss.Loss and rlloss.modules.freezing.frozen is rlloss.frozen
    monkeypatch.setattr(rlloss.recipes.run, "LOG_POINTS", 7)
    assert rlloss.training.run.LOG_POINTS == 7
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("rlloss.losses.never")


def test_a_stored_function_path_names_the_same_function(tmp_path):
    old = ["--reward", "rlloss.recipes.functions:pendulum_reward"]
    assert main([*tiny_run("svg1", tmp_path), *old]) == 0
    config = svg1.Config.from_json(read_json(tmp_path / "config.json")["config"])
    assert svg1.train(dataclasses.replace(config, resume=True, frames=80, reward=pendulum_reward))["frames"] == 80


@pytest.mark.parametrize("alias", ["random_frames", "prefill_frames", "warmup_frames"])
def test_the_warm_up_has_three_names(alias):
    assert tyro.cli(sac.Config, args=[f"--{alias.replace('_', '-')}", "7"]).warmup_frames == 7
    assert dataclasses.replace(sac.Config.preset("pendulum"), **{alias: 7}).warmup_frames == 7
    assert getattr(sac.Config.from_json({alias: 7}), alias) == 7


def test_a_subclass_sets_the_warm_up_under_its_old_name():
    @dataclasses.dataclass(kw_only=True)
    class Mine(sac.Config):
        random_frames: int = 7

    assert (Mine().warmup_frames, Mine(random_frames=8).random_frames) == (7, 8)
