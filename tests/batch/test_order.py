"""Order in time, where only the values show it."""

import pytest
import torch
from tensordict import pad_sequence
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl import data
from torchrl.envs.transforms import MultiStepTransform, NextStateReconstructor
from torchrl.modules import ValueOperator
from torchrl.objectives.value import GAE as TorchRLGAE

import rlloss
from tests.batch.test_cuts import end, linear, steps, stored
from tests.support import make_batch, value_net

pytestmark = pytest.mark.filterwarnings("error::UserWarning:rlloss")


def counter():
    return rlloss.LambdaReturn(ValueOperator(linear(0.0)), gamma=1, lmbda=1)


def reach(batch):
    return counter().value_estimate(batch).flatten().tolist()


def test_a_slice_across_the_end_of_the_ring_is_whole():
    sampler = data.SliceSampler(slice_len=8, traj_key=("collector", "traj_ids"))
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(10), sampler=sampler)
    for half in steps(16).set(("collector", "traj_ids"), torch.zeros(16, dtype=torch.long)).chunk(2):
        buffer.extend(half)
    assert reach(buffer.sample(8)) == [8, 7, 6, 5, 4, 3, 2, 1]


def test_an_entry_of_the_environment_named_index():
    assert reach(steps(6).set("index", torch.arange(6) * 5)) == [6, 5, 4, 3, 2, 1]


def test_a_constant_observation_proves_no_order():
    batch = steps(3).set("index", torch.tensor([5, 0, 9]))
    batch["observation"], batch["next", "observation"], batch["next", "reward"] = (
        0 * batch["observation"],
        torch.zeros(3, 1),
        torch.arange(3.0),
    )
    assert reach(batch) == [0, 1, 2]


def test_rows_from_an_ensemble_of_buffers():
    both = data.ReplayBufferEnsemble(stored(steps(800)), stored(steps(800)), batch_size=8, sample_from_all=True)
    assert reach(both.sample()) == [1] * 8


def walk(*shape):
    """States that no two rows share, and that are no whole numbers."""
    return steps(*shape).apply(lambda x: x * 0.37 + 0.011 if x.is_floating_point() and x.max() > 1 else x)


def in_one_trajectory(batch):
    return batch.set(("collector", "traj_ids"), torch.zeros(batch.shape, dtype=torch.long))


def noisy(batch):
    for key in ("observation", ("next", "observation")):
        batch[key] = batch[key] + 0.1 * torch.randn_like(batch[key])
    return batch


@pytest.mark.parametrize("mark", [lambda x: x, in_one_trajectory, lambda x: x.refine_names("time")])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_joined_rollouts_are_cut_where_they_meet(mark, unit):
    batch = mark(torch.cat([steps(3), steps(3)]))
    for key in ("observation", ("next", "observation")):
        batch[key] = batch[key] * unit
    assert reach(batch) == [3, 2, 1, 3, 2, 1]
    with pytest.raises(ValueError, match=r"previous row's next one.*row \[3\]"):
        rlloss.validate(batch, ordered=True)
    rlloss.validate(make_batch(), ordered=True)


def test_whole_numbers_chain_too():
    batch = torch.cat([steps(3), steps(3)]).apply(lambda x: x.long() if x.is_floating_point() else x)
    batch["next", "state_value"] = torch.zeros(6, 1)
    assert rlloss.LambdaReturn(None, gamma=1, lmbda=1).value_estimate(batch).flatten().tolist() == [3, 2, 1, 3, 2, 1]


def test_rounding_is_no_break():
    batch = walk(8)
    batch["observation"][3] = batch["observation"][3].nextafter(torch.ones(1) * 9)
    assert reach(batch) == [8, 7, 6, 5, 4, 3, 2, 1]


def test_unrelated_rows_without_a_mark_are_refused_in_any_call():
    estimator, batch = counter(), steps(6)[[3, 0, 5, 1]]
    estimator.value_estimate(steps(6))
    for goal in (False, True):  # An entry that never moves chains in any order.
        batch.update({"goal": torch.ones(4), ("next", "goal"): torch.ones(4)} if goal else {})
        with pytest.raises(rlloss.BatchError, match=r"'observation'.*unrelated rows.*'time'"):
            estimator.value_estimate(batch)
    assert rlloss.OneStepBootstrap(estimator.value).value_estimate(batch).flatten().tolist() == [1] * 4


def with_step_count(batch):
    return batch.update({"step_count": torch.arange(6), ("next", "step_count"): torch.arange(6) + 1})


@pytest.mark.parametrize("mark", [in_one_trajectory, with_step_count, lambda x: x.refine_names("time")])
def test_noisy_rows_in_a_marked_trajectory_are_trusted(mark):
    assert reach(mark(noisy(walk(6)))) == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("mark", [in_one_trajectory, lambda x: x.refine_names("time")])
