"""The surrogate that TRPO and ACKTR maximise."""

from functools import cached_property, partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.reduction import Reduction, Terms
from rlloss.core.trust_region import Closure, Region
from rlloss.networks.distributions import Gaussian, TanhGaussian
from rlloss.networks.scoring import closed_form_kl, draw, log_prob
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import AdvantageLoss, Normalization


class TrustRegionLoss(AdvantageLoss):
    """``loss_objective``: the unclipped surrogate ``-ratio * A``. Trains ``actor``.

    Reads ``action``, ``action_log_prob`` and ``advantage``. Its metric ``kl`` is the estimate
    ``ratio - 1 - log(ratio)`` of the KL divergence from the collecting policy. Nothing in the loss bounds a step: pass
    :meth:`closure` to :class:`rlloss.optim.TRPO` or :class:`rlloss.optim.KFAC`.

    Args:
        actor: A stochastic actor, which stored ``action_log_prob`` when it collected.
        normalize_advantage: Standardise the advantages of each batch; with ``"agent"``, each agent's apart.
        kl_samples: The actions drawn for each state where the divergence has no closed form, and for K-FAC's
            statistics.
    """

    def __init__(
        self,
        actor: nn.Module,
        *,
        normalize_advantage: Normalization = True,
        kl_samples: int = 10,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(actor, normalize_advantage=normalize_advantage, reduction=reduction, keys=keys)
        self.kl_samples = check_count("kl_samples", kl_samples)

    def terms(self, ctx: Context) -> Terms:
        log_ratio = self.log_ratio(ctx)
        return {
            "loss_objective": log_ratio.exp() * -self.advantage(ctx, log_ratio),
            "kl": log_ratio.detach().expm1() - log_ratio.detach(),
        }

    def closure(self, batch: TensorDictBase) -> Closure:
        """What ``optimizer.step`` takes: the mean surrogate on ``batch``, and the policy's divergence.

        Each step measures the divergence from the policy as it is when that step starts, and holds the standardised
        advantage fixed for its gradient and its line search.
        """
        return partial(PolicyRegion, self, self.context(batch))


class PolicyRegion(Region):
    loss: TrustRegionLoss

    def output(self, ctx: Context) -> Any:
        dist = ctx.dist(self.loss.actor)
        # A fixed squashing changes neither the divergence nor the Fisher matrix, and would lose saturated samples.
        return Gaussian(dist.loc, dist.scale) if type(dist) is TanhGaussian else dist

    @cached_property
    def _actions(self) -> list[Any]:
        with torch.no_grad():
            return [draw(self.old)[0] for _ in range(self.loss.kl_samples)]

    @cached_property
    def _old_scores(self) -> Tensor:
        return torch.stack(self._scores(self.old))

    def _scores(self, dist: Any) -> list[Tensor]:
        return [log_prob(dist, action) for action in self._actions]

    def divergence(self, new: Any) -> Tensor:
        exact = closed_form_kl(self.old, new)
        if exact is not None:
            return exact
        # Unlike the mean of -log_ratio, this is never negative and its Hessian never indefinite.
        log_ratio = torch.stack(self._scores(new)) - self._old_scores
        return (log_ratio.expm1() - log_ratio).mean(0)

    def own_scores(self) -> list[Tensor]:
        return self._scores(self.now)
