"""Batches whose entries contradict each other, made with TorchRL's own parts."""

import pytest
import torch
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential
from torch import distributions as D
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, ObservationNorm, set_exploration_type
from torchrl.modules import (
    MaskedCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    TanhNormal,
    TransformerModule,
    TruncatedNormal,
    ValueOperator,
)

import rlloss
from tests.batch.test_cuts import steps
from tests.support import (
    ACT,
    OBS,
    action_spec,
    critics,
    deterministic_actor,
    discrete_actor,
    gaussian_actor,
    make_batch,
    mlp,
    value_net,
)

IDS, NEXT = ("collector", "traj_ids"), ("next", "observation")


def walks(*shape):
    batch = make_batch(*shape)
    for flag in ("done", "terminated", "truncated"):
        batch["next", flag] = torch.zeros_like(batch["next", flag])
    batch[NEXT] = torch.cat([batch["observation"][:, 1:], batch[NEXT][:, -1:]], 1)
    return batch.set(IDS, torch.arange(shape[0])[:, None].expand(shape))


def test_environments_that_take_turns_are_refused():
    with pytest.raises(rlloss.BatchError, match="take turns"):
        rlloss.GAE(value_net())(walks(3, 6).transpose(0, 1).reshape(-1))


def test_shuffled_rows_are_still_single_steps():
    value, rows = value_net(), walks(3, 6).reshape(-1)[torch.randperm(18)]
    rows = rows[(rows[IDS] != rows[IDS].roll(1))]
    following = value(rows["next"].copy())["state_value"]
    assert_close(rlloss.GAE(value)(rows)["value_target"], rows["next", "reward"] + 0.99 * following)


@pytest.mark.parametrize("key", ["observation", NEXT])
def test_a_normaliser_that_misses_one_of_the_two_observations_is_refused(key):
    batch = ObservationNorm(loc=1.0, scale=3.0, in_keys=[key])(walks(2, 8))
    with pytest.raises(rlloss.BatchError, match="another scale"):
        rlloss.GAE(value_net())(batch)


@pytest.mark.parametrize(
    "change", [lambda x: x + 0.5 * torch.randn_like(x), lambda x: 1.02 * x + 0.01, lambda x: x * torch.rand(2, 8, 1)]
)
def test_noise_and_a_normaliser_that_has_moved_a_little_are_accepted(change):
    batch = walks(2, 8)
    batch[NEXT] = change(batch[NEXT])
    found = rlloss.GAE(None, gamma=1.0, lmbda=1.0)(batch.copy())["value_target"][:, 0]
    errors = batch["next", "reward"] + batch["next", "state_value"] - batch["state_value"]
    assert_close(found, batch["state_value"][:, 0] + errors.sum(1))


def test_a_made_up_ramp_is_accepted():
    batch = steps(12).refine_names("time")
    batch[NEXT] = 2 * batch["observation"] + 100
    batch["state_value"], batch["next", "state_value"] = torch.zeros(2, 12, 1)
    assert rlloss.GAE(None, gamma=1.0, lmbda=1.0)(batch)["advantage"][0] == 12


def squashed(loc, scale):
    return D.Independent(D.TransformedDistribution(D.Normal(loc, scale), [D.TanhTransform()]), 1)


BOUNDED = [
    lambda: gaussian_actor(TanhNormal),
    lambda: gaussian_actor(TruncatedNormal),
    lambda: gaussian_actor(squashed),
    lambda: rlloss.modules.TanhGaussianActor(mlp(OBS, 2 * ACT), action_spec()),
]


@pytest.mark.parametrize("make", BOUNDED)
def test_an_action_beyond_the_policys_bounds_is_refused_unless_by_rounding_or_masked(make):
    loss, batch = rlloss.PPOLoss(make(), value_net()), make_batch(4)
    batch["action"][2, 0] = 1.0
    on_the_bound = loss(batch.copy())["loss_objective"]
    batch["action"][2, 0] = 1.001
    assert_close(loss(batch.copy())["loss_objective"], on_the_bound)
    batch["action"][2, 0] = 1.5
    with pytest.raises(rlloss.BatchError, match=r"outside the bounds.*row \[2\]"):
        loss(batch.copy())
    batch["collector", "mask"] = torch.arange(4) != 2
    assert_close(loss(batch.copy())["loss_objective"], loss(batch[[0, 1, 3]])["loss_objective"])


def test_a_collectors_random_frames_have_no_ratio():
    network = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(network, ["logits"], distribution_class=D.Categorical, return_log_prob=True)
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    options = {"total_frames": 8, "init_random_frames": 4, "auto_register_policy_transforms": False}
    random, chosen = (x.clone() for x in Collector(env, actor, frames_per_batch=4, **options))
    term = rlloss.ClippedSurrogateLoss(actor, normalize_advantage=False)
    with pytest.raises(rlloss.BatchError, match="init_random_frames"):
        term(random.set("advantage", torch.ones(4, 1)))
    assert_close(rlloss.total(term(chosen.set("advantage", torch.ones(4, 1)))), torch.tensor(-1.0))


