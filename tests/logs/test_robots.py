"""LeRobot's and robomimic's layouts. An observation is 100 times its episode plus its step."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from rlloss.cli import main
from rlloss.data import LogError, load_log

pytestmark = pytest.mark.filterwarnings("error")


def first(log, key):
    return log[key][:, 0].tolist()


def frames(episode, steps, flags):
    state = 100.0 * episode + np.arange(steps)
    columns = {
        "observation.state": pa.array([[x, -x] for x in state], pa.list_(pa.float32(), 2)),
        "observation.environment_state": state / 2,
        "action": [[x / 4] for x in state],
        "timestamp": np.arange(steps, dtype="f") / 30,
        "frame_index": np.arange(steps),
        "episode_index": [episode] * steps,
        "next.reward": state + 1,
    }
    return pa.table(columns | ({"next.done": np.arange(steps) >= steps - flags} if flags else {}))


def lerobot(folder, version="v3.0", lengths=(3, 4, 3), flags=0, features=()):
    tables = [frames(episode, steps, flags) for episode, steps in enumerate(lengths)]
    files = {f"chunk-000/episode_{i:06d}": table for i, table in enumerate(tables)}
    if version == "v3.0":
        files = {"chunk-000/file-000": pa.concat_tables(tables[:2]), "chunk-001/file-000": tables[2]}
    for name, table in files.items():
        (path := folder / "data" / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(table, path)
    (folder / "meta").mkdir()
    info = {"codebase_version": version, "fps": 30, "total_frames": sum(lengths), "features": dict(features)}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    return folder


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_lerobot_folder_is_read_episode_by_episode(version, tmp_path):
    log, now = load_log(lerobot(tmp_path, version)), [0, 1, 100, 101, 102, 200, 201]
    assert log["observation"].tolist() == [[x, -x, x / 2] for x in now]
    assert first(log, ("next", "observation")) == first(log, ("next", "reward")) == [x + 1 for x in now]
    assert (first(log, "action"), first(log, ("next", "done"))) == ([x / 4 for x in now], [0, 1, 0, 0, 1, 0, 1])
    assert first(load_log(min(tmp_path.rglob("*.parquet"))), "observation")[:2] == [0, 1]


def test_lerobots_last_frame_may_repeat_the_flag(tmp_path):
    log = load_log(lerobot(tmp_path, flags=2))
    assert first(log, ("next", "observation")) == [1, 2, 101, 102, 103, 201, 202]
    assert first(log, ("next", "terminated")) == first(log, ("next", "done")) == [0, 1, 0, 0, 1, 0, 1]


def test_lerobots_flag_on_episodes_of_one_length_needs_a_word(tmp_path):
    with pytest.raises(LogError, match=r"'next.done' ends every episode after 3 steps.*terminals=next.done"):
        load_log(lerobot(tmp_path, lengths=(3, 3, 3), flags=1))
    assert load_log(tmp_path, columns={"terminals": "next.done"})["next", "terminated"].sum() == 3
    for columns in ({"terminals": []}, {"timeouts": "next.done"}):
        assert first(load_log(tmp_path, columns=columns), ("next", "truncated")) == [0, 1] * 3


def test_lerobots_cameras_and_missing_files_are_named(tmp_path, capsys):
    lerobot(tmp_path, features={"observation.images.top": {"dtype": "video", "shape": [480, 640, 3]}})
    with pytest.warns(UserWarning, match="observation.images.top"):
        assert main(["inspect", str(tmp_path)]) == 0
    assert "Episodes: 3" in capsys.readouterr().out
    assert load_log(tmp_path, columns={"observations": "observation.state"})["observation"].shape == (7, 2)
    (tmp_path / "data/chunk-001/file-000.parquet").unlink()
    with pytest.raises(LogError, match=r"has 7 frames, and meta/info.json 10.*cut off"):
        load_log(tmp_path)


def robomimic(path, dones, groups=("obs", "next_obs")):
    with h5py.File(path, "w") as file:
        for episode, flags in dones.items():
            demo, x = file.create_group(f"data/demo_{episode}"), 100.0 * episode + np.arange(len(flags))
            demo.update({"states": np.stack([x] * 5, 1), "actions": x[:, None] / 4, "rewards": x + 1, "dones": flags})
            for ahead, group in enumerate(groups):
                demo.update({f"{group}/object": np.stack([x + ahead] * 2, 1), f"{group}/robot0_eef_pos": -x - ahead})
        file["mask/train"] = [b"demo_2"]
    return path


def test_robomimics_demonstrations_end_at_their_success(tmp_path):
    path = robomimic(tmp_path / "log.hdf5", {2: [0, 1, 1, 1], 9: [0, 0], 10: [0, 1]})
    log, now = load_log(path), [200, 201, 900, 901, 1000, 1001]
    assert log["observation"].tolist() == [[x, x, -x] for x in now]
    assert first(log, ("next", "observation")) == first(log, ("next", "reward")) == [x + 1 for x in now]
    assert first(log, ("next", "terminated")) == [0, 1, 0, 0, 0, 1]
    assert first(log, ("next", "truncated")) == [0, 0, 0, 1, 0, 0]
    whole = load_log(path, columns={"observations": "obs/robot0_eef_pos", "terminals": []})
    assert (len(whole), whole["next", "done"].sum(), whole["next", "observation"][-1].tolist()) == (8, 3, [-1002])


def test_robomimic_without_observations_has_its_states(tmp_path):
    log = load_log(robomimic(tmp_path / "log.hdf5", {0: [0, 0, 0], 1: [0, 0]}, ()))
    assert log["next", "observation"].tolist() == [[x] * 5 for x in (1, 2, 101)]


def test_robomimics_cameras_and_uneven_arrays_are_named(tmp_path):
    with h5py.File(robomimic(path := tmp_path / "log.hdf5", {0: [0, 1], 1: [0, 1]}), "a") as file:
        file["data/demo_0/obs/agentview_image"] = np.zeros((2, 4, 4, 3), np.uint8)
    with pytest.warns(UserWarning, match="obs/agentview_image"):
        assert load_log(path)["observation"].shape == (4, 3)
    with pytest.raises(LogError, match="'obs/agentview_image' has 0 rows in data/demo_1, which has 2 actions"):
        load_log(path, columns={"observations": "obs/agentview_image"})
