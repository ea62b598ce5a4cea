"""TD3 with behaviour cloning."""

from typing import Any

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.networks.targets import Target
from rlloss.plumbing.keys import Keys
from rlloss.terms.critics import QValueLoss
from rlloss.terms.offline import CloningQPolicyLoss


class TD3BCLoss(Compose):
    """TD3+BC: ``loss_qvalue`` and ``loss_actor``.

    ``alpha`` weighs the critics' value against the squared distance to the logged action, in half-ranges. The
    other arguments, and the delay, are those of :class:`~rlloss.TD3Loss`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        action_spec: Any,
        alpha: float = 2.5,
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
            "actor": CloningQPolicyLoss(actor, critics, alpha=alpha, action_spec=action_spec),
        }
        super().__init__(parts, reduction=reduction, keys=keys)
