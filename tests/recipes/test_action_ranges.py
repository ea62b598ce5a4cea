"""A recipe of one's own meets two ranges of actions, the networks' and the environment's, and never mixes them up."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rlloss.cli import main
from rlloss.recipes import RunError, evaluate, export_run, load_policy, sac
from rlloss.training import EnvSettings, GymBatch, Run, RunConfig
from rlloss.training.envs.units import ActionUnits
from tests.compatibility.runs import tiny_run
from tests.recipes.toys import Echo, named


@pytest.fixture
def env(monkeypatch):
    """Pays its action, between 100 and 600, three times."""
    return named(monkeypatch, lambda: Echo(actions=Box(100, 600, (1,))))


def own_run(env, folder, **settings):
    return Run("own", RunConfig(env=env, out=folder, frames=6, eval_episodes=1, progress=False, **settings))


def constant(action):
    layer = nn.Linear(1, 1)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, action)
    return TensorDictModule(layer, ["observation"], ["action"])


def score(policy, env):
    return evaluate(policy, env, 1)["eval_return_mean"]


def test_plain_evaluate_gives_a_runs_network_its_own_range(env, tmp_path, monkeypatch):
    with own_run(env, tmp_path) as run:
        run.make_env(1)
        actor = constant(0.5)
        with pytest.raises(RunError, match="nothing says which"):
            score(actor, env)
        assert score(constant(200.0), EnvSettings(env)) == 3 * 200
        run.track(actor=actor)
        assert score(actor, env) == 3 * 475
    for same in (actor, copy.deepcopy(actor), TensorDictSequential(actor)):
        assert score(same, env) == score(same, EnvSettings(env)) == 3 * 475
    assert score(constant(200.0), env) == 3 * 200
    with pytest.raises(RunError, match=r"stand for the bounds .*600.*has .*900"):
        score(actor, named(monkeypatch, lambda: Echo(actions=Box(100, 900, (1,)))))


def test_a_loaded_policy_is_scored_rightly_and_collects_only_in_its_range(env, tmp_path):
    assert main([*tiny_run("sac", tmp_path / "a"), "--env", env]) == 0
    policy = load_policy(tmp_path / "a")
    expected = pytest.approx(score(policy, env))
    assert score(policy.policy, env) == expected
    with own_run(env, tmp_path / "b") as run:
        scaled = run.make_env(1)
        assert run.evaluate(policy, 1, seed=0)["eval_return_mean"] == expected
        for pair in ((scaled, policy), (GymBatch(env), policy.policy), (GymBatch(env), constant(0.5))):
            with pytest.raises(RunError, match="the environment takes them between"):
                next(run.collect(*pair, steps=3))
        for rollout in run.collect(scaled, policy.policy, steps=3):
            torch.testing.assert_close(rollout["next", "reward"], 350 + 250 * rollout["action"])


def test_a_log_of_ones_own_must_be_scaled(env, tmp_path):
    rows = TensorDict(action=torch.tensor([[100.0], [475.0]]), batch_size=[2])
    with own_run(env, tmp_path) as run:
        run.make_env(1)
        update = run.observed(None, lambda batch: TensorDict(mean=batch["action"].mean()))
        with pytest.raises(RunError, match=r"run\.scale_actions"):
            update(rows)
        assert update(rows.set("action", run.scale_actions(rows["action"])))["mean"] == -0.25


@pytest.mark.parametrize(("low", "high"), [(100, 600), (-2, 2), (-0.02, 0.02), (0, 1)])
@pytest.mark.parametrize("added", ["log", "scaled log", "imagined"])
def test_a_log_that_joins_the_buffer_later_must_be_scaled(low, high, added, tmp_path, monkeypatch):
    env, share = named(monkeypatch, lambda: Echo(actions=Box(low, high, (1,)))), torch.linspace(0, 1, 20)[:, None]
    with own_run(env, tmp_path) as run:
        collecting, buffer = run.make_env(1), TensorDictReplayBuffer(storage=LazyTensorStorage(99))
        run.track(buffer=buffer)
        update = run.observed(None, lambda batch: TensorDict(rows=torch.tensor(len(batch))))
        for rollout in run.collect(collecting, constant(0.01), steps=3):
            buffer.extend(rollout.select("action").reshape(-1))
            assert update(buffer[:])["rows"] == run.frames
        actions = 2 * share - 1 if added == "imagined" else low + (high - low) * share
        buffer.extend(
            TensorDict(action=run.scale_actions(actions) if added == "scaled log" else actions, batch_size=20)
        )
        if added == "log":
            with pytest.raises(RunError, match=r"20 rows of 'buffer' are not from.*run\.scale_actions"):
                update(buffer[:])
        else:
            assert update(buffer[:])["rows"] == 26


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({"actions": Box(100, 600, (1,))}, {"actions": Box(100, 900, (1,))}, "action bounds"),
        ({"actions": Discrete(3)}, {"actions": Discrete(3, start=1)}, "first choices"),
        (*({"observations": Dict([(x, Box(0, 1, (1,))) for x in order])} for order in ("ab", "ba")), "entries"),
    ],
)
def test_a_run_does_not_go_on_in_a_changed_environment(before, after, cause, tmp_path, monkeypatch, capsys):
    assert main([*tiny_run("ppo", tmp_path), "--env", named(monkeypatch, lambda: Echo(**before))]) == 0
    named(monkeypatch, lambda: Echo(**after))
    assert main(["train", "ppo", "--resume", "--out", str(tmp_path), "--frames", "200"]) == 1
    assert f"has changed since the run began: its {cause}" in capsys.readouterr().err
    assert (tmp_path / "summary.json").exists()


def test_float64_bounds_hold_in_float32_or_are_refused(monkeypatch):
    def spaces(low, high):
        name = named(monkeypatch, lambda: Echo(actions=Box(low, high, (1,), np.float64)))
        return GymBatch(EnvSettings(name, scale_actions=True)).spaces

    low, high = ActionUnits(spaces(-0.3, 0.3))(torch.tensor([[-2.0], [2.0]]), 1).flatten().tolist()
    assert -0.3 <= low < -0.2999999 and 0.2999999 < high <= 0.3
    with pytest.raises(RunError, match="too narrow for float32"):
        spaces(1e6, 1e6 + 0.01)


def test_a_default_without_a_type_is_refused():
    @dataclass(kw_only=True)
    class Config(sac.Config):
        lr = 1e-5

    with pytest.raises(RunError, match="lr = 1e-05 would have no effect"):
        Config().check()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_an_export_takes_as_many_rows_as_the_action_has_elements(size, tmp_path, monkeypatch):
    assert (
        main([*tiny_run("ppo", tmp_path), "--env", named(monkeypatch, lambda: Echo(actions=Box(0, 9, (size,))))]) == 0
    )
    export_run(tmp_path, tmp_path / "policy.pt2")
    module, observations = torch.export.load(tmp_path / "policy.pt2").module(), torch.linspace(-1, 1, 5)[:, None]
    for rows in (1, 2, 3):
        torch.testing.assert_close(module(observations[:rows])[0], module(observations)[0][:rows])
