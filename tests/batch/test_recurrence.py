import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import GRUModule, LSTMModule, ValueOperator

import rlloss
from rlloss.modules import GaussianActor
from tests.contract.cases.core import with_starts
from tests.support import OBS, gradients, make_batch


@pytest.fixture(scope="module", params=[LSTMModule, GRUModule])
def collected(request):
    torch.manual_seed(0)
    core, head = request.param(3, 8, in_key="observation", out_key="memory"), nn.Linear(8, 1)
    nn.init.normal_(head.weight, std=2.0)
    actor = TensorDictSequential(core, GaussianActor(head, 1, log_std=-0.7, in_keys=["memory"]))
    transforms = envs.Compose(envs.InitTracker(), envs.StepCounter(16), core.make_tensordict_primer())
    env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), transforms)
    env.set_seed(0)
    rollout = next(iter(Collector(env, actor, frames_per_batch=48, total_frames=48))).clone()
    return actor, TensorDictSequential(core, ValueOperator(nn.Linear(8, 1), ["memory"])), rollout


def replayed(rows):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(len(rows)), batch_size=16)
    buffer.extend(rows.clone())
    return buffer.sample()


PICKS = {
    "in order": lambda rows: rows,
    "joined slices": lambda rows: torch.cat([rows[4:10], rows[38:44], rows[20:26]]),
    "slices of one episode": lambda rows: torch.cat([rows[9:12], rows[2:6]]),
    "buffer rows": replayed,
    "buffer rows without a next state": lambda rows: replayed(
        rows.exclude(*[("next", f"recurrent_state{x}") for x in ("", "_h", "_c")])
    ),
    "shuffled by hand": lambda rows: rows[torch.randperm(len(rows))],
}


@pytest.mark.parametrize("pick", PICKS)
def test_an_unchanged_policy_has_a_ratio_of_one_and_each_row_its_own_target(collected, pick):
    actor, value, rollout = collected
    rollout = rlloss.GAE(value)(rollout.clone())
    rollout["expected"] = rollout["next", "reward"] + 0.99 * value(rollout["next"].clone())["state_value"]
    rows = PICKS[pick](rollout)
    found = rlloss.PPOLoss(actor, value).diagnostics(rows)
    assert_close(
        [found["objective/ratio_min"].item(), found["objective/ratio_max"].item()], [1.0, 1.0], atol=1e-4, rtol=0
    )
    assert_close(rlloss.OneStepBootstrap(value).value_estimate(rows), rows["expected"], atol=1e-4, rtol=0)


def test_the_gradient_still_runs_back_through_time(collected):
    actor, _, rollout = collected
    rows = rollout[:8].clone()
    rows["observation"].requires_grad_()
    last = rlloss.BehaviorCloningLoss(actor, reduction="none")(rows)["loss_cloning"][-1]
    assert gradients(last, [rows["observation"]])[0][0].any()


def test_recurrent_critics_outside_the_policy_have_each_seen_the_whole_sequence():
    cores, head = [LSTMModule(OBS, 8, in_key="observation", out_key="memory") for _ in range(2)], nn.Linear(8, 1)
    value = TensorDictSequential(
        rlloss.Ensemble(TensorDictSequential(core, ValueOperator(head, ["memory"])) for core in cores),
        TensorDictModule(lambda x: x.sum(-1, keepdim=True), ["state_value"], ["state_value"]),
    )
    batch = with_starts(make_batch(1, 6))
    found = rlloss.OneStepBootstrap(value, gamma=1).value_estimate(batch)
    for start in (2, 4):
        sequence = torch.cat(
            [batch["observation"][:, start : start + 1], batch["next", "observation"][:, start : start + 2]], 1
        )
        expected = (
            sum(head(core.lstm(sequence)[0][:, 1:]) for core in cores) + batch["next", "reward"][:, start : start + 2]
        )
        assert_close(found[:, start : start + 2], expected)


def test_a_shared_recurrent_trunk_runs_once_and_learns_from_both_heads(collected):
    actor, value, rollout = collected
    rows, layers, calls = rlloss.GAE(value)(rollout.clone()), next(actor[0].children()), []
    loss = rlloss.PPOLoss(actor, value)
    with layers.register_forward_pre_hook(lambda *_: calls.append("shared")):
        shared = gradients(rlloss.total(loss(rows)), list(layers.parameters()))
        with actor[0].register_forward_pre_hook(lambda *_: None):  # A hook must see each call.
            count = len(calls)
            apart = gradients(rlloss.total(loss(rows)), list(layers.parameters()))
    assert (count, len(calls)) == (1, 3)
    assert_close(shared, apart)


def test_windows_of_one_step_stay_apart_when_is_init_has_no_last_dimension():
    core = GRUModule(OBS, 8, in_key="observation", out_key="memory")
    estimator = rlloss.GAE(TensorDictSequential(core, ValueOperator(nn.Linear(8, 1), ["memory"])))
    batch = make_batch(4, 1).exclude("state_value", ("next", "state_value"))
    batch["is_init"] = torch.tensor([[True], [False], [True], [False]])
    expected = torch.cat([estimator(row[None].clone())["advantage"] for row in batch])
    assert_close(estimator(batch)["advantage"], expected)
