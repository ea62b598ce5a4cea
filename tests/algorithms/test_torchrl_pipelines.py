"""Our losses between TorchRL's own collectors, buffers, updaters and trainer."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import data, trainers
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SoftUpdate

import rlloss
from tests.support import mlp


def pendulum_sac():
    env = GymEnv("Pendulum-v1", device=torch.get_default_device())
    network = TensorDictModule(nn.Sequential(mlp(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    limits = {"low": env.action_spec.low, "high": env.action_spec.high}
    actor = ProbabilisticActor(network, ["loc", "scale"], distribution_class=TanhNormal, distribution_kwargs=limits)
    critics = rlloss.Ensemble(ValueOperator(mlp(4, 1), ["observation", "action"]) for _ in range(2))
    return env, actor, rlloss.SACLoss(actor, critics, target_entropy=-1.0)


def collector(env, actor, frames, batches=1):
    env.set_seed(0)
    return Collector(
        env, actor, frames_per_batch=frames, total_frames=frames * batches, auto_register_policy_transforms=False
    )


def cartpole_rollout(frames=80):
    logits = TensorDictModule(mlp(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    (rollout,) = collector(GymEnv("CartPole-v1", device=torch.get_default_device()), actor, frames)
    assert rollout["next", "terminated"].any()
    return actor, rollout


def test_ppo_starts_at_a_ratio_of_one_and_its_updates_lower_the_loss():
    actor, rollout = cartpole_rollout()
    value = ValueOperator(mlp(4, 1))
    loss = rlloss.PPOLoss(actor, value)
    buffer = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(80, device="auto"), sampler=data.SamplerWithoutReplacement(), batch_size=32
    )
    buffer.extend(rlloss.GAE(value)(rollout))
    before, optimizer = loss(rollout), torch.optim.Adam(loss.trained_parameters(), 3e-3)
    assert_close(before["objective/kl"], torch.tensor(0.0))
    for batch in (batch for _ in range(4) for batch in buffer):
        optimizer.zero_grad()
        rlloss.total(loss(batch)).backward()
        optimizer.step()
    after = loss(rollout)
    assert after["loss_objective"] < before["loss_objective"]
    assert after["loss_critic"] < before["loss_critic"]


def test_a_prioritized_buffer_takes_our_errors_and_gives_its_weights():
    pytest.importorskip("torchrl._torchrl", reason="TorchRL's compiled extension does not load", exc_type=ImportError)
    env, actor, loss = pendulum_sac()
    storage = data.LazyTensorStorage(16, device="auto")
    buffer = data.TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=storage, batch_size=64)
    buffer.extend(next(iter(collector(env, actor, 16))))
    rows = buffer[:].set("index", torch.arange(16))
    loss(rows)
    buffer.update_tensordict_priority(rows)
    batch = buffer.sample()
    assert_close(
        batch["priority_weight"], rows["td_error"].min() / rows["td_error"][batch["index"]], rtol=1e-4, atol=1e-5
    )


def test_slices_keep_their_multi_step_returns_and_shuffled_rows_do_not_leak():
    _, rollout = cartpole_rollout()
    rollout["next", "state_value"] = torch.zeros(80, 1)
    estimator = rlloss.LambdaReturn(None, gamma=1.0, lmbda=1.0)

    def returns(**options):
        buffer = data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(80, device="auto"), batch_size=12, **options
        )
        buffer.extend(rollout)
        batch = buffer.sample()
        return batch, estimator.value_estimate(batch)[:, 0]

    # Every reward is 1, so a return counts the steps that were joined.
    assert returns(sampler=data.SliceSampler(slice_len=4))[1].tolist() == [4, 3, 2, 1] * 3
    batch, found = returns()
    unrelated = batch["index"].diff() != 1
    assert found[:-1][unrelated].eq(1).all()


def test_the_trainer_trains_every_network_and_moves_the_targets():
    env, actor, loss = pendulum_sac()
    before = {name: p.detach().clone() for name, p in loss.named_parameters()}
    trainer = trainers.Trainer(
        collector=collector(env, actor, 16, batches=2),
        total_frames=32,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.trained_parameters()),
        progress_bar=False,
    )
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(32, device="auto"), batch_size=8)
    trainers.ReplayBufferTrainer(buffer, device=torch.get_default_device()).register(trainer)
    trainer.register_op("post_optim", trainers.TargetNetUpdaterHook(SoftUpdate(loss, tau=0.1)))
    trainer.train()
    assert [name for name, p in loss.named_parameters() if torch.equal(p, before[name])] == []
