"""Set-ups that would run and do nothing."""

import re
import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded
from torchrl.modules import MLP, ValueOperator

import rlloss


def networks():
    actor = rlloss.modules.TanhGaussianActor(MLP(3, 2), Bounded(-1, 1, (1,)))
    return actor, rlloss.Ensemble([ValueOperator(MLP(4, 1), ["observation", "action"]) for _ in range(2)])


def sac():
    return rlloss.SACLoss(*networks(), target_entropy=-1.0)


@pytest.mark.parametrize(
    ("name", "path"), [("gamma", "loss['qvalue'].estimator.gamma"), ("target_entropy", "loss['alpha'].target_entropy")]
)
def test_a_parts_coefficient_set_on_the_whole_names_its_path(name, path):
    with pytest.warns(UserWarning, match=re.escape(path)):
        setattr(sac(), name, 0.5)


def test_an_argument_that_became_a_weight_is_warned_of_too():
    loss = rlloss.PPOLoss(networks()[0], ValueOperator(MLP(3, 1)))
    with pytest.warns(UserWarning, match="weights"):
        loss.entropy_coeff = 0.5


def test_attributes_of_ones_own_and_real_coefficients_are_left_in_peace():
    class Mine(rlloss.SACLoss):
        pass

    with warnings.catch_warnings(action="error"):
        Mine(*networks(), target_entropy=-1.0).gamma = 0.5
        loss = sac()
        loss.steps, loss["alpha"].target_entropy = 3, -2.0
        rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters()))
    assert loss.steps == 3


def test_torchrls_way_to_swap_the_estimator_names_ours():
    with pytest.warns(UserWarning, match="estimator = other"):
        sac().make_value_estimator(rlloss.OneStepBootstrap(None))


def test_an_update_names_the_objectives_that_no_optimiser_serves():
    actor, critics = networks()
    with pytest.warns(UserWarning, match="of loss_qvalue, loss_alpha, which"):
        rlloss.Update(rlloss.SACLoss(actor, critics, target_entropy=-1.0), torch.optim.Adam(actor.parameters()))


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
