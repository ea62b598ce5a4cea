"""Terms that keep a policy near the data, or near another policy."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Masked, Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import pad_right
from rlloss.networks.policies import check_stochastic, stored_action_keys
from rlloss.networks.scoring import check_reparameterized, closed_form_kl, draw, log_prob, map_tensors
from rlloss.networks.snapshots import Snapshot
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, Keys


class BehaviorCloningLoss(Loss):
    """``loss_cloning``: ``-log pi(a)`` of the stored actions. Trains ``actor``."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"

    def __init__(self, actor: nn.Module, *, reduction: Reduction = "mean", keys: Keys | None = None) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "BehaviorCloningLoss")
        self.actor = actor

    def reads(self) -> list[Key]:
        return stored_action_keys(self.actor, self.tensor_keys.action)

    def terms(self, ctx: Context) -> Terms:
        return {"loss_cloning": -ctx.log_prob(self.actor, self.tensor_keys.action)}

    def trains(self) -> Routes:
        return {"loss_cloning": [self.actor]}


def _holds_nan(dist: Any, like: Tensor) -> Tensor:
    """Where a parameter of ``dist`` is NaN, shaped as its log-probabilities ``like``."""
    found = [torch.zeros_like(like, dtype=torch.bool)]

    def note(x: Tensor) -> Tensor:
        if x.is_floating_point() and x.shape[: like.ndim] == like.shape:
            found.append(x.isnan().reshape(*like.shape, -1).any(-1))
        return x

    map_tensors(note, dist)
    return torch.stack(found).any(0)


class BehaviorKLLoss(Loss):
    """``loss_kl``: ``KL(behavior || actor)``, or with ``reverse`` ``KL(actor || behavior)``. Trains ``actor``.

    The forward direction makes the actor cover all that the behaviour policy does; the reverse keeps it inside.
    The divergence is exact where it has a closed form, and otherwise comes from one sample of its first argument.
    A row where it is not finite is left out, and the metric ``dropped`` is the share of such rows. A NaN
    from the actor itself is kept, since it spoils the gradient either way and should show in the loss.
    """

    def __init__(
        self,
        actor: nn.Module,
        behavior: nn.Module,
        *,
        reverse: bool = False,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "BehaviorKLLoss")
        check_stochastic(behavior, "BehaviorKLLoss's behavior")
        self.actor, self.behavior, self.reverse = actor, behavior, reverse

    def _divergence(self, policy: Any, behavior: Any, action: Any) -> Any:
        p, q = (policy, behavior) if self.reverse else (behavior, policy)
        return closed_form_kl(p, q) if action is None else log_prob(p, action) - log_prob(q, action)

    def terms(self, ctx: Context) -> Terms:
        policy, behavior = ctx.dist(self.actor), ctx.dist(frozen(self.behavior))
        # Detached copies, so that what a distribution caches here cannot cost the shared one its gradient.
        trial, action = map_tensors(Tensor.detach, policy), None
        kl = self._divergence(trial, behavior, None)
        if kl is None:
            if self.reverse:
                check_reparameterized(policy, "BehaviorKLLoss(reverse=True) without a closed form")
            action = ctx.sample(self.actor)[0] if self.reverse else map_tensors(stop_gradient, draw(behavior)[0])
            kl = self._divergence(trial, behavior, action)
        kept = kl.isfinite() | _holds_nan(trial, kl)

        def gate(x: Tensor) -> Tensor:
            # Selecting only the result would still send NaN back to the actor.
            per_row = x.requires_grad and x.shape[: kept.ndim] == kept.shape
            return torch.where(pad_right(kept, x.ndim), x, x.detach()) if per_row else x

        kl = self._divergence(map_tensors(gate, policy), behavior, map_tensors(gate, action))
        return {"loss_kl": Masked(kl, kept), "kl": Masked(kl, kept), "dropped": (~kept).to(kl.dtype)}

    def trains(self) -> Routes:
        return {"loss_kl": [self.actor]}


COEFF_RANGE = (1e-6, 1e6)


class AdaptiveKLLoss(Loss):
    """``loss_kl``: ``coeff * (log pi_old(a) - log pi(a))`` for the stored actions. Trains ``actor``.

    Call :meth:`adapt` after each round of updates.

    Args:
        actor: A stochastic actor.
        target: The KL divergence to aim for in a round.
        coeff: The initial coefficient. At 0 it stays 0.
        snapshot: Penalise ``KL(pi_old || pi)`` against a copy of the actor from before the round, and read no stored
            action. Use it on replayed data, which older policies collected.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        sample_log_prob: Key = "action_log_prob"

    target: Tensor
    coeff: Tensor

    def __init__(
        self,
        actor: nn.Module,
        *,
        target: float = 0.01,
        coeff: float = 0.2,
        snapshot: bool = False,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_stochastic(actor, "AdaptiveKLLoss")
        self.actor = actor
        self.old = Snapshot(actor) if snapshot else None
        self.register_coefficient("target", target)
        self.register_coefficient("coeff", coeff)

    def reads(self) -> list[Key]:
        keys = self.tensor_keys
        return stored_action_keys(self.actor, keys.action, keys.sample_log_prob) if self.old is None else []

    def _kl(self, ctx: Context) -> Tensor:
        if self.old is None:
            return -ctx.log_ratio(self.actor, self.tensor_keys.action, self.tensor_keys.sample_log_prob)
        old, new = ctx.dist(self.old), ctx.dist(self.actor)
        if (kl := closed_form_kl(old, new)) is not None:
            return kl
        action = map_tensors(stop_gradient, draw(old)[0])
        return log_prob(old, action) - log_prob(new, action)

    def terms(self, ctx: Context) -> Terms:
        kl = self._kl(ctx)
        coeff = self.coeff.to(kl.dtype)
        return {"loss_kl": coeff * kl, "kl": kl, "coeff": coeff.clone()}

    def adapt(self, batch: TensorDictBase) -> Tensor:
        """End a round, and return the divergence on ``batch``.

        The coefficient is halved if that is below ``target / 1.5`` and doubled if it is above ``1.5 * target``. The
        snapshot, if there is one, becomes the current actor.
        """
        kl = self.diagnostics(batch)["kl"]
        coeff = self.coeff * torch.where(kl > 1.5 * self.target, 2.0, torch.where(kl < self.target / 1.5, 0.5, 1.0))
        # Unbounded, a long run of halvings or doublings would take as long to undo, or overflow.
        self.coeff.copy_(torch.where(self.coeff > 0, coeff.clamp(*COEFF_RANGE), 0.0))
        if self.old is not None:
            self.old.refresh()
        return kl

    def trains(self) -> Routes:
        return {"loss_kl": [self.actor]}
