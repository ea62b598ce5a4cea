"""Twin delayed deterministic policy gradients."""

from typing import Any

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.networks.targets import Target
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import QPolicyLoss
from rlloss.terms.critics import QValueLoss


class TD3Loss(Compose):
    """TD3: ``loss_qvalue`` and ``loss_actor``.

    The delay is ``Update(loss, optimizer, every={"actor": 2, "targets": 2})``. A zero weight is no substitute, since
    Adam's momentum would keep moving the actor.

    Args:
        actor: Any actor with continuous actions. A stochastic one acts without exploration.
        critics: The action values, usually an :class:`~rlloss.Ensemble` of two. The actor maximises the first.
        action_spec: The action's bounds.
        gamma: The discount factor.
        target_noise: Target policy smoothing: the standard deviation of the noise on the target's action, in
            half-ranges of the action.
        noise_clip: The largest such noise, in the same unit.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        action_spec: Any,
        gamma: float = 0.99,
        target_noise: float = 0.2,
        noise_clip: float = 0.5,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        target = ClippedDoubleQ(
            Target(actor),
            Target(critics),
            gamma=gamma,
            action_spec=action_spec,
            target_noise=target_noise,
            noise_clip=noise_clip,
            deterministic=True,
        )
        parts = {
            "qvalue": QValueLoss(critics, target),
            "actor": QPolicyLoss(actor, critics, aggregate="first", deterministic=True),
        }
        super().__init__(parts, reduction=reduction, keys=keys)

    @property
    def actor_network(self) -> nn.Module:
        """The actor, under the name that TorchRL's trainers use."""
        return self["actor"].actor
