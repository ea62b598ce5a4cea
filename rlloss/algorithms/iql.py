"""Implicit Q-learning."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.estimators.state_values import OneStepBootstrap
from rlloss.networks.targets import Target
from rlloss.plumbing.keys import Keys
from rlloss.terms.critics import QValueLoss
from rlloss.terms.offline import AdvantageWeightedLoss, ExpectileValueLoss


class IQLLoss(Compose):
    """IQL: ``loss_qvalue``, ``loss_value`` and ``loss_actor``, for continuous or discrete actions.

    Args:
        actor: A stochastic actor.
        critics: The action values, usually an :class:`~rlloss.Ensemble` of two.
        value: The network that writes ``state_value``.
        expectile: How far above the mean of the logged actions' values ``value`` aims; 0.5 is the mean.
        beta: The inverse temperature: how strongly the actor prefers the better logged actions; 0 only clones.
        gamma: The discount factor.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        value: nn.Module,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
        gamma: float = 0.99,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        target = Target(critics)
        parts = {
            "qvalue": QValueLoss(critics, OneStepBootstrap(value, gamma=gamma)),
            "value": ExpectileValueLoss(value, target, expectile=expectile),
            "actor": AdvantageWeightedLoss(actor, target, value, beta=beta),
        }
        super().__init__(parts, reduction=reduction, keys=keys)
