import math

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import GRUModule, ValueOperator

import rlloss
from rlloss.modules import Dynamics, GaussianDynamics, Prediction, reproduce
from rlloss.plumbing.modes import training_modes
from rlloss.testing import check_loss, gradient_map
from tests.contract.cases.model_based import dynamics, reward
from tests.support import (
    ACT,
    OBS,
    critics,
    deterministic_actor,
    discrete_actor,
    gaussian_actor,
    gradients,
    make_batch,
    value_net,
)


def true_reward(batch):
    return reward(batch["observation"], batch["action"], batch["next", "observation"])


def test_the_one_step_objective_equals_what_was_observed_whatever_the_model():
    actor, value = gaussian_actor(), value_net()
    batch, estimator = make_batch(actor=actor), rlloss.OneStepBootstrap(value, gamma=0.9)
    loss = rlloss.OneStepSVGLoss(
        actor, dynamics(), reward, estimator, ratio=rlloss.ImportanceRatio(actor), temperature=0.3, reduction="none"
    )
    score = actor.get_dist(batch.clone()).log_prob(batch["action"])
    future = (value(batch["next"].clone())["state_value"] * ~batch["next", "terminated"])[..., 0]
    bracket = true_reward(batch) - 0.3 * score + 0.9 * future
    ratio = (score - batch["action_log_prob"]).exp().clamp(max=5)
    assert_close(loss(batch)["loss_actor"], -ratio * bracket, atol=1e-4, rtol=1e-4)


def test_the_ratio_scales_the_actors_gradient_and_adds_none_of_its_own():
    actor = gaussian_actor()
    batch, parts = make_batch(actor=actor), (actor, dynamics(), reward, rlloss.OneStepBootstrap(value_net()))
    batch["action_log_prob"] = actor.get_dist(batch.clone()).log_prob(batch["action"]).detach() - math.log(2)
    plain, doubled = (rlloss.OneStepSVGLoss(*parts, ratio=r)(batch) for r in (None, rlloss.ImportanceRatio(actor)))
    assert_close(*(gradients(x, actor.parameters()) for x in (2 * plain["loss_actor"], doubled["loss_actor"])))


def test_the_actor_loss_trains_neither_the_model_nor_the_reward_the_value_or_alpha():
    class Reward(nn.Bilinear):
        def forward(self, state, action, next_state):
            return super().forward(next_state, action)

    groups = {"actor": gaussian_actor(), "value": value_net(), "model": dynamics(), "reward": Reward(OBS, ACT, 1)}
    alpha = rlloss.Temperature(1.0)
    loss = rlloss.SVGLoss(*groups.values(), temperature=alpha, target_entropy=-1.0)
    routes = gradient_map(loss, make_batch(actor=groups["actor"]), {**groups, "alpha": alpha})
    assert routes == {f"loss_{name}": {name} for name in ("actor", "value", "model", "alpha")}


@pytest.mark.parametrize("estimator", [rlloss.LambdaReturn, rlloss.GAE])
def test_a_multi_step_estimator_gives_the_one_step_gradient(estimator):
    actor, model, value, batch = gaussian_actor(), dynamics(), value_net(), make_batch()
    found, expected = (
        gradients(rlloss.OneStepSVGLoss(actor, model, reward, kind(value))(batch)["loss_actor"], actor.parameters())
        for kind in (estimator, rlloss.OneStepBootstrap)
    )
    assert_close(found, expected)


def test_a_deterministic_actor_and_action_values_keep_the_contract():
    actor = deterministic_actor()
    check_loss(rlloss.OneStepSVGLoss(actor, dynamics(), reward, rlloss.ClippedDoubleQ(actor, critics())), make_batch())


def test_a_reward_head_gives_the_elites_gradient_and_the_stored_value():
    actor, model, batch = gaussian_actor(), dynamics(reward=True), make_batch()
    model.choose_elites(torch.tensor([9.0, 0.0, 0.0]))
    found = rlloss.OneStepSVGLoss(actor, model, None, rlloss.OneStepBootstrap(value_net(), gamma=0.0))(batch)
    action = reproduce(actor.get_dist(batch.clone()), batch["action"])
    head = model.predict(batch["observation"], action).reward.mean[..., 1:, :].mean()
    assert_close(found["loss_actor"], -batch["next", "reward"].mean())
    assert_close(gradients(found["loss_actor"], actor.parameters()), gradients(-head, actor.parameters()))


def test_the_trajectory_objective_is_the_mean_return_and_bootstraps_all_but_terminations():
    value, batch = value_net(), make_batch(6)  # Three episodes of two steps: terminated, truncated and unfinished.
    r, v = true_reward(batch), value(batch["next"].clone())["state_value"][:, 0]
    parts = gaussian_actor(), dynamics(), reward
    assert_close(rlloss.TrajectorySVGLoss(*parts)(batch)["loss_actor"], -r.sum() / 3)
    expected = (r[0::2] + 0.5 * r[1::2]).sum() + 0.25 * (v[3] + v[5])
    assert_close(rlloss.TrajectorySVGLoss(*parts, gamma=0.5, value=value)(batch)["loss_actor"], -expected / 3)


def test_no_gradient_crosses_from_one_episode_to_the_next():
    actor, batch = gaussian_actor(), make_batch(6)
    loss = rlloss.TrajectorySVGLoss(actor, dynamics(), reward, gamma=0.9, value=value_net())
    assert_close(*(gradients(loss(x)["loss_actor"], actor.parameters()) for x in (batch, batch.reshape(3, 2))))


def test_a_recurrent_actor_is_differentiated_through_its_memory():
    class Still(Dynamics):
        def predict(self, state, action):
            return Prediction(torch.zeros_like(state).unsqueeze(-2))

    memory = GRUModule(OBS, 4, in_key="observation", out_key="features")
    actor, batch = (
        TensorDictSequential(memory, TensorDictModule(nn.Linear(4, ACT), ["features"], ["action"])),
        make_batch(),
    )
    batch["is_init"] = batch["next", "done"].roll(1, 1) | (torch.arange(6) == 0)[:, None]
    found = rlloss.TrajectorySVGLoss(actor, Still(OBS, ACT), lambda s, a, n: a.sum(-1))(batch)["loss_actor"]
    with training_modes():
        expected = -actor(batch.clone())["action"].sum() / 6
    assert_close(gradients(found, actor.parameters()), gradients(expected, actor.parameters()))


def test_what_has_no_gradient_is_refused():
    estimator = rlloss.OneStepBootstrap(value_net())
    with pytest.raises(TypeError, match=r"OneStepSVGLoss.*Categorical"):
        rlloss.OneStepSVGLoss(discrete_actor(), dynamics(), reward, estimator)(make_batch())
    with pytest.raises(ValueError, match="stored value"):
        rlloss.OneStepSVGLoss(gaussian_actor(), dynamics(), reward, rlloss.OneStepBootstrap(None))
    with pytest.raises(ValueError, match="reward head"):
        rlloss.TrajectorySVGLoss(gaussian_actor(), GaussianDynamics(OBS, ACT, hidden=()), None)
    with pytest.raises(ValueError, match=r"must return a tensor of shape \[2, 6\]"):
        rlloss.OneStepSVGLoss(gaussian_actor(), dynamics(), lambda s, a, n: s, estimator)(make_batch())
    with pytest.raises(TypeError, match="subclass Dynamics"):
        rlloss.ModelLikelihoodLoss(ValueOperator(nn.Linear(1, 1)))
