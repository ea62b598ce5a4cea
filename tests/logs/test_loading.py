import pickle
import tracemalloc
import zipfile

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer
from tensordict import TensorDict, lazy_stack
from torch.testing import assert_close
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer, Unbounded

from rlloss.data import LogError, load_log

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")


def columns(**changes):
    """Two episodes of three steps: the first terminates, and the second meets a time limit."""
    x = np.array([0, 1, 2, 10, 11, 12], np.float32)
    clean = {
        "observations": np.stack([x, -x], 1),
        "actions": x[:, None] / 16,
        "rewards": x + 100,
        "next_observations": np.stack([x + 1, -x - 1], 1),
        "terminals": x == 2,
        "timeouts": x == 12,
    }
    return {name: x for name, x in (clean | changes).items() if x is not None}


def transitions():
    x = {name: torch.from_numpy(column).reshape(6, -1) for name, column in columns().items()}
    flags = {"terminated": x["terminals"], "truncated": x["timeouts"], "done": x["terminals"] | x["timeouts"]}
    following = {"observation": x["next_observations"], "reward": x["rewards"], **flags}
    return TensorDict({"observation": x["observations"], "action": x["actions"], "next": following}, [6], device="cpu")


def npz(path, arrays, save=np.savez):
    with path.open("wb") as file:
        save(file, **arrays)


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, x in {**arrays, "infos/qpos": np.zeros(3), "metadata/algorithm": "SAC"}.items():
            file[name] = x