def test_a_single_legal_action_under_zero_logits_is_accepted():
    network = TensorDictModule(lambda x: torch.zeros(4, 2), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    actor = ProbabilisticActor(network, keys, distribution_class=MaskedCategorical, return_log_prob=True)
    batch = actor(make_batch(4).set("action_mask", torch.tensor([True, False]).expand(4, 2)))
    term = rlloss.ClippedSurrogateLoss(actor, normalize_advantage=False)
    assert_close(rlloss.total(term(batch)), -batch["advantage"].mean())


def test_a_new_name_for_the_reward_does_not_replace_a_costs():
    actor = gaussian_actor()
    cost = rlloss.ClippedDoubleQ(actor, rlloss.Target(costs := critics()), aggregate="max", keys={"reward": "cost"})
    loss = rlloss.Compose(
        {"sac": rlloss.SACLoss(actor, critics(), target_entropy=-2), "c": rlloss.QValueLoss(costs, cost)}
    )
    with pytest.raises(ValueError, match="set_keys on the part"):
        loss.set_keys(reward="task")
    loss["sac"].set_keys(reward="task")
    assert {("next", "task"), ("next", "cost")} <= set(loss.in_keys)


def test_a_mask_beside_renamed_actions_is_not_passed_over():
    q = TensorDictModule(nn.Linear(OBS, 2), ["observation"], [("red", "action_value")])
    loss = rlloss.DQNLoss(q, keys={name: ("red", name) for name in ("action", "action_value")})
    batch, mask = make_batch(4), torch.tensor([True, False]).expand(4, 2)
    batch.update({("red", "action"): torch.zeros(4).long(), ("red", "action_mask"): mask})
    batch["next", "red", "action_mask"] = mask
    with pytest.raises(rlloss.BatchError, match="beside its actions"):
        loss(batch)
    loss.set_keys(action_mask=("red", "action_mask"))
    now, after = (q.module(x["observation"])[:, :1] for x in (batch, batch["next"]))
    error = now - batch["next", "reward"] - 0.99 * ~batch["next", "terminated"] * after
    loss(batch)
    assert_close(batch["td_error"], error.abs()[:, 0])


def test_a_mask_of_the_rows_that_go_on_is_no_terminated_flag():
    batch = walks(2, 10)
    batch["next", "terminated"] = ~batch["next", "terminated"]
    with pytest.raises(rlloss.BatchError, match="Invert it"):
        rlloss.GAE(value_net())(batch)
    batch["next", "done"] = batch["next", "terminated"]
    assert_close(rlloss.GAE(value_net())(batch)["value_target"], batch["next", "reward"])


@pytest.mark.parametrize("distribution", [D.Categorical, OneHotCategorical])
def test_actions_that_exploration_replaced_have_no_ratio_and_overwritten_logits_do_no_harm(distribution):
    actor = discrete_actor(distribution)
    actor.module[0].module[-1].bias.data += torch.arange(4)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = actor(make_batch(8).exclude("action"))
    term = rlloss.ClippedSurrogateLoss(actor, normalize_advantage=False)
    overwritten = batch.copy().set("logits", torch.randn(8, 4))
    assert_close(rlloss.total(term(overwritten)), -batch["advantage"].mean())
    batch["action"][5] = (batch["action"][5] + 1) % 4 if distribution is D.Categorical else batch["action"][5].roll(1)
    with pytest.raises(rlloss.BatchError, match=r"EGreedyModule.*row \[5\]"):
        term(batch)


def test_one_critic_twice_is_no_ensemble():
    network = mlp(OBS + ACT, 1)
    with pytest.raises(ValueError, match="same network"):
        rlloss.Ensemble([ValueOperator(network, ["observation", "action"]) for _ in range(2)])


def test_td3_bc_refuses_a_log_beyond_its_action_spec():
    loss, batch = rlloss.TD3BCLoss(deterministic_actor(), critics(), action_spec=action_spec()), make_batch()
    with pytest.raises(rlloss.BatchError, match="outside the bounds"):
        loss(batch.set("action", 2 * batch["action"]))


def test_several_choices_in_one_vector_are_no_one_hot_action():
    loss = rlloss.DQNLoss(TensorDictModule(nn.Linear(OBS, 4), ["observation"], ["action_value"]))
    with pytest.raises(rlloss.BatchError, match="not one-hot"):
        loss(make_batch(3).set("action", torch.tensor([0, 1, 0, 1]).expand(3, 4)))


def test_a_transformer_has_no_next_value_but_may_be_the_actors():
    core = TransformerModule(OBS, OBS, 1, num_heads=1, max_seq_len=8, in_key="observation", out_key="features")
    batch = walks(2, 4).set("is_init", (torch.arange(4) == 0).expand(2, 4)[..., None])
    with pytest.raises(rlloss.BatchError, match="TransformerModule"):
        rlloss.GAE(TensorDictSequential(core, ValueOperator(mlp(OBS, 1), ["features"])))(batch.copy())
    actor, value = gaussian_actor(), value_net()
    actor.module[0].in_keys = ["features"]
    actor = ProbabilisticTensorDictSequential(core, *actor)
    critic = rlloss.ValueLoss(value, rlloss.GAE(value))
    both = rlloss.Compose({"actor": rlloss.ClippedSurrogateLoss(actor), "critic": critic})
    assert_close(both(batch.copy())["loss_critic"], rlloss.total(critic(batch.copy())))
