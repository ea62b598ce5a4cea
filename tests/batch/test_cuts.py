"""Where a recursion over time stops. With gamma = lambda = 1 and rewards of 1, a target counts the rows it reaches."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.data import LazyTensorStorage, MultiStep, SliceSampler, TensorDictReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import ValueOperator

import rlloss
from rlloss.functional import discounted_scan


def linear(weight):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def double_q(weight=0.0, **options):
    actor = TensorDictModule(linear(weight), ["observation"], ["action"])
    return rlloss.ClippedDoubleQ(actor, ValueOperator(linear(1.0), ["action"]), **options)


# Each values a state at `weight` times its observation.
MULTI_STEP = {
    "LambdaReturn": lambda weight=0.0, **options: rlloss.LambdaReturn(ValueOperator(linear(weight)), **options),
    "GAE": lambda weight=0.0, **options: rlloss.GAE(ValueOperator(linear(weight)), **options),
    "ClippedDoubleQ": double_q,
}


@pytest.fixture(params=MULTI_STEP)
def make(request):
    return MULTI_STEP[request.param]


@pytest.fixture
def reach(make):
    return lambda batch: make(gamma=1, lmbda=1).value_estimate(batch).squeeze(-1).tolist()


def steps(*shape):
    state = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(*shape, 1)
    flags = {name: torch.zeros(*shape, 1, dtype=torch.bool) for name in ("done", "terminated", "truncated")}
    following = {"observation": state + 1, "reward": torch.ones_like(state), **flags}
    return TensorDict({"observation": state, "next": following}, shape)


def end(batch, row, kind="terminated"):
    batch["next", kind][row] = batch["next", "done"][row] = True
    return batch


def stored(batch, **options):
    storage = LazyTensorStorage(batch.numel(), ndim=options.pop("ndim", 1))
    buffer = TensorDictReplayBuffer(storage=storage, **options)
    buffer.extend(batch.clone())
    return buffer


def strangers(batch, row=2):
    """The batch, with an observation that does not continue the previous row."""
    batch["observation"][row] += 0.5
    return batch


CUTS = {
    "is_init": lambda batch: batch.set("is_init", torch.tensor([1, 0, 1, 0, 0]).bool()),
    "traj_ids": lambda batch: batch.set(("collector", "traj_ids"), torch.tensor([7, 7, 3, 3, 3])),
    "index": lambda batch: strangers(batch).set("index", torch.tensor([8, 9, 0, 1, 2])),
    "float64 index": lambda batch: strangers(batch).set("index", torch.tensor([8, 9, 0, 1, 2]).double()),
    "done": lambda batch: end(batch, 1, "truncated"),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_bootstraps_like_a_truncation(make, reach, cut):
    batch = CUTS[cut](steps(5))
    assert reach(batch) == [2, 1, 3, 2, 1]
    assert make(1.0, gamma=1, lmbda=1).value_estimate(batch).flatten().tolist() == [4, 3, 8, 7, 6]


def test_a_masked_row_cuts(reach):
    assert reach(steps(5).set(("collector", "mask"), torch.tensor([1, 1, 0, 1, 1]))) == [2, 1, 0, 2, 1]


def test_a_non_episodic_return_crosses_ends_and_keeps_the_other_cuts():
    batch = strangers(end(steps(7), 1), 6)
    batch["is_init"] = torch.tensor([1, 0, 1, 0, 1, 0, 0]).bool()
    batch["collector", "traj_ids"] = batch["is_init"].cumsum(0)
    batch["index"] = torch.tensor([0, 1, 2, 3, 4, 5, 9])
    estimator = MULTI_STEP["GAE"](gamma=1, lmbda=1, episodic=False)
    assert estimator.value_estimate(batch).flatten().tolist() == [4, 3, 2, 1, 2, 1, 1]


def test_independent_replay_rows_share_no_reward(reach):
    batch = stored(steps(6)).sample(60)
    index = batch["index"].tolist()
    expected = [1] * 60
    for t in reversed(range(59)):
        expected[t] += expected[t + 1] * (index[t + 1] == index[t] + 1)

    assert (batch["index"].diff() == 0).any()
    assert reach(batch) == expected


@pytest.mark.parametrize("ndim", [1, 2])
def test_slices_keep_their_multi_step_targets(reach, ndim):
    rollout = steps(3, 10).set(("collector", "traj_ids"), torch.arange(3)[:, None].expand(3, 10))
    sampler = SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"))
    batch = stored(rollout.flatten() if ndim == 1 else rollout, sampler=sampler, ndim=ndim).sample(12)

    assert reach(batch.reshape(-1)) == [4, 3, 2, 1] * 3
    assert reach(batch.reshape(3, 4)) == [[4, 3, 2, 1]] * 3


def test_trajectories_stored_whole_keep_their_multi_step_targets(reach):
    batch = stored(steps(2, 3)).sample(5)
    assert reach(batch) == [[3, 2, 1]] * 5


def test_a_flattened_whole_trajectory_is_told_from_a_row_drawn_twice(reach):
    assert reach(steps(3).set("index", torch.tensor([4, 4, 4]))) == [3, 2, 1]
    assert reach(steps(3)[[1, 1, 1]].set("index", torch.tensor([4, 4, 4]))) == [1, 1, 1]


def test_a_float32_index_is_refused(reach):
    with pytest.raises(TypeError, match=r"'index' holds torch.float32.*set_keys"):
        reach(steps(3).set("index", torch.arange(3.0)))


# Three steps of reward 1 at gamma = 0.5, then V = observation. The fourth row terminates; the sixth ends the batch.
N_STEP_TARGETS = [1.75 + 3 / 8, 1.75, 1.5, 1, 1.5 + 6 / 4, 1 + 6 / 2]


@pytest.mark.parametrize("lmbda", [0.0, 0.9])
def test_n_step_rows_discount_by_their_length_and_do_not_bootstrap_from_a_terminal_state(make, lmbda):
    batch = MultiStep(gamma=0.5, n_steps=3)(end(steps(6), 3))
    assert make(1.0, gamma=0.5, lmbda=lmbda).value_estimate(batch).flatten().tolist() == N_STEP_TARGETS
    rlloss.validate(batch)


def test_a_shuffled_n_step_row_never_takes_a_strangers_termination():
    batch = MultiStep(gamma=0.5, n_steps=3)(end(steps(6), 3))[[0, 5, 3]]
    found = rlloss.OneStepBootstrap(ValueOperator(linear(1.0)), gamma=0.5).value_estimate(batch)
    assert found.flatten().tolist() == [N_STEP_TARGETS[row] for row in (0, 5, 3)]


def test_n_step_rows_that_carry_their_own_termination_survive_a_replay_buffer():
    transform = MultiStepTransform(n_steps=3, gamma=0.5, done_keys=["done"])
    batch = stored(end(steps(7), 3), transform=transform).sample(20)

    found = rlloss.OneStepBootstrap(ValueOperator(linear(1.0)), gamma=0.5).value_estimate(batch)

    assert found.flatten().tolist() == [N_STEP_TARGETS[row] for row in batch["index"]]
    rlloss.validate(batch)


def test_integer_flags_do_not_turn_into_negative_discounts(make):
    batch = steps(2).set(("next", "observation"), torch.ones(2, 1)).exclude(("next", "done"))
    batch["next"].update({"reward": torch.zeros(2), "terminated": torch.tensor([0, 1])})
    assert make(1.0, gamma=1, lmbda=0).value_estimate(batch).flatten().tolist() == [1, 0]


def test_termination_wins_over_truncation(make):
    batch = end(end(steps(1), 0), 0, "truncated")
    assert make(1.0, gamma=1, lmbda=1).value_estimate(batch).item() == 1


def test_done_can_be_named_as_terminated(make):
    batch = end(steps(3), 1).exclude(("next", "terminated"), ("next", "truncated"))
    estimator = make(1.0, gamma=1, lmbda=1, keys={"terminated": "done"})
    assert estimator.value_estimate(batch).flatten().tolist() == [2, 1, 4]


@pytest.mark.parametrize("name", ["gamma", "lmbda"])
@pytest.mark.parametrize("value", [-0.1, 1.01, float("nan")])
def test_coefficients_outside_the_unit_interval_are_refused(make, name, value):
    with pytest.raises(ValueError, match=rf"{name} must be .* in \[0, 1\]"):
        make(**{name: value})


def test_gamma_zero_gives_the_reward(make):
    assert make(1.0, gamma=0, lmbda=1).value_estimate(steps(3)).flatten().tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_long_return_keeps_its_precision(make, dtype):
    batch = steps(1000).apply(lambda x: x.to(dtype) if x.is_floating_point() else x)

    first = make(gamma=0.999, lmbda=1).to(dtype).value_estimate(batch)[0]

    assert first.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert first.item() == pytest.approx((1 - 0.999**1000) / 0.001, rel=1e-12 if dtype == torch.float64 else 1e-4)


class Work(TorchDispatchMode):
    """Counts the elements that all operations produce."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.elements += sum(x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor))
        return out


def test_a_million_uneven_steps_with_their_own_discounts_take_linear_work(make):
    discounted_scan(torch.ones(1), 1.0, time_dim=0)
    work = []
    for length in (1000, 1_000_000):
        # One episode takes half the rows, and every other row is an episode of its own.
        batch = end(steps(length), slice(length // 2, None)).set(("next", "alive"), torch.full((length,), 0.5))
        with Work() as counted:
            found = make(gamma=1, lmbda=1, keys={"continuation": "alive"})(batch)["value_target"]
        work.append(counted.elements / length)
        assert found[[0, length // 2 - 1, -1], 0].tolist() == pytest.approx([2, 1.5, 1])

    assert work[1] <= work[0]
