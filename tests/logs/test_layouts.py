"""Logs as other tools write them. Each has two episodes, whose first number counts the steps."""

import json

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rlloss.data import LogError, load_log
from rlloss.logs.loading import open_log
from rlloss.training import EnvSettings

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")

STATES = np.array([[0.0], [1], [2], [100], [101], [102]])
STEPS = {"actions": np.zeros((6, 1)), "rewards": np.arange(1.0, 7)}
LAST = np.arange(6) % 3 == 2


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(columns=None, **arrays):
        np.savez(tmp_path / "log.npz", **arrays)
        return load_log(tmp_path / "log.npz", columns=columns)

    return saved_and_loaded


def moves(log):
    return (log["next", "observation"] - log["observation"])[:, 0].nan_to_num(-1).tolist()


def flags(log, name):
    return log["next", name].nonzero()[:, 0].tolist()


@pytest.mark.parametrize("more", [{}, {"timeouts": np.zeros(6)}])
def test_d3rlpys_first_format_marks_every_end(load, more):
    log = load(observations=STATES, terminals=np.zeros(6), episode_terminals=LAST * 1.0, **STEPS, **more)
    assert (moves(log), flags(log, "truncated")) == ([1] * 4, [1, 3])


@pytest.mark.parametrize("parts", [["observations_{}"], ["observations_{}_0", "observations_{}_1"]])
def test_d3rlpys_second_format_has_arrays_per_episode(parts, tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({"num_episodes": 2, "version": "2.1", "columns": ["observations", "actions"]})
        for i, rows in enumerate([slice(3), slice(3, 6)]):
            file.update({name.format(i): STATES[rows] for name in parts})
            file.update({f"actions_{i}": STEPS["actions"][rows], f"rewards_{i}": STEPS["rewards"][rows, None]})
            file[f"terminated_{i}"] = i == 0
    log = load_log(tmp_path / "log.h5")
    assert (moves(log), flags(log, "terminated"), log["observation"].shape[1]) == ([1, 1, -1, 1, 1], [2], len(parts))
    assert log["next", "reward"].flatten().tolist() == [1, 2, 3, 4, 5]


def test_revive_lists_the_ends_and_names_its_own_nodes(load):
    log = load(obs=STATES, next_obs=STATES + 1, act=np.zeros(6), rew=np.ones(6), index=[3, 6])
    assert flags(log, "truncated") == [2, 5]
    arrays = {"heat": STATES, "next_heat": STATES + 1, "door": -STATES, **STEPS}
    log = load({"observations": ["heat"], "exogenous": ["door"]}, **arrays, index=[3, 6])
    assert (moves(log), log["next", "exogenous"].flatten().tolist()) == ([1] * 6, [-1, -2, -2, -101, -102, -102])
    with pytest.raises(LogError, match="'index' should list where each episode ends, rising to 6, and it ends at 5"):
        load(obs=STATES, **STEPS, index=[3, 5])


def test_a_buffers_index_marks_no_ends(load):
    log = load(observations=STATES, **STEPS, terminals=np.zeros(6), timeouts=LAST, index=np.arange(1, 7))
    assert moves(log) == [1] * 4


def test_imitation_keeps_one_more_observation_per_episode(load, tmp_path):
    log = load(obs=STATES, acts=np.zeros((4, 1)), rews=np.arange(4.0), indices=[2], terminal=[False, True])
    assert (moves(log), flags(log, "truncated"), flags(log, "terminated")) == ([1] * 4, [1], [3])

    episodes = {"obs": STATES.reshape(2, 3, 1).tolist(), "acts": [[[0.0]] * 2] * 2, "rews": [[0.0, 1], [2, 3]]}
    table = pa.table({**episodes, "terminal": [False, True], "infos": [["{}"] * 2] * 2})
    with pa.ipc.new_stream(str(tmp_path / "data.arrow"), table.schema) as file:
        file.write_table(table)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    (tmp_path / "dataset_info.json").write_text("{}")
    assert (load_log(tmp_path) == log).all()


def test_terminals_that_look_like_a_time_limit_are_refused(load):
    arrays = {"obs": STATES, "acts": np.ones(3), "rews": np.ones(3), "indices": [1, 2], "terminal": [True] * 3}
    with pytest.raises(LogError, match="If that is a time limit"):
        load(**arrays)
    assert flags(load({"terminals": "terminal"}, **arrays), "terminated") == [0, 1, 2]
    assert flags(load({"terminals": []}, **arrays), "truncated") == [0, 1, 2]


def test_a_time_limit_is_refused_where_it_cannot_be_applied(tmp_path):
    arrays = {"obs": STATES, **STEPS, "terminals": LAST}
    for more, cause in (
        ({"timeouts": np.zeros(6)}, "already marks the time limits"),
        ({"next_obs": np.where(np.c_[LAST], np.nan, STATES + 1)}, "nan in row 2.*needs what was observed after it"),
        ({"next_obs": STATES[[2, 3, 4, 5, 0, 1]]}, "needs rows in order"),
    ):
        np.savez(tmp_path / "log.npz", **arrays, **more)
        with pytest.raises(LogError, match=cause):
            load_log(tmp_path / "log.npz", time_limit=3)


def test_the_rewards_of_the_following_step_are_not_read(load):
    later = {"next_observations": STATES + 1, "next_rewards": np.arange(2.0, 8), "next_terminals": np.ones(6)}
    log = load(observations=STATES, **STEPS, terminals=np.zeros(6), timeouts=LAST, **later)
    assert (log["next", "reward"].flatten().tolist(), flags(log, "terminated")) == ([1, 2, 3, 4, 5, 6], [])


def test_named_observations_do_not_take_the_usual_next_ones(load):
    arrays = {"observations": STATES, "next_observations": STATES + 1, "speed": 2 * STATES, **STEPS}
    assert moves(load({"observations": "speed"}, **arrays, timeouts=LAST)) == [2] * 4
    assert moves(load({"observations": "observations"}, **arrays, timeouts=LAST)) == [1] * 6


def test_rows_of_several_steps_are_refused(load):
    with pytest.raises(LogError, match="span up to 3 steps"):
        load(observations=STATES, **STEPS, terminals=LAST, timeouts=LAST, steps_to_next_obs=[3, 2, 1] * 2)


@pytest.mark.parametrize("chunks", [None, True])
def test_rows_that_were_never_written_are_left_out(chunks, tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name, x in {"observations": STATES, **STEPS, "terminals": np.zeros(6), "timeouts": LAST}.items():
            file.create_dataset(name, (1000, *x.shape[1:]), "f4", chunks=chunks)[:6] = x
    log = open_log(tmp_path / "log.h5")
    assert (moves(log.rows), log.left_out["they hold only zeros"]) == ([1] * 4, 994)


def test_a_system_that_comes_to_rest_is_no_unused_space(load):
    x = np.array([3.0, 2, 1, 0, 0, 0, 0])
    never = {"terminals": np.zeros(6), "timeouts": np.zeros(6)}
    assert len(load(observations=x[:-1], next_observations=x[1:], actions=x[:-1], rewards=x[:-1], **never)) == 6
    x = np.array([1.0, 0, 1, 0, 0, 0])
    with pytest.raises(LogError, match="last 3 rows hold only zeros, which could be unused space or"):
        load(observations=x, actions=x, rewards=x, **never)


def test_more_rows_than_memory_holds_are_refused(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name in ("observations", "actions", "rewards"):
            file.create_dataset(name, (10**13,), "f4", chunks=(4,))
    with pytest.raises(LogError, match="declares 10,000,000,000,000 rows"):
        load_log(tmp_path / "log.h5")


@pytest.mark.parametrize("marks", [{"timeouts": LAST}, {}])
@pytest.mark.parametrize(
    ("order", "in_order"), [(range(6), True), ([4, 0, 5, 3, 1, 2], False), ([0, 3, 1, 4, 2, 5], False)]
)
def test_rows_out_of_order_are_noticed(order, in_order, marks, tmp_path):
    arrays = {"observations": STATES, "next_observations": STATES + 1, "terminals": np.zeros(6), **STEPS, **marks}
    np.savez(tmp_path / "log.npz", **{name: x[list(order)] for name, x in arrays.items()})
    assert open_log(tmp_path / "log.npz").in_order == in_order


def as_dataset(space, seen, tmp_path, monkeypatch):
    def stacked(steps):
        if isinstance(steps[0], dict):
            return {name: stacked([step[name] for step in steps]) for name in steps[0]}
        if isinstance(steps[0], tuple):
            return tuple(map(stacked, zip(*steps, strict=True)))
        return list(steps) if isinstance(steps[0], str) else np.stack(steps)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = {"terminations": [False] * 2, "truncations": [False, True]}
    episode = EpisodeBuffer(observations=stacked(seen), actions=np.zeros((2, 1), "f"), rewards=[1.0] * 2, **ends)
    minari.create_dataset_from_buffers(
        "toy-v0", [episode], observation_space=space, action_space=spaces.Box(-1, 1, (1,))
    )
    return "toy-v0"


GEARS = spaces.Dict(
    [("speed", spaces.Box(0, 9, (1,))), ("gear", spaces.Discrete(3, start=1)), ("at", spaces.Box(10, 19, (2, 2)))]
)


@pytest.mark.parametrize("space", [GEARS, spaces.Discrete(4), spaces.Tuple([spaces.MultiDiscrete([2, 3]), GEARS])])
def test_minaris_observations_flatten_as_gymnasium_does(space, tmp_path, monkeypatch):
    space.seed(0)
    seen = [space.sample() for _ in range(3)]
    log = load_log(as_dataset(space, seen, tmp_path, monkeypatch))
    np.testing.assert_allclose(log["next", "observation"], [spaces.flatten(space, x) for x in seen[1:]], rtol=1e-6)
    if space is GEARS:
        log = load_log("toy-v0", columns={"observations": ["observations/speed"]})
        np.testing.assert_allclose(log["next", "observation"], [x["speed"] for x in seen[1:]])


def test_minigrids_text_is_left_out_as_in_the_environment(tmp_path, monkeypatch):
    prepared, raw = EnvSettings("MiniGrid-Empty-5x5-v0").make(), gymnasium.make("MiniGrid-Empty-5x5-v0")
    space = spaces.Dict({**raw.observation_space.spaces, "mission": spaces.Text(99)})
    name = as_dataset(space, [raw.reset(seed=0)[0]] * 3, tmp_path, monkeypatch)
    np.testing.assert_array_equal(load_log(name)["observation"][0], prepared.reset(seed=0)[0])


@pytest.mark.parametrize(
    ("name", "space", "values"),
    [
        ("goal", spaces.Text(9), ["left", "left", "right"]),
        ("action_mask", spaces.MultiBinary(3), np.eye(3, dtype="i1")),
    ],
)
def test_minaris_text_or_mask_that_changes_is_left_out_only_on_request(name, space, values, tmp_path, monkeypatch):
    seen = [{"at": np.float32([i]), name: x} for i, x in enumerate(values)]
    dataset = as_dataset(spaces.Dict({"at": spaces.Box(0, 9, (1,)), name: space}), seen, tmp_path, monkeypatch)
    with pytest.raises(LogError, match=f"'observations/{name}' changes.*--columns observations=observations"):
        load_log(dataset)
    assert load_log(dataset, columns={"observations": "observations"})["next", "observation"].tolist() == [[1], [2]]
