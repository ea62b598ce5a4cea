"""The offline recipes on tables with named columns, and on rows that are out of order."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

from rlloss.cli import main
from rlloss.data import load_log
from rlloss.modules import Window
from rlloss.recipes import load_policy
from rlloss.recipes.parts.offline.data import split
from rlloss.training.files import read_tensors
from tests import plant

pytestmark = pytest.mark.slow

SMALL = "--hidden 8 --batch-size 16 --eval-episodes 4 --no-progress --frames 4"
MODEL = (
    "--model-hidden 8 --model-updates 4 --cloning-updates 4 --pretraining-updates 2 --members 2 --elites 2 --rollouts 8"
)


def one(state, action, next_state):
    return torch.ones_like(state[..., 0])


def outside(state, action, next_state):
    return next_state["Outside"]


@pytest.fixture
def train(tmp_path):
    plant.write_log(tmp_path / "plant.csv", days=4)

    def command(flags, recipe="offline-sac", log=f"plant.csv {plant.COLUMNS} --reward tests.plant:reward"):
        own = MODEL if recipe == "offline-sac" else ""
        return main(f"train {recipe} {SMALL} {own} --out {tmp_path / 'run'} --data {tmp_path}/{log} {flags}".split())

    return command


def summary(tmp_path):
    return json.loads((tmp_path / "run/summary.json").read_text())


@pytest.mark.parametrize("recipe", ["offline-sac", "iql"])
def test_the_saved_and_exported_policy_take_the_logs_columns_and_keep_its_history(recipe, train, tmp_path):
    assert train("--history 3 --env tests.plant:Room", recipe) == train("--resume --frames 6", recipe) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "policy.onnx")]) == 0
    policy, exported = load_policy(tmp_path / "run"), onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [x.name for x in exported.get_inputs()] == ["Temperature", "Outside", "is_init", "history"]

    window, history, steps = Window(1, 1, 1, 3), np.zeros((1, 9), "f"), []
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        for time in range(5):
            feed = {"Temperature": np.float32([20 + time]), "Outside": np.float32([-time]), "history": history}
            feed["is_init"] = np.array([[time == 0]])
            power, history = exported.run(["Power", "next_history"], feed)
            steps.append(policy(TensorDict(feed, [1])))
            assert_close(steps[-1]["Power"], torch.from_numpy(power))
        # The actor has seen what it would in training on a log of these steps.
        rows = torch.cat(steps)
        now = {"observation": rows["Temperature"][:, None], "exogenous": rows["Outside"][:, None]}
        log = TensorDict(
            {**now, "action": rows["action"] / 5 - 1, "next": {**now, "done": torch.arange(5)[:, None] == 4}}, [5]
        )
        assert_close(5 + 5 * policy.policy.actor(window.stack(log, torch.zeros(1)))["action"], rows["action"])


def test_an_estimate_replays_the_exogenous_column(train, tmp_path):
    assert train(f"--reward {__name__}:outside --disturbance 0.1 --disturbed Temperature") == 0
    roles = {"observations": "Outside", "actions": "Power", "episodes": "Day"}
    following = load_log(tmp_path / "plant.csv", columns=roles, reward=one)["next", "observation"]
    assert summary(tmp_path)["eval_return_mean"] == pytest.approx(float(following.sum()) / 4)
    assert (tmp_path / "run/model.png").exists()


@pytest.mark.parametrize("backbone", ["residual", "transformer", "convolution"])
def test_double_validation_trains_a_policy_per_half_with_any_backbone(backbone, train, tmp_path):
    networks = f"--backbone {backbone} --model-backbone {backbone} --critic-hidden 4 4 --activation gelu"
    assert train(f"--history 2 --double-validation --episode-length 10 {networks}") == 0
    found, stored = summary(tmp_path), read_tensors(tmp_path / "run/checkpoint.pt")["shared"]
    assert len(set(found["estimated_returns"])) == 2 and found["eval_return_mean"] == max(found["estimated_returns"])
    best = stored["loss" if found["estimated_returns"][0] == found["eval_return_mean"] else "second_loss"]
    for name, x in load_policy(tmp_path / "run").policy.actor.state_dict().items():
        assert torch.equal(x, best[f"parts.actor.actor.{name}"])
    assert [group["weight_decay"] for group in stored["model_optimizer"]["param_groups"]] == [0.01, 0]


@pytest.mark.parametrize("marks", ["timeouts", "none"])
@pytest.mark.parametrize("order", ["ordered", "shuffled", "interleaved", "in blocks"])
def test_an_estimate_does_not_depend_on_the_order_of_the_rows(order, marks, train, tmp_path, capsys):
    random, rows = np.random.default_rng(0), np.arange(200)
    orders = {"shuffled": random.permutation(200), "interleaved": rows.reshape(4, 50).T.ravel(), "ordered": rows}
    rows = orders.get(order, rows.reshape(4, 5, 10).swapaxes(0, 1).ravel())
    states = random.normal(size=(4, 51, 1))
    arrays = {"observations": states[:, :-1].ravel(), "next_observations": states[:, 1:].ravel(), "terminals": 0 * rows}
    arrays |= {"actions": random.random(200), "rewards": np.ones(200)}
    arrays |= {"timeouts": np.arange(200) % 50 == 49} if marks == "timeouts" else {}
    np.savez(tmp_path / "log.npz", **{name: x[rows] for name, x in arrays.items()})
    if order != "ordered":
        assert train("", log="log.npz") == 1
        assert "horizon" in capsys.readouterr().err
    assert train("" if order == "ordered" else "--episode-length 50", log="log.npz") == 0
    assert summary(tmp_path)["eval_return_mean"] == 50


def test_whole_episodes_are_held_out():
    rows = TensorDict(episode=torch.arange(900) // 30, batch_size=[900])
    kept, held = (set(part["episode"].tolist()) for part in split(rows, 0.2, seed=0))
    assert (len(kept), len(held), kept & held) == (24, 6, set())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward=", "no column 'rewards'"),
        ("--columns Temperature", "takes ROLE=NAME,NAME"),
        (
            "--columns observations=Temperature actions=Power episodes=Day --reward " + __name__ + ":outside",
            "'Outside' is not among",
        ),
        ("--backbone convolution", "needs a --history"),
        ("--disturbance 1 --disturbed Outside", "not among the observations"),
    ],
)
def test_a_mistake_is_named(flags, message, train, capsys):
    assert train(flags) == 1
    assert message in capsys.readouterr().err
