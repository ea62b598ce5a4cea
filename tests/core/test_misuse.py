"""Set-ups that would run and do nothing."""

import re

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import SACLoss, ValueEstimators

import rlloss


def networks():
    actor = rlloss.modules.TanhGaussianActor(MLP(3, 2), Bounded(-1, 1, (1,)))
    return actor, rlloss.Ensemble([ValueOperator(MLP(4, 1), ["observation", "action"]) for _ in range(2)])


def sac():
    return rlloss.SACLoss(*networks(), target_entropy=-1.0)


@pytest.mark.parametrize("number", [0.5, np.float32(0.5), torch.tensor(0.5)], ids=type)
def test_a_setting_of_the_whole_reaches_the_one_part_that_has_it(number):
    class Mine(rlloss.SACLoss):
        pass

    loss = rlloss.Compose({"sac": Mine(*networks(), target_entropy=-1.0)})
    loss.gamma, loss["sac"].target_entropy, loss.subset = number, number, 1
    estimator = loss["sac"]["qvalue"].estimator
    assert (estimator.gamma, loss["sac"]["alpha"].target_entropy, estimator.subset) == (0.5, 0.5, 1)


@pytest.mark.parametrize(
    ("make", "name", "advice"),
    [
        (lambda: rlloss.Compose({"a": sac(), "b": sac()}), "gamma", "loss['b']['qvalue'].estimator.gamma"),
        (lambda: rlloss.Compose({"theirs": SACLoss(*stock(), target_entropy=-1)}), "gamma", "value_estimator.gamma"),
        (lambda: rlloss.PPOLoss(networks()[0], ValueOperator(MLP(3, 1))), "entropy_coeff", "loss.weights"),
        (sac, "alpha", "build a new loss"),
        (sac, "critics", "loss['actor'].critics"),
    ],
)
def test_a_setting_that_no_single_part_has_is_refused(make, name, advice):
    with pytest.raises(AttributeError, match=re.escape(advice)):
        setattr(make(), name, 0.5)


def test_attributes_of_ones_own_are_left_in_peace():
    class Mine(rlloss.SACLoss):
        def horizon(self):
            return 1 / (1 - self.gamma)

    loss = Mine(*networks(), target_entropy=-1.0)
    loss.gamma, loss.steps = 0.5, 3
    assert (loss.horizon(), loss.steps, loss["qvalue"].estimator.gamma) == (2, 3, 0.99)


def test_torchrls_way_to_set_the_estimator_takes_effect():
    loss = sac()
    estimator = loss["qvalue"].estimator
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.5, lmbda=0.25)
    assert (estimator.gamma, estimator.lmbda) == (0.5, 0.25)
    loss.make_value_estimator(ValueEstimators.TD0)
    assert estimator.lmbda == 0
    loss.make_value_estimator(other := rlloss.OneStepBootstrap(None))
    assert loss["qvalue"].estimator is other


@pytest.mark.parametrize("kind", [ValueEstimators.GAE, ValueEstimators.TD1, None])
def test_an_estimator_that_a_loss_cannot_make_is_refused(kind):
    with pytest.raises(TypeError, match="the estimator that runs before it"):
        rlloss.PPOLoss(networks()[0], ValueOperator(MLP(3, 1))).make_value_estimator(kind, gamma=0.5)
    with pytest.raises(TypeError, match=r"can set \['gamma'\]"):
        rlloss.IQLLoss(*networks(), ValueOperator(MLP(3, 1))).make_value_estimator(kind, lmbda=0.5)


def test_an_update_refuses_objectives_that_no_optimiser_serves():
    actor, critics = networks()
    loss = rlloss.SACLoss(actor, critics, target_entropy=-1.0)
    with pytest.raises(ValueError, match="of loss_qvalue, loss_alpha, which"):
        rlloss.Update(loss, torch.optim.Adam(actor.parameters()))
    critics.requires_grad_(False), loss["alpha"].temperature.requires_grad_(False)
    rlloss.Update(loss, torch.optim.Adam(actor.parameters()))


def stock():
    actor, critics = networks()
    return actor, critics.members[0]


def test_the_critic_that_torchrl_has_copied_is_refused_in_a_term_and_in_an_optimiser():
    actor, critic = stock()
    theirs = SACLoss(actor, critic, target_entropy=-1.0)
    for reader in (critic, rlloss.Target(critic)):
        with pytest.raises(ValueError, match="trains copies"):
            rlloss.Compose({"sac": theirs, "own": rlloss.QPolicyLoss(actor, reader)})
    loss = rlloss.Compose({"sac": theirs, "own": rlloss.EntropyLoss(actor)})
    with pytest.raises(ValueError, match=r"SACLoss\.qvalue_network_params"):
        rlloss.Update(loss, torch.optim.Adam([*actor.parameters(), *critic.parameters(), theirs.log_alpha]))
    rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters()))


class Slip(rlloss.Loss):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def terms(self, ctx):
        return ctx.entropy(self.actor)

    def trains(self):
        return {"penalty": [self.actor]}


def test_an_objective_without_its_prefix_is_refused():
    loss = rlloss.Compose({"sac": sac(), "slip": Slip(networks()[0])})
    with pytest.raises(ValueError, match="'slip/penalty', a metric"):
        rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters()))


@pytest.mark.parametrize("composed", [False, True])
def test_terms_must_be_a_dictionary(composed):
    loss = Slip(networks()[0])
    with pytest.raises(TypeError, match="must return a dictionary"):
        (rlloss.Compose({"slip": loss}) if composed else loss)(TensorDict(observation=torch.ones(4, 3), batch_size=[4]))


def test_torchrls_habits_get_their_translation():
    actor, critics = networks()
    with pytest.raises(ValueError, match="minus the size of the action"):
        rlloss.SACLoss(actor, critics, target_entropy="auto")
    with pytest.raises(TypeError, match="Ensemble"):
        rlloss.SACLoss(actor, [critics, critics], target_entropy=-1.0)
