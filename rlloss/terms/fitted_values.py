"""A state value learned from other policies' data."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.statistics import explained_variance
from rlloss.networks.policies import check_stochastic
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys, under_next
from rlloss.terms.importance import ImportanceRatio, check_ratio, weighted


class FittedValueLoss(Loss):
    """``loss_value``: ``rho * 0.5 * (V(s) - y)^2``, for a state value learned off-policy. Trains ``value``.

    ``y`` is the estimator's constant target. With a ``temperature``, each reward first gains ``alpha * H(s)``, the
    entropy in the row's own state, so a terminated row has it too. Gives ``td_error``.

    Args:
        value: The network that writes ``state_value``.
        estimator: Computes the target, usually ``OneStepBootstrap(Target(value))``.
        ratio: Weighs each row by its importance ratio.
        actor: With a ``temperature``: ``H`` is ``-log pi`` of a fresh action of this actor. To supply ``H`` in the
            batch instead, name it with ``keys={"entropy": ...}``.
        temperature: Makes the target soft.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        value: Key = "state_value"
        entropy: Key | None = None

    def __init__(
        self,
        value: nn.Module,
        estimator: Estimator,
        *,
        ratio: ImportanceRatio | None = None,
        actor: nn.Module | None = None,
        temperature: Temperature | float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("value", value)
        check_estimator_type(estimator)
        check_ratio(ratio)
        if actor is not None:
            check_stochastic(actor, "FittedValueLoss")
            if temperature is None:
                raise ValueError("FittedValueLoss uses actor only for the entropy of a soft target: add temperature.")
        self.value, self.estimator, self.ratio, self.actor = value, estimator, ratio, actor
        self.temperature = as_temperature(temperature, device_of(self))

    def _entropy(self, ctx: Context) -> Tensor:
        if (key := self.tensor_keys.entropy) is not None:
            return ctx.column(key)
        score = None if self.actor is None else ctx.sample(self.actor)[1]
        if score is None:
            raise ValueError("A soft target needs an entropy: pass a stochastic actor, or set_keys(entropy=...).")
        return -score.unsqueeze(-1)

    def _target(self, ctx: Context) -> Tensor:
        if self.temperature is None:
            return ctx.target(self.estimator)
        # In the reward, so that a multi-step estimator counts the entropy of every step.
        keys: Any = self.estimator.tensor_keys
        key = under_next(keys.reward)
        bonus = (self.temperature() * self._entropy(ctx)).detach()
        reward = ctx.column(key, bonus) + bonus
        return ctx.replacing({key: reward}).target(self.estimator)

    def _fit(self, ctx: Context) -> tuple[Tensor, Tensor]:
        value = ctx.value_of(self.value, ctx.run(self.value), self.tensor_keys.value)
        target = ctx.once(self._target, ctx)
        return value, ctx.as_column("the estimator's target", target, value).to(value.dtype)

    def terms(self, ctx: Context) -> Terms:
        value, target = self._fit(ctx)
        error = value - target
        return {"loss_value": weighted(ctx, self.ratio, 0.5 * error.square()), "td_error": error, "target": target}

    def diagnose(self, ctx: Context) -> Terms:
        value, target = self._fit(ctx)
        return {
            "explained_variance": explained_variance(value, target, ctx.mask_for(target)),
            **ctx.summary(value, "value"),
            **({} if self.ratio is None else self.ratio.diagnose(ctx)),
        }

    def trains(self) -> Routes:
        return {"loss_value": [self.value]}
