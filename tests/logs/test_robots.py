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
    way = "observations=observation.state,observation.environment_state"
    with pytest.raises(LogError, match=rf"observation.images.top.*--columns {way}$"):
        load_log(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 1
    assert way in capsys.readouterr().err
    assert main(["inspect", str(tmp_path), "--columns", way]) == 0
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
    with pytest.raises(LogError, match=r"obs/agentview_image.*--columns observations=obs/object,obs/robot0_eef_pos$"):
        load_log(path)
    log = load_log(path, columns={"observations": ["obs/object", "obs/robot0_eef_pos"]})
    assert log["next", "observation"].tolist() == [[x, x, -x] for x in (1, 2, 101, 102)]
    with pytest.raises(LogError, match="'obs/agentview_image' has 0 rows in data/demo_1, which has 2 actions"):
        load_log(path, columns={"observations": "obs/agentview_image"})


def rewritten(folder, change):
    for path in folder.rglob("*.parquet"):
        pyarrow.parquet.write_table(change(pyarrow.parquet.read_table(path)), path)
    return folder


def test_lerobots_episodes_may_span_files_in_any_order(tmp_path):
    expected, paths = load_log(lerobot(tmp_path)), sorted(tmp_path.rglob("*.parquet"))
    whole = pa.concat_tables(map(pyarrow.parquet.read_table, paths))
    for path, rows in zip(paths, ([0, 1, 2, 3, 6, 7], [4, 5, 8, 9]), strict=True):
        pyarrow.parquet.write_table(whole.take(rows), path)
    assert (load_log(tmp_path) == expected).all()


def test_lerobots_frames_may_have_only_the_datasets_index(tmp_path):
    expected = load_log(lerobot(tmp_path, "v2.0", features={"action": {"dtype": "float32"}}))
    assert (load_log(rewritten(tmp_path, lambda x: x.rename_columns({"frame_index": "index"}))) == expected).all()


def test_lerobots_truncation_is_no_termination(tmp_path):
    def with_truncation(table):
        return table.append_column("next.truncated", [np.array(table["next.reward"]) == 104])

    log = load_log(rewritten(lerobot(tmp_path, flags=1), with_truncation))
    assert log["observation"][log["next", "terminated"][:, 0], 0].tolist() == [2, 202]


@pytest.mark.parametrize("flags", [1, 2])
def test_lerobots_episodes_that_pile_up_at_one_length_need_a_word(flags, tmp_path, capsys):
    lerobot(tmp_path, "v2.1", (9, 3, 9, 9, 4), flags)
    for too_high in (0, 11 - flags):
        with pytest.raises(LogError, match=f"3 of 5 episodes.*--time-limit {10 - flags} .*terminals=next.done"):
            load_log(tmp_path, time_limit=too_high)
    with pytest.raises(LogError, match=f"has {10 - flags} steps, which is more than --time-limit 5"):
        load_log(tmp_path, time_limit=5)
    assert main(["inspect", str(tmp_path), "--time-limit", str(10 - flags)]) == 0
    assert "Episodes: 5, of which 2 terminate" in capsys.readouterr().out
    log = load_log(tmp_path, time_limit=10 - flags)
    assert log["observation"][log["next", "terminated"][:, 0], 0].tolist() == [103 - flags, 404 - flags]
    assert log["next", "observation"][log["next", "truncated"][:, 0], 0].tolist() == [8, 208, 308]
    assert load_log(tmp_path, columns={"terminals": "next.done"})["next", "terminated"].sum() == 5


@pytest.mark.parametrize(("mode", "successes"), [(0, [1, 201]), (1, [3, 204]), (2, [1, 201])])
def test_robosuites_demonstrations_terminate_only_in_success(mode, successes, tmp_path):
    """Mode 0 flags each success, mode 1 each last step, and mode 2 both. The third loses its success for a step."""
    rewards = dict(enumerate(map(np.array, ([0, 1, 1, 1], [0, 0, 0], [0, 1, 1, 0, 1]))))
    dones = {i: (x * (mode != 1)) | ((np.arange(len(x)) == len(x) - 1) * (mode != 0)) for i, x in rewards.items()}
    with h5py.File(robomimic(path := tmp_path / "log.hdf5", dones), "a") as file:
        for i, x in rewards.items():
            file[f"data/demo_{i}/rewards"][:], file[f"data/demo_{i}"].attrs["model_file"] = x, "<mujoco/>"
    log = load_log(path)
    assert log["observation"][log["next", "terminated"][:, 0], 0].tolist() == successes
    assert log["observation"][log["next", "truncated"][:, 0], 0].tolist() == [102]


def test_robomimics_flag_on_demonstrations_of_one_length_needs_a_word(tmp_path):
    with pytest.raises(LogError, match="'dones' ends every episode after 3 steps"):
        load_log(robomimic(tmp_path / "log.hdf5", {i: [0, 0, 1] for i in range(3)}))


def test_robomimics_copy_of_the_last_observation_is_no_step(tmp_path):
    dones = {i: np.arange(steps) == steps - 1 for i, steps in enumerate([6, 2, 6, 6])}
    with h5py.File(robomimic(path := tmp_path / "log.hdf5", dones), "a") as file:
        for demo in file["data"].values():
            for name, x in demo["obs"].items():
                demo["next_obs"][name][-1] = x[-1]
    log = load_log(path, time_limit=6)
    assert log["observation"][log["next", "terminated"][:, 0], 0].tolist() == [101]
    assert log["next", "observation"][log["next", "truncated"][:, 0], 0].tolist() == [5, 205, 305]
    assert len(log) == 17
