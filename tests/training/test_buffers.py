import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from rlloss.cli import main
from rlloss.training import checkpoints
from rlloss.training.buffers import PictureBuffer
from rlloss.training.files import read_tensors
from rlloss.training.run import Run
from tests.compatibility.runs import tiny_run


def make_buffer():
    sampler = SliceSampler(slice_len=3, traj_key="stream")
    return PictureBuffer(storage=LazyTensorStorage(3 * 12, ndim=2), sampler=sampler, batch_size=600)


def test_each_picture_is_stored_once_and_comes_back_across_ends_wraps_and_a_checkpoint(monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE", 15)
    pictures, is_init = torch.randn(3, 31, 2), torch.rand(3, 31, 1) < 0.2
    following = torch.where(is_init[:, 1:], torch.randn(3, 30, 2), pictures[:, 1:])
    entries = {"pixels": pictures[:, :-1], "is_init": is_init[:, :-1], "expected": following}
    rows = TensorDict({**entries, "stream": torch.zeros(3, 30).long(), "next": {"pixels": following}}, [3, 30])
    buffer = make_buffer()
    for number, rollout in enumerate(rows.split(5, 1)):
        if number == 4:
            state, buffer = checkpoints.state_of(buffer), make_buffer()
            assert_close(state["rows"]["next"]["pixels"], following[:, 8:20].transpose(0, 1))
            checkpoints.restore(buffer, state)
        buffer.extend(rollout)
        batch = buffer.sample()
        assert_close(batch["next", "pixels"], batch["expected"])
    assert ("next", "pixels") not in buffer.storage[:].keys(True)
    assert len(buffer._apart) == is_init[:, 19:30].sum() + 3


@pytest.mark.parametrize("recipe", ["sac", "svg1", "dreamer-v3"])
def test_a_buffer_is_sized_to_the_run_and_a_resume_loses_no_row(recipe, tmp_path, monkeypatch):
    sizes, track = [], Run.track
    monkeypatch.setattr(Run, "track", lambda run, **x: sizes.append(x["buffer"].storage.max_size) or track(run, **x))
    assert main(tiny_run(recipe, tmp_path)) == 0
    assert main(f"train {recipe} --resume --out {tmp_path} --frames 80".split()) == 0
    assert sizes == [60, 80]
    assert torch.Size(read_tensors(tmp_path / "checkpoint.pt")["ranks"][0]["buffer"]["batch_size"]).numel() == 80


def test_a_full_buffer_whose_size_is_no_multiple_of_the_environments_is_restored_whole():
    buffer, restored = (TensorDictReplayBuffer(storage=LazyTensorStorage(10, ndim=2)) for _ in range(2))
    for rollout in TensorDict(x=torch.arange(18).reshape(3, 6), batch_size=[3, 6]).split(2, 1):
        buffer.extend(rollout)
    checkpoints.restore(restored, checkpoints.state_of(buffer))
    assert_close(restored.storage[:]["x"], buffer.storage[:]["x"].sort(0).values)
