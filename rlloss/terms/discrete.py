"""The actor's and the temperature's terms of SAC, in closed form over discrete actions."""

from dataclasses import dataclass

import torch
from torch import nn

from rlloss.batch.context import Context
from rlloss.core.action_values import action_probabilities, by_member
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.policies import check_stochastic
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys
from rlloss.terms.entropy import TemperatureLoss


class DiscreteQPolicyLoss(Loss):
    """``loss_actor``: ``sum_a pi(a) * (alpha * log pi(a) - min_i Q_i(a))`` over the legal actions. Trains ``actor``."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action_value: Key = "action_value"
        action_mask: Key = "action_mask"

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        temperature: Temperature | float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "DiscreteQPolicyLoss")
        self.actor, self.critics = actor, check_keyed("critics", critics)
        self.temperature = as_temperature(temperature, device_of(self))

    def terms(self, ctx: Context) -> Terms:
        probs, log_probs, legal = action_probabilities(ctx, self.actor, self.tensor_keys.action_mask)
        q = stop_gradient(by_member(ctx, self.critics, self.tensor_keys.action_value).amin(-2))
        entropy, loss = -(probs * log_probs).sum(-1), -(probs * q.where(legal, 0.0)).sum(-1)
        if self.temperature is not None:
            loss = loss - stop_gradient(self.temperature()) * entropy
        return {"loss_actor": loss, "entropy": entropy}

    def trains(self) -> Routes:
        return {"loss_actor": [self.actor]}


class DiscreteTemperatureLoss(TemperatureLoss):
    """:class:`~rlloss.TemperatureLoss` with the exact entropy over the legal actions.

    No policy could reach a target above the logarithm of their number, and alpha would grow without end. Such a row
    aims for 98% of that logarithm instead.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action_mask: Key = "action_mask"

    def terms(self, ctx: Context) -> Terms:
        probs, log_probs, legal = action_probabilities(ctx, self.actor, self.tensor_keys.action_mask)
        most, target = legal.sum(-1).to(probs.dtype).log(), self.target_entropy.to(probs.dtype)
        excess = stop_gradient(-(probs * log_probs).sum(-1) - torch.where(target > most, 0.98 * most, target))
        return {"loss_alpha": self.temperature.log_alpha * excess, "alpha": self.temperature().detach()}
