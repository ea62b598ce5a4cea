"""Terms that keep a policy near the data, or near another policy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import pad_right
from rlloss.losses.base import Loss, Routes
from rlloss.losses.context import Context
from rlloss.losses.reduction import Masked, Reduction, Terms
from rlloss.modules.freezing import frozen
from rlloss.modules.keys import Key, Keys
from rlloss.modules.policies import check_stochastic, stored_action_keys
from rlloss.modules.scoring import check_reparameterized, closed_form_kl, draw, log_prob, map_tensors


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
    """Where a parameter of ``dist`` is NaN, shaped as its scores ``like``."""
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
