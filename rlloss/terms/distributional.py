"""Terms that fit a distribution of returns."""

from dataclasses import dataclass

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import CriticKeys, by_member, by_outcome, chosen, is_discrete
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.distributional import quantile_error
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.keys import Key, Keys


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
        quantiles, target = self._fit(ctx)
        error = quantiles.mean(-1) - target.mean(-1)
        return {"loss_qvalue": quantile_error(quantiles, target).sum(-1), "td_error": error, "target": target}


class CategoricalValueLoss(_DistributionLoss):
    """``loss_qvalue``: C51's cross-entropy against the target of a :class:`~rlloss.CategoricalDoubleQ`.

    Trains ``critics``, which write logits over the atoms, laid out as for :class:`QuantileLoss`. Gives that
    cross-entropy as ``td_error``.
    """

    def terms(self, ctx: Context) -> Terms:
        logits, target = self._fit(ctx)
        if logits.shape[-1] != target.shape[-1]:
            raise ValueError(
                f"The critics have {logits.shape[-1]} atoms, and the estimator's target {target.shape[-1]}."
            )
        error = -(target * logits.log_softmax(-1)).sum(-1)
        return {"loss_qvalue": error.sum(-1), "td_error": error}