def matlab(path):
    """Version 7.3 is HDF5 behind a header, with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({name: x.reshape(6, -1).T.astype(float) for name, x in columns().items()})


def compound(path):
    kinds = [(name, x.dtype, x.shape[1:]) for name, x in columns().items()]
    hdf5(path, {"log": np.array(list(zip(*columns().values(), strict=True)), kinds)})


def renamed(*names):
    return dict(zip(names, columns().values(), strict=True))


def with_root_flags():
    return transitions().update({name: torch.zeros(6, 1, dtype=torch.bool) for name in ("done", "terminated")})


def dumped(path, *batches, capacity=20, ndim=1, kind=TensorDictReplayBuffer):
    buffer = kind(storage=LazyTensorStorage(capacity, ndim=ndim))
    for batch in batches:
        buffer.extend(batch)
    buffer.dumps(path)


def padded():
    rows = torch.cat([transitions().reshape(2, 3), transitions()[:2].reshape(2, 1).apply(torch.zeros_like)], 1)
    return rows.set(("collector", "mask"), (torch.arange(4, device="cpu") < 3).expand(2, 4).clone())


def time_first():
    return transitions().reshape(2, 3).refine_names(None, "time").permute(1, 0).contiguous()


DONES = columns()["terminals"] | columns()["timeouts"]
WRITERS = {
    "npz": lambda path: npz(path, columns()),
    "compressed": lambda path: npz(path, columns(), np.savez_compressed),
    "hdf5": lambda path: hdf5(path, columns()),
    "matlab": matlab,
    "compound": compound,
    "float64": lambda path: hdf5(path, {name: x.astype(np.float64) for name, x in columns().items()}),
    "big-endian": lambda path: npz(path, {name: np.asfortranarray(x, ">f4") for name, x in columns().items()}),
    "columns": lambda path: npz(path, {name: x.reshape(6, -1) for name, x in columns().items()}),
    "flat actions": lambda path: npz(path, columns(actions=columns()["actions"][:, 0])),
    "integers": lambda path: npz(path, {n: x if n == "actions" else x.astype(int) for n, x in columns().items()}),
    "singular": lambda path: npz(
        path, renamed("Observation", "ACTION", "reward", "NextObservation", "terminal", "Timeout")
    ),
    "short": lambda path: npz(path, renamed("obs", "acts", "rews", "next_obs", "terminated", "truncations")),
    "states": lambda path: npz(path, renamed("states", "actions", "rewards", "next states", "terminals", "time_outs")),
    "dones and timeouts": lambda path: npz(path, columns(terminals=None, dones=DONES)),
    "dones and terminals": lambda path: npz(path, columns(timeouts=None, dones=DONES)),
    "no timeouts": lambda path: npz(path, columns(timeouts=None)),
    "unread objects": lambda path: npz(path, columns(infos=np.array([{}] * 6))),
    "tensordict": lambda path: with_root_flags().save(path),
    "archive": lambda path: transitions().save(path, archive=True),
    "trajectories": lambda path: lazy_stack(transitions().reshape(2, 3).unbind(0)).save(path),
    "padded": lambda path: padded().save(path),
    "time first": lambda path: time_first().save(path),
    "buffer": lambda path: dumped(path, transitions()),
    "wrapped buffer": lambda path: dumped(path, transitions()[:2], transitions(), capacity=6, kind=ReplayBuffer),
    "buffer of environments": lambda path: dumped(path, transitions().reshape(2, 3), ndim=2),
    "buffer of trajectories": lambda path: dumped(path, transitions().reshape(2, 3)),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_transitions(form, tmp_path):
    WRITERS[form](tmp_path / "log")
    assert_close(load_log(tmp_path / "log").to_dict(), transitions().to_dict())


@pytest.mark.parametrize("keyed", [False, True])
def test_a_dataset_written_by_minari_loads_by_folder_and_by_id(keyed, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes, box = [], lambda size: gymnasium.spaces.Box(-99, 99, (size,))
    for rows in (slice(0, 3), slice(3, 6)):
        x = {name: column[rows] for name, column in columns().items()}
        seen = np.concatenate([x["observations"], x["next_observations"][-1:]])
        seen = {"velocity": seen[:, 1:], "position": seen[:, :1]} if keyed else seen
        flags = {"terminations": x["terminals"], "truncations": x["timeouts"]}
        episodes.append(EpisodeBuffer(observations=seen, actions=x["actions"], rewards=x["rewards"], **flags))
    space = gymnasium.spaces.Dict({"velocity": box(1), "position": box(1)}) if keyed else box(2)
    minari.create_dataset_from_buffers("toy/log-v0", episodes, observation_space=space, action_space=box(1))
    for path in ("toy/log-v0", tmp_path / "toy/log-v0", tmp_path / "toy/log-v0/data/main_data.hdf5"):
        assert_close(load_log(path).to_dict(), transitions().to_dict())


@pytest.mark.parametrize(
    ("terminal", "timeout", "now", "following", "truncated"),
    [
        ([2], [], [0, 1, 2, 10, 11], [1, 2, np.nan, 11, 12], [4]),
        ([5], [2], [0, 1, 10, 11, 12], [1, 2, 11, 12, np.nan], [1]),
        ([0, 2], [1, 2, 3], [0, 2, 11], [np.nan, np.nan, 12], [1, 2]),
    ],
)
def test_a_derived_successor_never_crosses_an_episodes_end(terminal, timeout, now, following, truncated, tmp_path):
    flags = {"terminals": np.isin(range(6), terminal), "timeouts": np.isin(range(6), timeout)}
    npz(tmp_path / "log", columns(next_observations=None, **flags))
    log = load_log(tmp_path / "log")
    assert log["observation"][:, 0].tolist() == (log["action"][:, 0] * 16).tolist() == now
    assert (log["next", "reward"][:, 0] - 100).tolist() == now
    np.testing.assert_array_equal(log["next", "observation"][:, 0], following)
    np.testing.assert_array_equal(log["next", "terminated"][:, 0], np.isnan(following))
    assert log["next", "truncated"].nonzero()[:, 0].tolist() == truncated


def spoilt(name, row, value):
    x = columns()[name].astype(np.float64)
    x[row] = value
    return columns(**{name: x})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (columns(rewards=None), "no column 'rewards'. The columns are .'observations'"),
        (columns(terminals=None), "no column 'terminals'"),
        (columns(terminals=None, timeouts=None, dones=DONES), "'dones' alone cannot tell"),
        (columns(timeouts=None, next_observations=None), "no column 'timeouts'"),
        (columns(Reward=np.zeros(6)), "Both 'rewards' and 'Reward'"),
        (columns(actions=np.zeros((5, 1))), "'actions' has 5 rows and 'observations' has 6, so row 5"),
        (columns(observations=np.zeros((7, 2))), "'observations' has 7 rows and 'actions' has 6"),
        (columns(next_observations=np.zeros((6, 3))), "'next_observations' has 3 numbers"),
        (columns(rewards=np.zeros((6, 2))), r"'rewards' has shape \[6, 2\]"),
        (columns(rewards=np.array(["1"] * 6)), "'rewards' holds <U1"),
        (columns(rewards=np.array([{}] * 6)), "'rewards' holds Python objects, and nothing is unpickled"),
        ({name: x[:0] for name, x in columns().items()}, "'observations' has no rows"),
        (spoilt("observations", 4, np.nan), r"'observations' holds nan in row 4 \(1 of 6 rows\)"),
        (spoilt("next_observations", [2, 5], np.nan), r"'next_observations' holds nan in row 5 \(1 of"),
        (spoilt("rewards", 1, 1e300), "'rewards' holds inf in row 1"),
        (spoilt("terminals", 3, 0.5), "'terminals' holds 0.5 in row 3"),
        (spoilt("timeouts", 0, np.nan), "'timeouts' holds nan in row 0"),
        (columns(next_observations=None, terminals=np.zeros(6), timeouts=np.ones(6)), "no row has a successor"),
    ],
)
def test_a_bad_column_is_named_with_its_row(arrays, message, tmp_path):
    npz(tmp_path / "log", arrays)
    with pytest.raises(LogError, match=message):
        load_log(tmp_path / "log")


@pytest.mark.parametrize("form", ["npz", "hdf5", "archive", "tensordict", "buffer"])
def test_a_cut_off_file_is_reported_and_left_as_it_is(form, tmp_path):
    WRITERS[form](log := tmp_path / "log")
    file = next(log.rglob("action.memmap")) if log.is_dir() else log
    file.write_bytes(half := file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(LogError, match="cut off"):
        load_log(log)
    assert file.read_bytes() == half


def test_what_is_no_log_is_told_so(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("observations,actions")
    (tmp_path / "mat").write_bytes(b"MATLAB 5.0 MAT-file, Platform: PCWIN64".ljust(124) + b"\0\1IM")
    with zipfile.ZipFile(tmp_path / "book", "w") as book:
        book.writestr("xl/workbook.xml", "")
    for name, message in {
        "empty": "is empty",
        "text": "has no rows",
        "book": "save the sheet as CSV",
        "mat": "Save it with -v7.3",
        "absent": "no such",
        "": "folder is not",
    }.items():
        with pytest.raises(LogError, match=message):
            load_log(tmp_path / name)


class Touch:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    trap = Touch(tmp_path / "unpickled")
    (tmp_path / "pickle").write_bytes(pickle.dumps(trap))
    torch.save(trap, tmp_path / "torch")
    npz(tmp_path / "npz", columns(actions=np.array([trap] * 6)))
    transitions().set_non_tensor("note", trap).save(tmp_path / "tensordict")
    for name in ("pickle", "torch", "npz", "tensordict"):
        with pytest.raises(LogError, match="nothing is unpickled"):
            load_log(tmp_path / name)
    assert not trap.path.exists()


def test_a_log_must_fit_the_environment(tmp_path):
    npz(log := tmp_path / "log", columns())
    with pytest.raises(LogError, match=r"'observations' has 2 numbers in each row.* have 3"):
        load_log(log, observation_spec=Unbounded((3,)))
    with pytest.raises(LogError, match=r"'actions' has 1 numbers in each row.* have 2"):
        load_log(log, action_spec=Bounded(-1, 1, (2,)))
    with pytest.warns(UserWarning, match=r"'actions' holds 0.625 in row 3, beyond the action bounds. 3 of 6"):
        assert load_log(log, action_spec=Bounded(-0.5, 0.5, (1,)))["action"].max() == 0.5
    with pytest.raises(LogError, match=r"'actions' holds 0.0625 in row 1 \(5 of 6 rows\).*environment's unit"):
        load_log(log, action_spec=Bounded(-0.02, 0.02, (1,)))


def test_loading_holds_less_than_three_times_the_data(tmp_path):
    arrays = {name: np.concatenate([x] * 20_000) for name, x in columns(next_observations=None).items()}
    arrays["observations"] = np.zeros((120_000, 17), np.float32)
    npz(tmp_path / "log", arrays)
    tracemalloc.start()
    load_log(tmp_path / "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / sum(x.nbytes for x in arrays.values()) < 3
