"""Rows that are no steps, in logs that Gymnasium's own environments write."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from rlloss.data import LogError, load_log

NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
TASKS = ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1"]


@functools.cache
def collected(task, mode=AutoresetMode.NEXT_STEP, count=1):
    """The columns as ``[time, environments]``, and which rows the environment spent on a reset."""
    env = gymnasium.make_vec(task, count, "sync", {"autoreset_mode": mode}, max_episode_steps=20)
    env.action_space.seed(0)
    now, rows = env.reset(seed=0)[0], []
    for _ in range(200):
        action = env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((now, action, reward, after, terminated, truncated))
        now = after
    columns = dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))
    ends = columns["terminals"] | columns["timeouts"]
    return columns, np.concatenate([np.zeros((1, count), bool), ends[:-1]]) & (mode == AutoresetMode.NEXT_STEP)


def flat(x):
    return x.reshape(x.shape[0] * x.shape[1], -1)


def loaded(tmp_path, columns, without=""):
    np.savez(tmp_path / "log.npz", **{name: flat(x) for name, x in columns.items() if name != without})
    return load_log(tmp_path / "log.npz")


def assert_rows(log, columns, kept):
    keys = ("observation", "action", ("next", "reward"), ("next", "observation"), ("next", "terminated"))
    for key, name in zip(keys, NAMES, strict=False):
        np.testing.assert_allclose(log[key], flat(columns[name])[kept], 1e-6)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("count", [1, 3])
def test_autoreset_rows_are_left_out(task, count, tmp_path):
    columns, resets = collected(task, count=count)
    assert resets.sum() > 8
    assert_rows(loaded(tmp_path, columns), columns, ~resets.ravel())


@pytest.mark.parametrize("task", TASKS[:2])
def test_an_autoreset_row_gives_the_final_observation(task, tmp_path):
    columns, resets = collected(task)
    log, kept = loaded(tmp_path, columns, "next_observations"), np.flatnonzero(~resets[:-1])
    assert_rows(log, columns, kept)
    np.testing.assert_array_equal(log["next", "truncated"][:-1], columns["timeouts"][kept[:-1]])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("without", ["", "next_observations"])
def test_first_steps_without_a_reward_are_kept(task, without, tmp_path):
    """With a reset in the same step, the following row continues from the stored next observation too."""
    columns, _ = collected(task, AutoresetMode.SAME_STEP)
    ends = columns["terminals"] | columns["timeouts"]
    ends[-1] = True
    columns = columns | {"rewards": ends * 1.0, "terminals": ends, "timeouts": ends & False}
    np.testing.assert_allclose(loaded(tmp_path, columns, without)["observation"], flat(columns["observations"]))


def test_one_ending_shows_a_reset_if_no_other_reward_is_zero(tmp_path):
    columns, resets = collected("Pendulum-v1")
    log = loaded(tmp_path, {name: x[:30] for name, x in columns.items()}, "next_observations")
    assert_rows(log, columns, np.flatnonzero(~resets[:29]))


def by_environment(columns):
    return {name: x.swapaxes(0, 1) for name, x in columns.items()}


def stacked(tmp_path, columns, without=""):
    np.savez(tmp_path / "log.npz", **{name: x for name, x in columns.items() if name != without})
    return load_log(tmp_path / "log.npz")


@pytest.mark.parametrize("task", TASKS[:2])
@pytest.mark.parametrize("without", ["", "next_observations"])
@pytest.mark.parametrize("turned", [dict, by_environment])
def test_stacked_environments_are_read_one_after_another(task, without, turned, tmp_path):
    columns, resets = collected(task, count=3)
    log, kept = stacked(tmp_path, turned(columns), without), ~resets.T
    assert kept[:, -1].all() and not (columns["terminals"] | columns["timeouts"])[-1].any()
    kept[:, -1] = not without
    assert_rows(log, by_environment(columns), kept.ravel())
    assert log["next", "done"].sum() == resets.sum() + 3 - (resets[-2].sum() if without else 0)


def test_environments_that_keep_together_are_not_taken_for_time(tmp_path):
    seen = np.arange(20.0)[:, None] + np.random.default_rng(0).normal(0, 0.01, (20, 30))
    columns = {"obs": seen[..., None], "act": seen, "rew": seen, "terminals": seen < -1, "timeouts": seen < -1}
    np.testing.assert_allclose(stacked(tmp_path, columns)["next", "observation"][:, 0], seen[1:].T.ravel(), 1e-6)


def test_a_stack_that_is_padded_or_shows_no_time_is_refused(tmp_path):
    columns, _ = collected("Pendulum-v1", count=3)
    with pytest.raises(LogError, match="no column 'timeouts'"):
        stacked(tmp_path, {name: x for name, x in columns.items() if name != "timeouts"}, "next_observations")
    padded = {name: np.concatenate([x, np.zeros_like(x[:2])]) for name, x in columns.items()}
    with pytest.raises(LogError, match="looks like padding"):
        stacked(tmp_path, padded)
    with pytest.raises(LogError, match="repeated flag"):
        stacked(tmp_path, columns | {"terminals": np.logical_or.accumulate(columns["timeouts"])})
    noise = np.random.default_rng(0).normal(size=(200, 3, 3))
    with pytest.raises(LogError, match=r"axes \[200, 3\].*which is time"):
        stacked(tmp_path, columns | {"observations": noise}, "next_observations")


@pytest.mark.parametrize("turned", [dict, by_environment])
def test_each_flattened_environments_last_row_ends_an_episode(turned, tmp_path):
    columns, resets = collected("Pendulum-v1", count=3)
    ends = columns["timeouts"] | (np.arange(200) == 199)[:, None]
    expected = {name: x.ravel() for name, x in turned({"ends": ends, "resets": resets}).items()}
    found = loaded(tmp_path, turned(columns))["next", "truncated"][:, 0]
    np.testing.assert_array_equal(found, expected["ends"][~expected["resets"]])


@pytest.mark.parametrize("task", TASKS[:2])
def test_environments_that_take_turns_are_not_one(task, tmp_path):
    with pytest.raises(LogError, match="continues the one 3 rows above it"):
        loaded(tmp_path, collected(task, count=3)[0], "next_observations")
    assert len(load_log(tmp_path / "log.npz", columns={"order": []})) > 500


@pytest.mark.parametrize("period", [2, 3, 24])
def test_a_cycle_is_not_taken_for_turns(period, tmp_path):
    seen = np.cos(2 * np.pi * np.arange(500) / period) + np.random.default_rng(0).normal(0, 0.01, 500)
    np.savez(tmp_path / "log.npz", obs=seen, act=seen, rew=seen)
    assert len(load_log(tmp_path / "log.npz", columns={"terminals": []})) == 499


def test_a_final_observation_in_a_row_of_its_own(tmp_path):
    """d3rlpy flags a terminating step and the row after it. The third episode has a single step."""
    flags = {"terminals": [0, 1, 1, 0, 0, 1, 1], "episode_terminals": [0, 0, 1, 0, 1, 0, 1]}
    np.savez(tmp_path / "log.npz", observations=np.arange(7.0), actions=np.ones(7), rewards=np.ones(7), **flags)
    log = load_log(tmp_path / "log.npz")
    assert log["observation"].flatten().tolist() == [0, 1, 3, 5]
    assert log["next", "observation"].flatten().tolist() == [1, 2, 4, 6]
    assert log["next", "terminated"].flatten().tolist() == [0, 1, 0, 1]
    assert log["next", "truncated"].flatten().tolist() == [0, 0, 1, 0]
