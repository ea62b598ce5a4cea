"""What TorchRL's own tools expect of a loss."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, RewardSum, StepCounter, TransformedEnv
from torchrl.modules import ValueOperator
from torchrl.objectives import SoftUpdate
from torchrl.trainers.algorithms import PPOTrainer, SACTrainer

import rlloss
from rlloss.modules import TanhGaussianActor
from tests.support import critics, gaussian_actor, make_batch, mlp, seeded, value_net


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_torchrls_trainer_trains_our_loss(algorithm):
    env = TransformedEnv(TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(10)), RewardSum(["reward"], ["reward_sum"]))
    actor = TanhGaussianActor(mlp(3, 2), env.action_spec)
    collector = Collector(env, actor, frames_per_batch=20, total_frames=40)
    options = {
        "collector": collector,
        "total_frames": 40,
        "frame_skip": 1,
        "optim_steps_per_batch": 2,
        "progress_bar": False,
    }
    options["replay_buffer"] = TensorDictReplayBuffer(storage=LazyTensorStorage(20), batch_size=10)
    if algorithm == "sac":
        loss = rlloss.SACLoss(actor, ValueOperator(mlp(4, 1), ["observation", "action"]), target_entropy=-1.0)
        trainer = partial(SACTrainer, target_net_updater=SoftUpdate(loss, tau=0.1))
    else:
        loss, trainer = rlloss.PPOLoss(actor, value_net()), PPOTrainer
    before = [p.clone() for p in loss.parameters()]
    trainer(loss_module=loss, optimizer=torch.optim.Adam(loss.trained_parameters()), **options).train()
    assert all((p != x).any() for p, x in zip(loss.parameters(), before, strict=True))


def test_a_call_with_keyword_tensors():
    loss, batch = rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-2.0), make_batch()
    tensors = {key if isinstance(key, str) else "_".join(key): batch[key] for key in loss.in_keys}
    expected = seeded(loss, batch)
    assert_close(seeded(partial(loss, **tensors)), tuple(expected[key] for key in loss.out_keys))


def test_keyword_vectors_of_one_size_are_not_a_batch_dimension():
    layer, x = nn.Linear(1, 1), torch.randn(4, 1)
    found = rlloss.ValueLoss(ValueOperator(layer))(observation=x, value_target=x)
    assert_close(found, (layer(x) - x).square().mean())


def test_resetting_reaches_the_trained_networks_and_their_targets_alone():
    q, behavior = critics(), gaussian_actor()
    loss = rlloss.OfflineSACLoss(gaussian_actor(), q, behavior)
    before = {p: p.clone() for p in loss.parameters()}
    loss.reset_parameters_recursive()
    assert all((p != before[p]).any() for p in loss.trained_parameters())
    assert all((p == before[p]).all() for p in behavior.parameters())
    assert_close(loss["qvalue"].estimator.critics.module.state_dict(), q.state_dict())


@pytest.mark.parametrize("masked", [False, True])
def test_a_part_with_its_own_forward_is_called(masked):
    class Doubled(rlloss.ValueLoss):
        def forward(self, batch):
            return super().forward(batch) * 2

    value, batch = value_net(), make_batch()
    if masked:
        batch["collector", "mask"] = torch.rand(2, 6) < 0.5
    assert_close(
        rlloss.Compose({"v": Doubled(value)})(batch)["loss_v"], 2 * rlloss.ValueLoss(value)(batch)["loss_value"]
    )
