"""Truncated quantile critics."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction
from rlloss.estimators.quantiles import TruncatedQuantiles
from rlloss.networks.targets import Target
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import QPolicyLoss
from rlloss.terms.distributional import QuantileLoss
from rlloss.terms.entropy import TemperatureLoss


class TQCLoss(Compose):
    """TQC: ``loss_qvalue``, ``loss_actor`` and ``loss_alpha``.

    Each member of ``critics`` writes quantiles, and the target leaves out the largest ``drop`` for each member. The
    actor maximises the mean of all. The other arguments are those of :class:`~rlloss.SACLoss`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        target_entropy: float,
        drop: int = 2,
        gamma: float = 0.99,
        alpha: float | Temperature = 1.0,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if not isinstance(alpha, Temperature):
            alpha = Temperature(alpha).to(device_of(actor))
        target = TruncatedQuantiles(actor, Target(critics), drop=drop, gamma=gamma, temperature=alpha)
        parts: dict[str, Loss] = {
            "qvalue": QuantileLoss(critics, target),
            "actor": QPolicyLoss(actor, critics, temperature=alpha, aggregate="mean"),
        }
        if alpha.learn:
            parts["alpha"] = TemperatureLoss(actor, alpha, target_entropy=target_entropy)
        super().__init__(parts, reduction=reduction, keys=keys)
