"""Terms that fit a distribution of returns."""

from dataclasses import dataclass

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import (
    CriticKeys,
    by_member,
    by_outcome,
    chosen,
    is_categorical,
    is_discrete,
    member_logits,
    q_values,
    support_of,
)
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.distributional import hl_gauss, quantile_error
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.keys import Key, Keys
from rlloss.terms.critics import check_is_scalar


class _DistributionLoss(Loss):
    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys, CriticKeys):
        pass

    fits_distribution = True

    def __init__(
        self, critics: nn.Module, estimator: Estimator, *, reduction: Reduction = "mean", keys: Keys | None = None
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("critics", critics)
        check_estimator_type(estimator)
        self.critics, self.estimator = critics, estimator

    def reads(self) -> list[Key]:
        return [self.tensor_keys.action] if is_discrete(self.critics, self.tensor_keys) else []

    def _fit(self, ctx: Context) -> tuple[Tensor, Tensor]:
        """The outputs for the stored action, ``[*batch, *agents, members, K]``, and the target with one member."""
        keys, target = self.tensor_keys, ctx.target(self.estimator).unsqueeze(-2)
        if is_discrete(self.critics, keys, ctx):
            outputs = chosen(ctx, by_outcome(ctx, self.critics, keys.action_value).mT, keys.action).unsqueeze(-2)
        elif is_categorical(self.critics):
            outputs = member_logits(ctx, self.critics)
        else:
            outputs = by_member(ctx, self.critics, keys.state_action_value)
        if outputs.shape[:-2] != target.shape[:-2]:
            raise ValueError(
                f"The critics give {list(outputs.shape)}, which does not fit a target of {list(target.shape)}."
            )
        return outputs, target.to(outputs.dtype)

    def trains(self) -> Routes:
        return {"loss_qvalue": [self.critics]}


class QuantileLoss(_DistributionLoss):
    """``loss_qvalue``: :func:`~rlloss.functional.quantile_error` against the target, summed over the members.

    Trains ``critics``, and gives ``td_error``. Each member writes ``K`` quantiles as ``state_action_value``, or one
    network writes ``action_value`` as ``[*batch, actions, K]``. The estimator may give any number of targets per row.
    """

    def terms(self, ctx: Context) -> Terms:
        if is_categorical(self.critics):
            raise TypeError("A CategoricalCritic writes no quantiles. Use CategoricalValueLoss or HLGaussLoss.")
        quantiles, target = self._fit(ctx)
        error = quantiles.mean(-1) - target.mean(-1)
        return {"loss_qvalue": quantile_error(quantiles, target).sum(-1), "td_error": error, "target": target}


class CategoricalValueLoss(_DistributionLoss):
    """``loss_qvalue``: C51's cross-entropy against a distribution over atoms, summed over the members.

    Trains ``critics``: a :class:`~rlloss.CategoricalCritic` on a :class:`~rlloss.ProjectedQ`, or for discrete actions
    logits laid out as for :class:`QuantileLoss`, on a :class:`~rlloss.CategoricalDoubleQ`. Gives that cross-entropy as
    ``td_error``.
    """

    def __init__(
        self, critics: nn.Module, estimator: Estimator, *, reduction: Reduction = "mean", keys: Keys | None = None
    ) -> None:
        super().__init__(critics, estimator, reduction=reduction, keys=keys)
        if is_categorical(critics):
            ours = support_of(critics, "CategoricalValueLoss").cpu()
            if not ours.equal(getattr(estimator, "support", ours).to(ours)):
                raise ValueError("The estimator projects onto another support than the critics'. Give both the same.")

    def terms(self, ctx: Context) -> Terms:
        logits, target = self._fit(ctx)
        if logits.shape[-1] != target.shape[-1]:
            raise ValueError(
                f"The critics have {logits.shape[-1]} atoms, and the estimator's target {target.shape[-1]}. For a "
                "target of one number, use HLGaussLoss."
            )
        error = -(target * logits.log_softmax(-1)).sum(-1)
        return {"loss_qvalue": error.sum(-1), "td_error": error}


class HLGaussLoss(_DistributionLoss):
    """``loss_qvalue``: each member's cross-entropy against :func:`~rlloss.functional.hl_gauss` of the target, summed.

    Trains ``critics``, a :class:`~rlloss.CategoricalCritic`, on any estimator of one number per row. ``sigma`` is in
    bin widths. Gives the error of their means as ``td_error``, and the share of targets beyond the support as
    ``clipped``.
    """

    sigma: Tensor

    def __init__(
        self,
        critics: nn.Module,
        estimator: Estimator,
        *,
        sigma: float = 0.75,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(critics, estimator, reduction=reduction, keys=keys)
        support_of(critics, "HLGaussLoss")
        self.register_coefficient("sigma", sigma, 1e-6)

    def terms(self, ctx: Context) -> Terms:
        target, logits = ctx.target(self.estimator), member_logits(ctx, self.critics)
        support, q = support_of(self.critics, "HLGaussLoss"), q_values(ctx, self.critics, self.tensor_keys)
        check_is_scalar(self, target)
        target = ctx.as_column("the estimator's target", target, q.detach()[..., :1]).to(q.dtype)
        error = -(hl_gauss(target, support, self.sigma.to(q.dtype)) * logits.log_softmax(-1)).sum((-2, -1))
        clipped = (target < support[0]) | (target > support[-1])
        return {"loss_qvalue": error, "td_error": q - target, "target": target, "clipped": clipped.to(q.dtype)}