def test_a_mark_that_survived_a_shuffle_is_not_trusted(mark):
    assert reach(mark(walk(8))[torch.tensor([4, 0, 6, 7, 2, 5, 1, 3])]) == [1, 1, 2, 1, 1, 1, 1, 1]


def test_rows_of_many_trajectories_are_not_joined_where_two_meet_by_chance():
    batch = steps(600)[[7, 150, 420, 480, 290, 11]]
    assert reach(batch.set(("collector", "traj_ids"), batch["observation"].long().flatten() // 100)) == [1] * 6


@pytest.mark.parametrize("replayed", [False, True])
def test_time_behind_the_batch_size_is_refused(replayed):
    batch = steps(4, 5)
    batch.batch_size = [4]
    with pytest.raises(rlloss.BatchError, match=r"batch_size to \[4, 5\]"):
        reach(stored(batch).sample(4) if replayed else batch)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("moved", [False, True])
def test_shuffled_n_step_rows_whose_flags_stayed_behind_are_refused(moved, index):
    transform = MultiStepTransform(3, 1.0, done_keys=["done"] if moved else None)
    batch = end(steps(12), 5)
    batch["next", "observation"][5] = -1
    rows = stored(batch, transform=transform)[torch.tensor([3, 8, 0, 5, 6])].exclude(*() if index else ["index"])
    estimator = rlloss.OneStepBootstrap(ValueOperator(linear(1.0)), gamma=1)
    if moved:
        assert estimator.value_estimate(rows).flatten().tolist() == [3, 14, 6, 1, 12]
    else:
        with pytest.raises(rlloss.BatchError, match=r"done_keys.*row \[0\]"):
            estimator.value_estimate(rows)


def test_short_n_step_rows_at_the_end_of_a_collectors_batch_are_accepted():
    rows = data.MultiStep(gamma=1.0, n_steps=3)(steps(4))[[3, 0, 2]]
    found = rlloss.OneStepBootstrap(ValueOperator(linear(1.0)), gamma=1).value_estimate(rows)
    assert found.flatten().tolist() == [1 + 4, 3 + 3, 2 + 4]


def test_n_step_rows_of_another_discount_are_refused():
    rows = data.MultiStep(gamma=0.9, n_steps=3)(steps(4))
    estimator = rlloss.OneStepBootstrap(ValueOperator(linear(0.0)), gamma=0.91)
    with pytest.raises(rlloss.BatchError, match="another discount"):
        estimator.value_estimate(rows)
    estimator.gamma = 0.9
    assert estimator.value_estimate(rows)[0].item() == pytest.approx(2.71)


def compact(batch, kind):
    """``batch`` as ``compact_obs`` leaves it, or as TorchRL's reconstructor then fills it."""
    batch = in_one_trajectory(batch).exclude(("next", "observation"))
    return batch if kind == "missing" else NextStateReconstructor()(batch)


@pytest.mark.parametrize("kind", ["missing", "nan"])
def test_a_row_without_a_successor_does_not_count_and_the_one_before_bootstraps_from_it(kind):
    batch = compact(end(steps(7), 2, "truncated"), kind)
    gae = rlloss.GAE(value := ValueOperator(linear(1.0)), gamma=1, lmbda=1)
    for _ in range(2):  # The first call's mask costs the second no row.
        known = gae(batch)["shifted_valid"]
        assert known.tolist() == [1, 1, 0, 1, 1, 1, 0]
        assert batch["value_target"][known].flatten().tolist() == [2 + 2, 1 + 2, 3 + 6, 2 + 6, 1 + 6]
        assert not batch["advantage"][~known].any()
    loss = rlloss.ValueLoss(value, rlloss.OneStepBootstrap(value, gamma=1))
    assert loss(batch.exclude("shifted_valid"))["loss_value"] == (1 + 1) ** 2


def test_the_following_rows_serve_as_they_do_in_torchrl():
    value, batch = value_net(), make_batch(2, 7).refine_names(None, "time")
    batch["next", "truncated"] = torch.zeros_like(batch["next", "done"])
    batch["next", "done"] = batch["next", "terminated"]
    bare = batch.exclude(("next", "observation"), "state_value", ("next", "state_value"))
    expected = TorchRLGAE(gamma=0.99, lmbda=0.95, value_network=value, shifted=True)(bare.clone())
    assert_close(rlloss.GAE(value)(bare)["advantage"], expected["advantage"])


@pytest.mark.parametrize(
    "batch", [steps(6), stored(steps(99))[torch.tensor([5, 50, 20])]], ids=["unmarked", "replayed"]
)
def test_missing_next_observations_in_doubtful_order_are_refused(batch):
    with pytest.raises(rlloss.BatchError, match=r"no \('next', 'observation'\)"):
        rlloss.OneStepBootstrap(ValueOperator(linear(1.0))).value_estimate(batch.exclude(("next", "observation")))


def test_an_input_at_the_root_alone_is_the_rows_own_or_refused():
    value = TensorDictModule(lambda observation, goal: observation + goal, ["observation", "goal"], ["state_value"])
    estimator, batch = rlloss.OneStepBootstrap(value, gamma=1), end(steps(4), 1, "truncated")
    batch["goal"] = torch.tensor([[10.0], [10], [20], [20]])
    assert estimator.value_estimate(batch).flatten().tolist() == [12, 13, 24, 25]
    batch["goal"][3] = 30
    assert estimator.value_estimate(batch[[3, 2, 1, 0]]).flatten().tolist() == [35, 24, 13, 12]
    with pytest.raises(rlloss.BatchError, match=r"'goal' changes.*row \[2\]"):
        estimator.value_estimate(batch)


def test_an_action_mask_at_the_root_alone_is_followed_or_refused():
    q = TensorDictModule(lambda x: x * torch.tensor([1.0, 2.0]), ["observation"], ["action_value"])
    estimator, batch = rlloss.DoubleQ(None, q, gamma=1), steps(3).set("action_mask", torch.tensor([[True, False]] * 3))
    assert estimator.value_estimate(batch).flatten().tolist() == [2, 3, 4]
    batch["action_mask"][1] = True
    with pytest.raises(rlloss.BatchError, match="'action_mask' changes"):
        estimator.value_estimate(batch[[2, 1, 0]])


def counted(batch):
    count = torch.arange(len(batch))
    return in_one_trajectory(batch).update({"step_count": count, ("next", "step_count"): count + 1})


@pytest.mark.parametrize("rows", [[0, 2, 4, 5, 7], [7, 2, 4, 5, 0]])
def test_a_step_count_outweighs_a_mark(rows):
    assert reach(counted(steps(8))[torch.tensor(rows)]) == [1, 1, 2, 1, 1]


def test_a_few_noisy_rows_are_no_cuts_if_another_entry_chains_and_a_new_goal_is():
    batch = counted(steps(10))
    batch["observation"][[2, 5, 7]] += 0.3
    assert reach(batch) == list(range(10, 0, -1))
    batch = walk(10).update({"unread": torch.rand(10), ("next", "unread"): torch.zeros(10)})
    batch["next", "unread"][:-1] = batch["unread"][1:] + (torch.arange(9) == 4)
    assert reach(batch) == list(range(10, 0, -1))
    batch["goal"] = batch["next", "goal"] = (torch.arange(10) > 5).float()
    assert reach(batch) == list(range(10, 0, -1))  # Nothing reads it, as with noise that is held for some steps.
    value = TensorDictModule(lambda goal: 0 * goal, ["goal"], ["state_value"])
    returns = rlloss.LambdaReturn(value, gamma=1, lmbda=1).value_estimate(batch)
    assert returns.flatten().tolist() == [6, 5, 4, 3, 2, 1, 4, 3, 2, 1]


def test_rows_that_go_back_and_forth_between_two_trajectories_are_not_joined():
    batch = steps(200)[[7, 30, 50, 120, 180, 150, 11, 90]]
    assert reach(batch.set(("collector", "traj_ids"), batch["observation"].long().flatten() // 100)) == [1] * 8


def test_time_in_an_unnamed_first_dimension_is_refused():
    batch = steps(3, 5).set(("collector", "traj_ids"), torch.arange(3)[:, None].expand(3, 5)).transpose(0, 1)
    with pytest.raises(rlloss.BatchError, match="Name that dimension 'time'"):
        reach(batch)


def test_replayed_rows_of_one_trajectory_show_that_a_root_input_changes():
    value = TensorDictModule(lambda observation, speed: speed, ["observation", "speed"], ["state_value"])
    batch = stored(in_one_trajectory(steps(50)).set("speed", torch.rand(50, 1)))[torch.tensor([5, 40, 20])]
    with pytest.raises(rlloss.BatchError, match="'speed' changes"):
        rlloss.OneStepBootstrap(value).value_estimate(batch)


def test_a_step_count_shows_that_rows_without_next_observations_are_shuffled():
    batch = counted(steps(6)).exclude(("next", "observation"), ("next", "step_count"))[[3, 0, 5, 1, 4, 2]]
    with pytest.raises(rlloss.BatchError, match="Most rows have no"):
        reach(batch)


def test_the_masks_of_pad_sequence_are_refused_until_they_are_named():
    batch = pad_sequence([make_batch(2).select("observation"), make_batch(4).select("observation")], return_mask=True)
    loss = rlloss.ValueLoss(TensorDictModule(lambda x: x[..., :1] != 0, ["observation"], ["state_value"]))
    batch["value_target"] = torch.zeros(2, 4)
    with pytest.raises(rlloss.BatchError, match=r"loss_mask_key = \('masks', 'observation'\)"):
        loss(batch)
    loss.loss_mask_key = ("masks", "observation")
    assert loss(batch)["loss_value"] == 1
