"""Soft actor-critic."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.networks.targets import Target
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import QPolicyLoss
from rlloss.terms.critics import QValueLoss
from rlloss.terms.entropy import TemperatureLoss


class SACLoss(Compose):
    """Soft actor-critic: ``loss_qvalue``, ``loss_actor`` and ``loss_alpha``.

    Call ``update_targets(tau)`` after each optimiser step.

    Args:
        actor: An actor with a reparameterised distribution.
        critics: The action values, usually an :class:`~rlloss.Ensemble` of two.
        target_entropy: What alpha steers the entropy to, usually minus the action's size.
        gamma: The discount factor.
        alpha: The initial value of the learned entropy temperature, or your own :class:`~rlloss.Temperature`. With a
            fixed one there is no ``loss_alpha``.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        target_entropy: float,
        gamma: float = 0.99,
        alpha: float | Temperature = 1.0,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if not isinstance(alpha, Temperature):
            alpha = Temperature(alpha).to(device_of(actor))
        target = ClippedDoubleQ(actor, Target(critics), gamma=gamma, temperature=alpha)
        parts: dict[str, Loss] = {
            "qvalue": QValueLoss(critics, target),
            "actor": QPolicyLoss(actor, critics, temperature=alpha),
        }
        if alpha.learn:
            parts["alpha"] = TemperatureLoss(actor, alpha, target_entropy=target_entropy)
        super().__init__(parts, reduction=reduction, keys=keys)

    @property
    def actor_network(self) -> nn.Module:
        """The actor, under the name that TorchRL's trainers use."""
        return self["actor"].actor
