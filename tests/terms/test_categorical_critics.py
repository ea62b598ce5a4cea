"""Targets for a CategoricalCritic, against closed forms and a plain loop."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rlloss
from rlloss.functional import hl_gauss
from rlloss.modules import EnsembleMLP
from tests.support import ACT, OBS, critics, deterministic_actor, gaussian_actor, make_batch, mlp, seeded

SUPPORT = torch.linspace(-2, 2, 9)


def twins():
    return rlloss.CategoricalCritic([mlp(OBS + ACT, 9) for _ in range(2)], SUPPORT)


def projected(probs, reward, discount, bonus):
    result = torch.zeros(9)
    for mass, atom in zip(probs, SUPPORT, strict=True):
        position = (float(reward + discount * (atom + bonus)) + 2) / 0.5
        position = min(max(position, 0), 8)
        below = min(math.floor(position), 7)
        result[below] += mass * (below + 1 - position)
        result[below + 1] += mass * (position - below)
    return result


@pytest.mark.parametrize("aggregate", ["min", "mean", "max"])
@torch.no_grad()
def test_the_projected_target_moves_the_atoms_of_the_chosen_member(aggregate):
    actor, network, batch = gaussian_actor(), twins(), make_batch(12)
    estimator = rlloss.ProjectedQ(actor, network, gamma=0.9, temperature=0.3, aggregate=aggregate)
    after = batch["next"]
    action, log_prob = seeded(rlloss.Context(after).sample, actor)
    members = torch.stack([each(after["observation"], action).softmax(-1) for each in network.networks], 1)

    found = seeded(estimator.value_estimate, batch)

    for row, probs in enumerate(members):
        low, high = sorted(probs, key=lambda each: each @ SUPPORT)
        chosen = {"min": low, "mean": (low + high) / 2, "max": high}[aggregate]
        discount = 0.0 if after["terminated"][row] else 0.9
        assert_close(found[row], projected(chosen, after["reward"][row], discount, -0.3 * log_prob[row]))


def test_hl_gauss_is_the_truncated_gaussians_mass_in_each_bin():
    y = torch.tensor([0.1, -1.9, 7.0])
    below = torch.distributions.Normal(y.clamp(-2, 2)[:, None], 0.75 * 0.5).cdf(torch.linspace(-2.25, 2.25, 10))
    assert_close(hl_gauss(y, SUPPORT), below.diff() / below.diff().sum(-1, keepdim=True))
    assert hl_gauss(torch.tensor(math.nan), SUPPORT).isnan().all()


def test_hl_gauss_loss_is_the_cross_entropy_of_each_member():
    network, batch = twins(), make_batch(6)
    target = batch["next", "reward"] * 2
    out = rlloss.HLGaussLoss(network, rlloss.OneStepBootstrap(None, gamma=0.0))(batch.set(("next", "reward"), target))

    below = torch.distributions.Normal(target.clamp(-2, 2), 0.375).cdf(torch.linspace(-2.25, 2.25, 10)).diff()
    logits = [each(batch["observation"], batch["action"]) for each in network.networks]
    assert_close(out["loss_qvalue"], sum(nn.functional.cross_entropy(x, below / below.sum(-1, True)) for x in logits))
    assert_close(out["clipped"], (target.abs() > 2).float().mean())


@pytest.mark.parametrize("aggregate", ["min", "mean", "max", "first"])
@pytest.mark.parametrize("rows", [2, 5], ids=["as many rows as members", "more"])
def test_the_actor_climbs_the_means_of_batched_members(aggregate, rows):
    actor, network, batch = deterministic_actor(), EnsembleMLP(OBS + ACT, 9, hidden=[8]), make_batch(rows)
    means = network(batch["observation"], actor.module(batch["observation"])).softmax(-1) @ SUPPORT
    expected = {"min": means.amin(-1), "mean": means.mean(-1), "max": means.amax(-1), "first": means[:, 0]}[aggregate]
    loss = rlloss.QPolicyLoss(actor, rlloss.CategoricalCritic(network, SUPPORT), aggregate=aggregate, reduction="none")
    assert_close(loss(batch)["loss_actor"], -expected)


@pytest.mark.parametrize(("aggregate", "reduce"), [("mean", torch.mean), ("max", torch.amax)])
def test_clipped_double_q_aggregates_as_asked(aggregate, reduce):
    actor, network, batch = deterministic_actor(), critics(3), make_batch()
    after = batch["next"]
    q = network(actor(TensorDict(observation=after["observation"], batch_size=batch.shape)))["state_action_value"]
    found = rlloss.ClippedDoubleQ(actor, network, gamma=0.9, aggregate=aggregate).value_estimate(batch)
    assert_close(found, after["reward"] + 0.9 * ~after["terminated"] * reduce(q, -1, True))


def test_parts_that_do_not_fit_are_refused():
    actor, network, batch = gaussian_actor(), twins(), make_batch()
    with pytest.raises(TypeError, match="list of networks"):
        rlloss.ProjectedQ(actor, rlloss.Ensemble([twins(), twins()]))
    with pytest.raises(ValueError, match="HLGaussLoss"):
        rlloss.CategoricalValueLoss(network, rlloss.ClippedDoubleQ(actor, network))(batch)
    with pytest.raises(TypeError, match="no quantiles"):
        rlloss.QuantileLoss(network, rlloss.ClippedDoubleQ(actor, network))(batch)
    with pytest.raises(TypeError, match="no quantiles"):
        rlloss.TruncatedQuantiles(actor, network, drop=0).value_estimate(batch)
    for term in (rlloss.HLGaussLoss, rlloss.QValueLoss):
        with pytest.raises(TypeError, match="Use CategoricalValueLoss"):
            term(network, rlloss.ProjectedQ(actor, network))(batch)
    with pytest.raises(ValueError, match="support's 9"):
        rlloss.CategoricalCritic(mlp(OBS + ACT, 8), SUPPORT)(batch)
    other = rlloss.CategoricalCritic(mlp(OBS + ACT, 9), SUPPORT * 2)
    with pytest.raises(ValueError, match="another support"):
        rlloss.CategoricalValueLoss(network, rlloss.ProjectedQ(actor, other))
