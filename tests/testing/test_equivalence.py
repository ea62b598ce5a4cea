import copy

import pytest
import torchrl.objectives
from torchrl.objectives.value import GAE

import rlloss
from rlloss.testing import as_estimator, as_loss, check_equivalent
from tests.support import ACT, critic, gaussian_actor, make_batch, value_net
from tests.testing.references import REFERENCES, reference_for


def both_sacs(gamma):
    actor = gaussian_actor()
    theirs = torchrl.objectives.SACLoss(actor, critic(), target_entropy=-ACT, loss_function="l2")
    torchrl.objectives.SoftUpdate(theirs, tau=0.1)
    members = [critic(), critic()]
    for i, member in enumerate(members):
        member.load_state_dict({".".join(key): x[i] for key, x in theirs.qvalue_network_params.items(True, True)})
    return rlloss.SACLoss(actor, rlloss.Ensemble(members), target_entropy=-ACT, gamma=gamma), theirs


def test_our_sac_is_torchrls_on_copied_critics():
    assert check_equivalent(*both_sacs(0.99), make_batch(8)).held == ["values", "gradients"]


def test_another_discount_is_named_by_its_objective():
    with pytest.raises(AssertionError, match=r"loss_qvalue is .* instead of"):
        check_equivalent(*both_sacs(0.9), make_batch(8))


def temporal_difference(value, detached=True):
    def loss(batch):
        following = value.module(batch["next", "observation"])
        target = batch["next", "reward"] + 0.99 * ~batch["next", "terminated"] * following
        return (value.module(batch["observation"]) - (target.detach() if detached else target)).square().mean()

    return as_loss(loss, value)


def test_a_port_of_a_function_may_share_its_network_or_hold_a_copy():
    value, batch = value_net(), make_batch(8)
    for network in (value, copy.deepcopy(value)):
        check_equivalent(rlloss.ValueLoss(network, rlloss.OneStepBootstrap(network)), temporal_difference(value), batch)


def test_a_target_that_is_an_equal_copy_is_not_taken_for_its_source():
    value = value_net()
    target = copy.deepcopy(value)

    def loss(batch):
        after = batch["next"]
        goal = after["reward"] + 0.99 * ~after["terminated"] * target.module(after["observation"])
        return (value.module(batch["observation"]) - goal.detach()).square().mean()

    ours = rlloss.ValueLoss(value, rlloss.OneStepBootstrap(rlloss.Target(value)))
    check_equivalent(ours, as_loss(loss, value), make_batch(8))


def test_equal_values_with_other_gradients_fail():
    value = value_net()
    ours = rlloss.ValueLoss(value, rlloss.OneStepBootstrap(value))
    with pytest.raises(AssertionError, match=r"the gradient of value\.module"):
        check_equivalent(ours, temporal_difference(value, detached=False), make_batch(8))


def test_estimators_are_compared_by_target_and_advantage():
    value, batch = value_net(), make_batch(2, 6)
    theirs = GAE(gamma=0.9, lmbda=0.8, value_network=value)

    assert check_equivalent(rlloss.GAE(value, gamma=0.9, lmbda=0.8), theirs, batch).held == ["values"]
    with pytest.raises(AssertionError, match="instead of"):
        check_equivalent(rlloss.GAE(value, gamma=0.9, lmbda=0.7), theirs, batch)
    with pytest.raises(TypeError, match="two losses or two estimators"):
        check_equivalent(rlloss.ValueLoss(value), as_estimator(theirs), batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_a_method_equals_its_reference(name):
    assert check_equivalent(*reference_for(name)).held == ["values", "gradients"]
