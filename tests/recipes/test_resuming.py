"""A resumed run has lost nothing, and is listed as what it is."""

import copy
import shutil
import sys
from unittest.mock import MagicMock

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictPrioritizedReplayBuffer

import rlloss
from rlloss.cli import main
from rlloss.training import NStepRows, Run, checkpoints, group_runs, score_table
from rlloss.training.files import read_json, read_tensors, write_tensors
from tests.compatibility.runs import TINY_RUNS, tiny_run

pytestmark = pytest.mark.slow

FLAGS = {"dqn": "--prioritized", "offline-sac": "--candidates 2 --filter-updates 10"}


class Killed(BaseException):
    pass


def resume(recipe, folder, flags=""):
    return main(f"train {recipe} --resume --out {folder} {flags}".split())


def priorities(buffer):
    return [buffer.sampler.state_dict()["_sum_tree"][i] for i in range(len(buffer))], float(
        buffer.sampler.default_priority
    )


def live_state(run):
    """Read from the objects themselves, and not as a checkpoint does."""
    state = {"frames": run.frames, "calls": {name: x.calls for name, x in run._updates.items() if x.calls}}
    for name, x in run._components.items():
        if isinstance(x, ReplayBuffer):
            state[name] = x.storage[:].exclude("index").to_dict() if len(x) else {}
            if isinstance(x, TensorDictPrioritizedReplayBuffer):
                state["priorities"] = priorities(x)
        elif isinstance(x, torch.optim.Optimizer):
            state[name] = x.state_dict()["state"], [float(group.get("lr", 0)) for group in x.param_groups]
        elif not isinstance(x, dict):
            state[name] = x.state_dict()
    return copy.deepcopy(state)


def kill_after(monkeypatch, frames):
    """Checkpoints once at ``frames``, and kills the run a turn later. Returns the states then and at a resume."""
    steps, states = Run.steps, []

    def watched(run, *args, **options):
        if run.config.resume and len(states) == 1:
            states.append(live_state(run))
        for now in steps(run, *args, **options):
            yield now
            if states and not run.config.resume:
                raise Killed
            if now >= frames and not states:
                run.checkpoint()
                states.append(live_state(run))

    monkeypatch.setattr(Run, "steps", watched)
    return states


@pytest.mark.parametrize(
    "recipe", [x if x in ("td3", "dqn") else pytest.param(x, marks=pytest.mark.slow) for x in TINY_RUNS if x != "grpo"]
)
def test_a_killed_run_resumes_with_all_that_it_had_at_its_checkpoint(recipe, tmp_path, monkeypatch):
    offline = recipe in ("iql", "offline-sac")
    states = kill_after(monkeypatch, {"iql": 5, "offline-sac": 45}.get(recipe, 80))
    flags = [*FLAGS.get(recipe, "").split(), *([] if offline else ["--frames", "120"])]
    with pytest.raises(Killed):
        main([*tiny_run(recipe, tmp_path / "run"), *flags])
    assert resume(recipe, tmp_path / "run") == 0
    before, after = states
    assert any(isinstance(x, tuple) and x[0] for x in before.values())  # An optimiser has stepped.
    if recipe == "dqn":
        assert len(set(before["priorities"][0])) > 10
    assert_close(after, before, rtol=0, atol=0)


def test_priorities_follow_their_rows_in_a_buffer_that_has_wrapped():
    def make():
        return TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=0.5, eps=0.0, storage=LazyTensorStorage(5))

    buffer, restored = make(), make()
    for number in torch.arange(1.0, 8).split(1):
        buffer.update_priority(buffer.extend(TensorDict(number=number, batch_size=[1])), number)
    checkpoints.restore(restored, checkpoints.state_of(buffer))
    assert restored[:]["number"].tolist() == [3, 4, 5, 6, 7]
    assert priorities(restored) == ([3, 4, 5, 6, 7], 7)
    batch = restored.sample(50)
    assert_close(batch["priority_weight"], (3 / batch["number"]).sqrt())


def test_waiting_n_step_rows_end_where_the_run_stopped():
    def rollout(first):
        now, never = torch.arange(first, first + 4.0).reshape(1, 4, 1), torch.zeros(1, 4, 1, dtype=torch.bool)
        after = {"observation": now + 1, "reward": torch.ones(1, 4, 1), "done": never, "terminated": never}
        return TensorDict(observation=now, next=after, batch_size=[1, 4])

    stopped, resumed = NStepRows(3, 0.5), NStepRows(3, 0.5)
    rows = [stopped(rollout(0))]
    resumed.load_state_dict(stopped.state_dict())
    rows = torch.cat([*rows, resumed(rollout(100)), resumed(rollout(104))], 1)[0]
    assert rows["observation"].flatten().tolist() == [0, 1, 2, 3, 100, 101, 102, 103, 104]
    assert rows["next", "observation"].flatten().tolist() == [3, 4, 4, 4, 103, 104, 105, 106, 107]
    assert rows["next", "reward"].flatten().tolist() == [1.75, 1.75, 1.5, 1, *[1.75] * 5]
    assert not rows["next", "terminated"].any()


