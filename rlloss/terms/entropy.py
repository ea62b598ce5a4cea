"""Terms that keep a policy random."""

import math

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_dtype
from rlloss.networks.policies import check_stochastic
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.keys import Keys


class EntropyLoss(Loss):
    """``loss_entropy``: minus the policy's entropy, in closed form or from one sample. Trains ``actor``."""

    def __init__(self, actor: nn.Module, *, reduction: Reduction = "mean", keys: Keys | None = None) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "EntropyLoss")
        self.actor = actor

    def terms(self, ctx: Context) -> Terms:
        entropy = ctx.entropy(self.actor)
        return {"loss_entropy": -entropy, "entropy": entropy}

    def trains(self) -> Routes:
        return {"loss_entropy": [self.actor]}


class TemperatureLoss(Loss):
    """``loss_alpha``: ``log(alpha) * (-log pi(a) - target_entropy)`` for a fresh action. Trains ``temperature``.

    Alpha rises while the entropy is below the target, for which minus the action's size is the usual choice.
    """

    target_entropy: Tensor

    def __init__(
        self,
        actor: nn.Module,
        temperature: Temperature,
        *,
        target_entropy: float,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "TemperatureLoss")
        if not isinstance(temperature, Temperature) or not temperature.learn:
            raise ValueError(
                "TemperatureLoss needs a Temperature with learn=True. For a fixed one, leave this term out."
            )
        if target_entropy == "auto":
            raise ValueError("target_entropy must be a number. TorchRL's 'auto' is minus the size of the action.")
        self.actor, self.temperature = actor, temperature
        self.register_coefficient("target_entropy", target_entropy, -math.inf)

    def terms(self, ctx: Context) -> Terms:
        _, log_prob = ctx.sample(self.actor)
        if log_prob is None:
            raise TypeError("TemperatureLoss needs a stochastic actor, not a point mass.")
        excess = stop_gradient(as_dtype(-(log_prob.detach() + self.target_entropy), log_prob.dtype))
        return {"loss_alpha": self.temperature.log_alpha * excess, "alpha": self.temperature().detach()}

    def trains(self) -> Routes:
        return {"loss_alpha": [self.temperature]}
