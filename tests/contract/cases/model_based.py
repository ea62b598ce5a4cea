"""Dynamics models, offline SAC and value gradients."""

import torch

import rlloss
from rlloss.modules import GaussianDynamics, TransitionFilter
from tests.support import ACT, OBS, critics, gaussian_actor, make_batch, value_net


def reward(state, action, next_state):
    return -(state * next_state).sum(-1) - action.square().sum(-1)


def dynamics(**heads):
    return GaussianDynamics(OBS, ACT, members=3, elites=2, hidden=(8,), **heads)


def likelihood():
    return rlloss.ModelLikelihoodLoss(dynamics(reward=True, termination=True)), make_batch()


def transition_filter():
    return rlloss.TransitionFilterLoss(TransitionFilter(dynamics(), hidden=(8,), snapshots=2)), make_batch()


def offline_sac():
    actor = gaussian_actor()
    loss = rlloss.OfflineSACLoss(actor, critics(3), None)
    loss.fix_behavior()
    with torch.no_grad():
        next(actor.parameters()).mul_(2)
    return loss, make_batch()


def fitted_value():
    actor, value = gaussian_actor(), value_net()
    target, ratio = rlloss.OneStepBootstrap(rlloss.Target(value)), rlloss.ImportanceRatio(actor)
    return rlloss.FittedValueLoss(value, target, ratio=ratio, actor=actor, temperature=0.3), make_batch(actor=actor)


def one_step_svg():
    actor = gaussian_actor()
    value, ratio = rlloss.OneStepBootstrap(value_net()), rlloss.ImportanceRatio(actor)
    return rlloss.OneStepSVGLoss(actor, dynamics(), reward, value, ratio=ratio), make_batch(actor=actor)


def trajectory_svg():
    actor = gaussian_actor()
    loss = rlloss.TrajectorySVGLoss(actor, dynamics(), reward, gamma=0.9, value=value_net())
    return loss, make_batch(2, 4, actor=actor)


def adaptive_kl():
    actor = gaussian_actor()
    return rlloss.AdaptiveKLLoss(actor), make_batch(actor=actor)


def soft_svg():
    actor, alpha = gaussian_actor(), rlloss.Temperature(0.5)
    loss = rlloss.SVGLoss(actor, value_net(), dynamics(reward=True), None, temperature=alpha, target_entropy=-2.0)
    return loss, make_batch(actor=actor)


CASES = {
    "model_likelihood": likelihood,
    "transition_filter": transition_filter,
    "offline_sac": offline_sac,
    "fitted_value": fitted_value,
    "one_step_svg": one_step_svg,
    "trajectory_svg": trajectory_svg,
    "adaptive_kl": adaptive_kl,
    "soft_svg": soft_svg,
}