def test_a_resumed_dqn_stores_as_many_rows_as_one_that_never_stopped(tmp_path):
    assert main(tiny_run("dqn", tmp_path)) == resume("dqn", tmp_path, "--frames 120") == 0
    assert read_tensors(tmp_path / "checkpoint.pt")["ranks"][0]["buffer"]["batch_size"] == [120 - 2 * 2]


@pytest.mark.parametrize("counted", [True, False], ids=["with counts", "without"])
@pytest.mark.parametrize(
    ("recipe", "flags", "made", "period"),
    [
        ("td3", "--frames 40", 5, 2),
        pytest.param("crossq", "--frames 40", 5, 3, marks=pytest.mark.slow),
        pytest.param("dreamer-v3", "--frames 60 --slow-every 3", 4, 3, marks=pytest.mark.slow),
    ],
)
def test_what_moves_now_and_then_resumes_in_phase(recipe, flags, made, period, counted, tmp_path, monkeypatch):
    assert main([*tiny_run(recipe, tmp_path), *flags.split()]) == 0
    if not counted:
        stored = read_tensors(tmp_path / "checkpoint.pt")
        write_tensors(tmp_path / "checkpoint.pt", {name: x for name, x in stored.items() if name != "updates"})
    moved, call = [], rlloss.Update._call

    def delayed(loss):
        part = loss["critic"].slow if recipe == "dreamer-v3" else loss["actor"].actor
        return torch.cat([x.flatten() for x in part.state_dict().values()])

    def noting(update, batch):
        before, out = delayed(update.loss), call(update, batch)
        moved.append(not torch.equal(before, delayed(update.loss)))
        return out

    monkeypatch.setattr(rlloss.Update, "_call", noting)
    assert resume(recipe, tmp_path, "--frames 120") == 0
    assert len(moved) > period
    assert moved == [number % period == 0 for number in range(made, made + len(moved))]


def test_weights_and_biases_goes_on_with_its_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.setattr("torchrl.record.loggers.wandb._has_wandb", True)
    for name in "ab":
        assert main([*tiny_run("ppo", tmp_path / name), "--logger", "wandb"]) == 0
    assert resume("ppo", tmp_path / "a", "--frames 80") == 0
    first, other, again = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == again["id"] != other["id"]
    assert again["resume"] == "allow"


@pytest.mark.parametrize("seeds", ["0 1", "1"])
def test_a_seed_that_had_not_started_takes_the_others_settings(seeds, tmp_path):
    assert main([*tiny_run("ppo", tmp_path), "--lr", "0.01", "--seeds", "0"]) == 0
    assert resume("ppo", tmp_path, f"--seeds {seeds}") == 0
    a, b = (read_json(tmp_path / f"seed{seed}/config.json")["config"] for seed in (0, 1))
    assert {name for name in a if a[name] != b[name]} - {"resume"} == {"seed", "out"}


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("ppo", "--set entropy=0.5"),
        ("ppo", "--frames 40"),
        ("ppo", "--frames 70"),
        ("sac", "--frames 40"),
        ("iql", "--frames 5"),
    ],
)
def test_a_finished_run_takes_no_settings_that_it_does_not_train_with(recipe, flags, tmp_path, capsys):
    run = tmp_path / "run"
    assert main(tiny_run(recipe, run)) == 0
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    assert resume(recipe, run, flags) == 1
    assert "--frames" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before
    assert resume(recipe, run, "--eval-episodes 2") == 0
    assert read_json(run / "summary.json")["eval_episodes"] == 2


def finished(folder):
    return [line.split("|")[2].strip() for line in score_table(group_runs([folder])).splitlines()[2:]]


def test_an_extension_that_was_killed_before_a_checkpoint_is_unfinished(tmp_path, monkeypatch):
    assert main(tiny_run("ppo", tmp_path)) == 0
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Run, "anneal", MagicMock(side_effect=Killed))
        resume("ppo", tmp_path, "--frames 1000")
    assert finished(tmp_path) == ["0 of 1"]
    assert resume("ppo", tmp_path, "--frames 60") == 0
    assert finished(tmp_path) == ["1 of 1"]


def test_a_copy_or_an_exact_repeat_is_no_second_seed(tmp_path):
    for name, seed in {"first": "0", "repeat": "0", "second": "1"}.items():
        assert main([*tiny_run("ppo", tmp_path / name), "--seed", seed]) == 0
    for name in ("copy", "an earlier copy"):
        shutil.copytree(tmp_path / "second", tmp_path / name)
    (tmp_path / "an earlier copy/summary.json").unlink()
    assert finished(tmp_path) == ["2 of 2"]
