"""MPO's weights, duals and divergences, against closed forms."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import CategoricalActor, GaussianActor, Multiplier
from tests.contract.cases.control import moved
from tests.contract.cases.value_based import CHOICES, choices, chooser, q_net
from tests.contract.test_odd_networks import Beta
from tests.support import ACT, OBS, critics, gaussian_actor, gradients, make_batch, seeded


def test_discrete_weights_tilt_the_old_policy_over_the_legal_actions():
    actor, q, batch = chooser(), q_net(), choices()
    illegal, values = ~batch["action_mask"], q.module(batch["observation"]).detach()
    old = actor.network(batch["observation"]).detach().masked_fill(illegal, -math.inf).softmax(-1)
    loss = moved(rlloss.MPOLoss(actor, q, epsilon=0.2))
    eta = loss["actor"].temperature().item()
    tilted = old * (values / eta).exp()
    weights = tilted / tilted.sum(-1, keepdim=True)
    now = actor.network(batch["observation"]).masked_fill(illegal, -math.inf).log_softmax(-1).masked_fill(illegal, 0)
    kl = (torch.xlogy(weights, weights) - torch.xlogy(weights, old)).sum(-1).mean()

    out = loss(batch)

    assert_close(out["loss_actor_policy"], -(weights * now).sum(-1).mean())
    assert_close(out["loss_actor_temperature"], eta * (0.2 + tilted.sum(-1).log().mean()))
    assert_close([out["actor/kl"], out["kl/value"]], [kl, (torch.xlogy(old, old) - old * now).sum(-1).mean()])
    (slope,) = gradients(out["loss_actor_temperature"], loss["actor"].temperature.parameters())
    assert_close(slope, (0.2 - kl) * -math.expm1(-eta))  # The dual's derivative, through the softplus.


def linear_values(slope, samples):
    """Q = slope . a under a unit Gaussian, whose tilt is the same Gaussian moved by slope / eta."""
    actor, layer = GaussianActor(nn.Linear(1, ACT), ACT), nn.Linear(ACT, 1)
    layer.weight.data = torch.tensor([slope])
    loss = rlloss.MPOLoss(actor, ValueOperator(layer, ["action"]), action_size=ACT, samples=samples)
    return loss["actor"], TensorDict(observation=torch.zeros(20, 1), batch_size=[20])


def test_a_gaussians_temperature_and_step_are_those_of_the_exact_tilt():
    term, batch = linear_values([3.0, -4.0], 5000)
    eta = 5 / math.sqrt(2 * 0.1)  # The tilt's divergence is |slope / eta|^2 / 2.
    term.temperature = Multiplier(eta)

    out = seeded(term, batch)

    shift = torch.tensor([3.0, -4.0]) / eta
    of_mean, of_log_std = gradients(out["loss_policy"], [term.actor.network.bias, term.actor.log_std])
    assert_close([of_mean, of_log_std], [-shift, -shift.square()], rtol=0, atol=0.02)
    assert abs(out["kl"] - 0.1) < 0.003
    assert abs(gradients(out["loss_temperature"], term.temperature.parameters())[0]) < 0.003


def test_each_dimensions_mean_and_standard_deviation_have_a_limit_and_a_multiplier():
    actor, batch = gaussian_actor(), make_batch()
    old = Normal(*(x.detach().double() for x in actor.module[0].module(batch["observation"])))
    loss = moved(rlloss.MPOLoss(actor, critics(), action_size=ACT))
    mean, std = (x.double() for x in actor.module[0].module(batch["observation"]))

    out = loss(batch)

    for name, new, limit in (("mean", Normal(mean, old.scale), 0.0025), ("std", Normal(old.loc, std), 1e-6)):
        kl, multiplier = kl_divergence(old, new).mean((0, 1)).float(), loss[name].multiplier
        assert_close(out[f"loss_{name}_penalty"], (multiplier() * kl).sum())
        (slope,) = gradients(out[f"loss_{name}_multiplier"], multiplier.parameters())
        assert_close(slope, (limit - kl) * multiplier.raw.sigmoid(), rtol=1e-4, atol=0)
    assert len(loss.duals()) == 3


def test_a_tiny_temperature_puts_all_weight_on_the_best_action():
    values = torch.tensor([1000.0, 1000.5, 999.0, 998.0]).expand(2, 6, CHOICES)
    q, actor = TensorDictModule(nn.Identity(), ["values"], ["action_value"]), CategoricalActor(nn.Linear(OBS, CHOICES))
    term, batch = rlloss.MPOLoss(actor, q)["actor"], make_batch().set("values", values)
    term.temperature = Multiplier(1e-7)
    expected = -actor.network(batch["observation"]).log_softmax(-1)[..., 1].mean()
    assert_close(term(batch).select("loss_policy", "kl").to_dict(), {"loss_policy": expected, "kl": expected})


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="action_size"):
        rlloss.MPOLoss(gaussian_actor(), critics())
    with pytest.raises(ValueError, match="size is 3"):
        rlloss.MPOLoss(gaussian_actor(), critics(), action_size=3)(make_batch())
    with pytest.raises(TypeError, match="diagonal Gaussian"):
        rlloss.MPOLoss(gaussian_actor(Beta), critics(), action_size=ACT)(make_batch())
