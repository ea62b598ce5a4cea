"""Soft actor-critic that stays near the policy behind a log."""

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction, Terms
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.networks.snapshots import Snapshot
from rlloss.networks.targets import Target
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import QPolicyLoss
from rlloss.terms.behavior import BehaviorCloningLoss, BehaviorKLLoss
from rlloss.terms.critics import QValueLoss
from rlloss.terms.entropy import TemperatureLoss


class OfflineSACLoss(Compose):
    """SAC with a KL term towards the behaviour policy: ``loss_qvalue``, ``loss_actor`` and ``loss_kl``.

    Its schedule has four steps:

    1. Minimise :meth:`cloning` on real rows, until the held-out likelihood stops improving.
    2. Minimise :meth:`pretraining` on real rows, with ``update_targets(tau)`` after each step.
    3. Call :meth:`fix_behavior`, unless you passed a ``behavior`` of your own.
    4. Minimise this loss on real and model rows, again with ``update_targets(tau)``.

    Args:
        actor: An actor with a reparameterised distribution.
        critics: The action values, usually an ensemble of four.
        behavior: The policy that made the log, or ``None`` for a fixed copy of the cloned actor.
        alpha: The fixed temperature, or your own :class:`~rlloss.Temperature`. A learned one adds ``loss_alpha``.
        kl_weight: The weight of the KL term; ``loss.weights["kl"]`` changes it.
        reverse: Use ``KL(actor || behavior)`` instead of ``KL(behavior || actor)``.
        target_entropy: What a learned temperature steers the entropy to.
        gamma: The discount factor.
    """

    has_behavior: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        behavior: nn.Module | None,
        *,
        alpha: float | Temperature = 0.2,
        kl_weight: float = 1.0,
        reverse: bool = False,
        target_entropy: float | None = None,
        gamma: float = 0.99,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if behavior is actor or (isinstance(behavior, Target) and behavior.pairs()):
            raise ValueError(
                "behavior must stay fixed, and the actor or a Target would move with training. Pass a separate "
                "policy, or None and call fix_behavior() after cloning."
            )
        if not isinstance(alpha, Temperature):
            alpha = Temperature(alpha, learn=False).to(device_of(actor))
        if alpha.learn != (target_entropy is not None):
            raise ValueError("target_entropy and a Temperature with learn=True go together: pass both or neither.")
        target = ClippedDoubleQ(actor, Target(critics), gamma=gamma, temperature=alpha)
        parts: dict[str, Loss] = {
            "qvalue": QValueLoss(critics, target),
            "actor": QPolicyLoss(actor, critics, temperature=alpha),
            "kl": BehaviorKLLoss(actor, Snapshot(actor) if behavior is None else behavior, reverse=reverse),
        }
        if target_entropy is not None:
            parts["alpha"] = TemperatureLoss(actor, alpha, target_entropy=target_entropy)
        super().__init__(parts, weights={"kl": kl_weight}, reduction=reduction, keys=keys)
        self.register_coefficient("has_behavior", behavior is not None, 0, 1)

    def _stage(self, loss: Loss) -> Loss:
        loss.reduction, loss.loss_mask_key = self.reduction, self.loss_mask_key
        return loss

    def cloning(self) -> Loss:
        """The first stage's loss, ``loss_cloning``, which trains this loss's actor on the logged actions."""
        policy = self["actor"]
        return self._stage(BehaviorCloningLoss(policy.actor, keys={"action": policy.tensor_keys.action}))

    def pretraining(self) -> Loss:
        """The second stage's loss, ``loss_qvalue`` alone, which trains this loss's critics to value the clone."""
        return self._stage(Compose({"qvalue": self["qvalue"]}))

    def fix_behavior(self) -> None:
        """Take the actor as it is now for the behaviour policy."""
        behavior = self["kl"].behavior
        if not isinstance(behavior, Snapshot):
            raise ValueError("This loss was given its behaviour policy. Build it with behavior=None to clone one.")
        behavior.refresh()
        self.has_behavior = True  # type: ignore[assignment]

    def terms(self, ctx: Context) -> Terms:
        if not self.is_nonzero("has_behavior"):
            raise RuntimeError(
                "The behaviour policy is still a copy of the untrained actor. Minimise loss.cloning() on the log and "
                "call loss.fix_behavior(), or pass a behavior."
            )
        return super().terms(ctx)
