"""Every estimator of a single target in every term that fits or climbs one."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP

import rlloss
from rlloss.modules import GaussianDynamics
from tests.support import ACT, OBS, discrete_actor, gaussian_actor, make_batch

GAMMA = 0.9


def constant(number, key, columns=1, reads=("observation",)):
    network = MLP(OBS + ACT * ("action" in reads), columns, depth=0)
    torch.nn.init.zeros_(network[0].weight)
    torch.nn.init.constant_(network[0].bias, number)
    return TensorDictModule(network, list(reads), [key])


def value(number=2.0):
    return constant(number, "state_value")


def critics(number=2.0, columns=1):
    return constant(number, "state_action_value", columns, ("observation", "action"))


ESTIMATORS = {
    "one step": lambda actor: rlloss.OneStepBootstrap(value(), gamma=GAMMA),
    "lambda": lambda actor: rlloss.LambdaReturn(value(), gamma=GAMMA),
    "gae": lambda actor: rlloss.GAE(value(), gamma=GAMMA),
    "v-trace": lambda actor: rlloss.VTrace(value(), actor, gamma=GAMMA),
    "retrace": lambda actor: rlloss.Retrace(actor, critics(), gamma=GAMMA),
    "clipped double-q": lambda actor: rlloss.ClippedDoubleQ(actor, critics(), gamma=GAMMA),
    "double-q": lambda actor: rlloss.DoubleQ(None, constant(2.0, "action_value", 4), gamma=GAMMA),
    "expected q": lambda actor: rlloss.ExpectedQ(discrete_actor(), constant(2.0, "action_value", 4), gamma=GAMMA),
}


def svg(actor, estimator):
    return rlloss.OneStepSVGLoss(actor, GaussianDynamics(OBS, ACT, members=1, reward=True), None, estimator)


# Each term, and its objective as a function of the target. The networks that it fits predict 1.
TERMS = {
    "q": (lambda actor, estimator: rlloss.QValueLoss(critics(1.0), estimator), lambda y: (y - 1) ** 2),
    "value": (lambda actor, estimator: rlloss.ValueLoss(value(1.0), estimator), lambda y: (y - 1) ** 2),
    "fitted": (lambda actor, estimator: rlloss.FittedValueLoss(value(1.0), estimator), lambda y: (y - 1) ** 2 / 2),
    "svg": (svg, lambda y: -y),
}


def single_steps():
    """Episodes of one step, whose actions are so unlikely that every importance ratio is clipped to 1."""
    batch = make_batch()
    batch["next", "done"][:] = batch["next", "truncated"][:] = True
    batch["action_log_prob"] -= 100
    return batch


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_term_gets_the_estimators_target(estimator, term):
    actor, batch, (build, objective) = gaussian_actor(), single_steps(), TERMS[term]
    target = batch["next", "reward"] + GAMMA * 2 * ~batch["next", "terminated"]
    loss = build(actor, ESTIMATORS[estimator](actor))
    torch.testing.assert_close(rlloss.total(loss(batch)), objective(target).mean())


@pytest.mark.parametrize("term", TERMS)
def test_quantiles_are_not_taken_for_one_target(term):
    actor = gaussian_actor()
    quantiles = rlloss.TruncatedQuantiles(actor, critics(columns=5), drop=2)
    with pytest.raises(ValueError, match="target"):
        TERMS[term][0](actor, quantiles)(single_steps())
