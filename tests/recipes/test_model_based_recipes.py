import json
import signal

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from rlloss.cli import main
from rlloss.data import load_log
from rlloss.recipes import RunError, offline_sac, svg1
from rlloss.recipes.parts.offline import stages
from rlloss.training.early_stopping import EarlyStopping
from rlloss.training.files import read_tensors
from rlloss.training.functions import pendulum_reward
from tests.recipes.toys import Counter

pytestmark = pytest.mark.slow

HERE = "tests.recipes.test_model_based_recipes"
ONE_STEP = "--envs 1 --steps 20 --updates-per-frame 0.2 --kl-coeff 0.01 --kl-target 1"
ONLINE = {
    "svg1": f"{ONE_STEP} --reward {HERE}:pay",
    "soft-svg": f"{ONE_STEP} --alpha 0.01",
    "svg-inf": f"--envs 4 --steps 5 --replay-updates 1 --actor-updates 2 --actor-lr 0.05 --reward {HERE}:pay",
}
OFFLINE = (
    "--frames 30 --model-updates 60 --cloning-updates 20 --pretraining-updates 20 --members 3 --elites 2 --rollouts 20 "
    "--updates-per-rollout 10 --horizon 3 --kl-weight 0.1 --alpha 0.01 --fit-lr 0.05 --gamma 0.5"
)


def pay(state, action, next_state):
    return action


def charge(state, action, next_state):
    return -action


def last_step(state, action, next_state):
    return next_state > 4.5


def first_row(state, action, next_state):
    return state[0]


@pytest.fixture
def train(tmp_path, device):
    common = f"--hidden 8 --model-hidden 8 --batch-size 32 --lr 0.03 --eval-episodes 4 --no-progress --device {device}"
    return lambda flags: main(f"train {flags} {common} --out {tmp_path / 'run'}".split())


@pytest.fixture
def offline(train, tmp_path):
    """Trains on uniformly random actions in Counter-v0, where the best return is 5 and the log's is 0."""
    steps, actions = np.arange(400) % 5, np.random.default_rng(0).uniform(-1, 1, 400)
    flags = {"terminals": steps == 4, "timeouts": 0 * steps}
    np.savez(tmp_path / "log.npz", observations=steps, actions=actions, rewards=actions, **flags)
    return lambda flags="": train(f"offline-sac --data {tmp_path / 'log.npz'} {OFFLINE} {flags}")


def summary(tmp_path):
    return json.loads((tmp_path / "run/summary.json").read_text())


@pytest.mark.parametrize("recipe", ONLINE)
def test_a_value_gradient_run_resumes_learns_and_leaves_a_log(recipe, train, tmp_path):
    command = f"{recipe} --env Counter-v0 --warmup-frames 40 --save-log {ONLINE[recipe]}"
    assert train(f"{command} --frames 120") == 0
    before = read_tensors(tmp_path / "run/checkpoint.pt")["shared"]["optimizer"]["state"][0]["step"]
    assert train(f"{command} --frames 280 --resume") == 0
    assert read_tensors(tmp_path / "run/checkpoint.pt")["shared"]["optimizer"]["state"][0]["step"] == 3 * before
    assert summary(tmp_path)["eval_return_mean"] > 2.5
    assert main(["evaluate", str(tmp_path / "run"), "--episodes", "1"]) == 0
    assert len(load_log(tmp_path / "run/experience.npz")) == 280


def test_without_an_environment_the_score_is_labelled_an_estimate(offline, tmp_path, capsys):
    assert offline(f"--terminated {HERE}:last_step") == 0
    assert "Estimated return, in a learned model" in capsys.readouterr().out
    found = summary(tmp_path)
    assert found["eval_is_estimate"]
    assert abs(found["cloning_return_mean"]) < 2 < found["eval_return_mean"] <= 5


def test_the_environment_only_scores_and_a_reward_function_relabels_the_log(offline, tmp_path, monkeypatch):
    step = Counter.step
    monkeypatch.setattr(Counter, "step", lambda self, action: step(self, -np.sign(action)))
    assert offline(f"--env Counter-v0 --reward {HERE}:charge --real-ratio 1") == 0
    assert summary(tmp_path)["eval_return_mean"] == 5
    assert "eval_is_estimate" not in summary(tmp_path)


def test_a_run_stopped_in_any_stage_makes_each_update_once(offline, tmp_path, monkeypatch):
    draw, calls = stages.draw, iter(range(1000))

    def interrupting(rows, count):
        if next(calls) in (30, 70, 145, 160, 171):
            signal.raise_signal(signal.SIGINT)
        return draw(rows, count)

    monkeypatch.setattr(stages, "draw", interrupting)
    monkeypatch.setattr(offline_sac, "draw", interrupting)
    flags = "--env Counter-v0 --double-validation --candidates 3 --filter-updates 10 --disturbance 0.05 --lookahead 1"
    flags += " --penalty filter-std --penalty-weight 0.5"
    assert [offline(flags + " --resume" * (attempt > 0)) for attempt in range(6)] == [130] * 5 + [0]
    stored = read_tensors(tmp_path / "run/checkpoint.pt")["shared"]
    steps = {name: {int(s["step"]) for s in x["state"].values()} for name, x in stored.items() if "optimizer" in name}
    fits = {"scoring_model_optimizer": {60}, "model_optimizer": {60}}
    own = {"cloning_optimizer": {20}, "filter_optimizer": {10}, "optimizer": {30, 50}}
    assert steps == fits | own | {f"second_{name}": counts for name, counts in own.items()}
    assert {"estimated_return_mean", "cloning_return_mean"} < summary(tmp_path).keys()
    assert (np.loadtxt(tmp_path / "run/metrics/scalars/penalty.csv", delimiter=",")[:, 1] > 0).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Pendulum-v1", "'observations' has 1 numbers in each row"),
        ("--data absent.npz", "absent.npz: There is no such file"),
        ("--reward nowhere:reward", "--reward nowhere:reward cannot be imported"),
        (f"--terminated {HERE}:first_row", "must return a tensor of shape"),
        ("--elites 4", "more than --members 3"),
        ("--penalty disagreement", "no effect until --penalty-weight"),
    ],
)
def test_a_mistake_is_reported_before_anything_is_written(flags, message, offline, tmp_path, capsys):
    assert offline(flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_reward_without_a_gradient_is_refused(tmp_path):
    with pytest.raises(RunError, match="no gradient"):
        svg1.train(svg1.Config(env="Counter-v0", reward=last_step, out=tmp_path))


def test_the_shipped_reward_is_pendulums_own():
    env = gymnasium.make("Pendulum-v1")
    state, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-3, 3, (50, 1)):
        following, reward, *_ = env.step(action)
        assert pendulum_reward(*map(torch.tensor, (state, action, following))).item() == pytest.approx(reward, abs=1e-4)
        state = following


def test_early_stopping_keeps_each_members_own_best_weights():
    network = nn.ParameterList([torch.zeros(2)])
    stopping, verdicts = EarlyStopping(network, patience=2, members=2), []
    for check, losses in enumerate([[1.0, 5.0], [2.0, 4.0], [3.0, torch.nan], [1.5, 4.5]], 1):
        network[0].data.fill_(check)
        verdicts.append(stopping.should_stop(torch.tensor(losses)))
    stopping.restore()
    assert (verdicts, network[0].tolist()) == ([False, False, False, True], [1, 2])
