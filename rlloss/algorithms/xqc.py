"""XQC."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction
from rlloss.estimators.projected import ProjectedQ
from rlloss.networks.eval_mode import InEvalMode, InSourceMode
from rlloss.networks.targets import Target
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import QPolicyLoss
from rlloss.terms.entropy import TemperatureLoss
from rlloss.terms.joint_batch import JointCategoricalLoss


class XQCLoss(Compose):
    """SAC with categorical critics that normalise their batches: ``loss_qvalue``, ``loss_actor`` and ``loss_alpha``.

    ``critics`` is a :class:`~rlloss.CategoricalCritic`, whose support must cover the returns. It and its target take
    ``(s, a)`` and ``(s', a')`` as one batch. The actor draws ``a'``, and the critics value the actor's action, with
    their running statistics. The other arguments are those of :class:`~rlloss.SACLoss`.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        target_entropy: float,
        gamma: float = 0.99,
        alpha: float | Temperature = 0.01,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if not isinstance(alpha, Temperature):
            alpha = Temperature(alpha).to(device_of(actor))
        target = ProjectedQ(InEvalMode(actor), InSourceMode(Target(critics)), gamma=gamma, temperature=alpha)
        parts: dict[str, Loss] = {
            "qvalue": JointCategoricalLoss(critics, target),
            "actor": QPolicyLoss(actor, InEvalMode(critics), temperature=alpha),
        }
        if alpha.learn:
            parts["alpha"] = TemperatureLoss(actor, alpha, target_entropy=target_entropy)
        super().__init__(parts, reduction=reduction, keys=keys)
