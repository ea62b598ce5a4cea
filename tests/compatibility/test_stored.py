"""What earlier releases stored opens whole. The stored outputs pin behaviour; other tests prove it."""

import copy
import json
import pkgutil
import shutil

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rlloss
from rlloss import migrations
from rlloss.cli import main
from rlloss.recipes import sac, svg1, tqc
from rlloss.recipes.catalog import RECIPES
from rlloss.training.files import read_json, read_tensors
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
    stored = None if recipe == "grpo" else read_tensors(run / "policy.pt")
    before, start = read_json(run / "summary.json")["frames"], weights(run)
    # The first runs of the value-gradient recipes end long before their warm-up does.
    frames = 100 if has_trained(run) else 1040
    assert main(["train", recipe, "--resume", "--out", "run", "--frames", str(frames)]) == 0
    assert read_json(run / "summary.json")["frames"] > before
    assert not torch.equal(weights(run), start)
    if stored is None:  # A language model has no actions with units.
        return
    spaces = read_tensors(run / "policy.pt")["spaces"]
    assert (spaces["low"], spaces["high"]) == (stored["spaces"]["low"], stored["spaces"]["high"])  # In the same units.
    assert bool(spaces["units"]) == bool(stored["spaces"].get("units"))


def test_a_run_from_before_actions_were_scaled_resumes_from_python_in_its_own_units(tmp_path):
    shutil.unpack_archive(STORED / "runs" / "tqc.zip", tmp_path)
    written = json.loads((tmp_path / "run/config.json").read_text())["config"]
    settings = written | {
        "hidden": (4,),
        "resume": True,
        "frames": 80,
        "out": tmp_path / "run",
        "set": (),
        "callbacks": (),
    }
    with pytest.warns(UserWarning, match="goes on with that"):
        tqc.train(tqc.Config(**settings))
    assert read_tensors(tmp_path / "run/checkpoint.pt")["ranks"][0]["buffer"]["rows"]["action"].abs().max() > 1
    assert read_tensors(tmp_path / "run/policy.pt")["spaces"]["high"] == (2,)


@pytest.mark.parametrize(("version", "steps"), [(1, 400), (2, 100), (3, 400)])
def test_a_stored_atari_run_keeps_the_length_of_its_episodes(version, steps):
    config = {"env": "ALE/Pong-v5", "env_kwargs": '{"max_episode_steps": 400}'}
    migrated = migrations.run_file({"format_version": version, "recipe": "ppo", "config": config})["config"]
    assert json.loads(migrated["env_kwargs"]) == {"max_episode_steps": steps}


def test_a_stored_function_path_names_the_same_function():
    config = svg1.Config.from_json({"reward": "rlloss.recipes.functions:pendulum_reward"})
    assert pkgutil.resolve_name(config.reward) is pendulum_reward


@pytest.mark.parametrize("name", ["random_frames", "prefill_frames", "warmup_frames"])
def test_a_stored_warm_up_is_read_under_each_of_its_names(name):
    assert sac.Config.from_json({name: 7}).warmup_frames == 7
