"""Terms that fit a value function to a target."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.batch.episodes import read_terminated
from rlloss.batch.successors import successors
from rlloss.core.action_values import CriticKeys, is_discrete, q_values
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.core.trust_region import Closure, Region
from rlloss.functional.distributional import huber
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_dtype
from rlloss.functional.statistics import explained_variance
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.keys import Key, Keys, missing_key, under_next


def check_is_scalar(term: Any, target: Tensor) -> Tensor:
    """``target``, unless the estimator of ``term`` gives a distribution over its support."""
    if (support := getattr(term.estimator, "support", None)) is not None and target.shape[-1] == len(support):
        raise TypeError(
            f"{type(term.estimator).__name__} gives a distribution, and {type(term).__name__} fits one number. Use "
            "CategoricalValueLoss with it, or an estimator such as ClippedDoubleQ."
        )
    return target


class QValueLoss(Loss):
    """``loss_qvalue``: the error of each critic against the estimator's target, summed over the members.

    Trains ``critics``, and gives ``td_error``. They write ``state_action_value`` for the action that they read, or
    ``action_value`` for every discrete action. ``error`` is ``"squared"`` or ``"huber"``. With ``None`` for the
    estimator, it reads the stored ``value_target``.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys, CriticKeys):
        value_target: Key = "value_target"

    error = "squared"

    def __init__(
        self,
        critics: nn.Module,
        estimator: Estimator | None,
        *,
        error: Literal["squared", "huber"] = "squared",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("critics", critics)
        if estimator is not None:
            check_estimator_type(estimator)
        if error not in ("squared", "huber"):
            raise ValueError(f"error must be 'squared' or 'huber', not {error!r}.")
        self.critics, self.estimator, self.error = critics, estimator, error

    def reads(self) -> list[Key]:
        target = [self.tensor_keys.value_target] if self.estimator is None else []
        return target + ([self.tensor_keys.action] if is_discrete(self.critics, self.tensor_keys) else [])

    def _target(self, ctx: Context) -> tuple[Key, Tensor]:
        if self.estimator is not None:
            return "the estimator's target", check_is_scalar(self, ctx.target(self.estimator))
        if ctx.get(key := self.tensor_keys.value_target) is None:
            advice = "Run the estimator on the rollout before shuffling it, or name the entry with set_keys."
            raise missing_key(key, ctx.batch, advice)
        return key, stop_gradient(ctx.column(key))

    def values(self, ctx: Context) -> Tensor:
        """What is fitted to the target: each member's value of the stored action, ``[*batch, *agents, members]``."""
        return q_values(ctx, self.critics, self.tensor_keys)

    def terms(self, ctx: Context) -> Terms:
        name, target = self._target(ctx)
        q = self.values(ctx)
        is_column = target.shape == (*q.shape[:-1], 1)
        error = q - as_dtype(target if is_column else ctx.as_column(name, target, q.detach()[..., :1]), q.dtype)
        loss = huber(error) if self.error == "huber" else error.square()
        return {"loss_qvalue": loss.sum(-1), "td_error": error, "target": target}

    def diagnose(self, ctx: Context) -> Terms:
        metrics = {} if self.estimator is None else self._next_values(ctx, self.estimator)
        for member, q in enumerate(self.values(ctx).unbind(-1)):
            metrics |= ctx.summary(q, f"q{member}")
        return metrics

    def _next_values(self, ctx: Context, estimator: Estimator) -> dict[str, Tensor]:
        keys = estimator.tensor_keys
        # The true successors, which the target itself never evaluates after a termination.
        estimator._complete(ctx)
        next_value = estimator.next_value(ctx, successors(ctx, keys, None))
        terminated = read_terminated(ctx, keys, next_value)
        return {
            "reward": ctx.column(under_next(keys.reward)),
            "next_max_terminal": ctx.max(next_value, terminated & next_value.isfinite()),
            "next_max_other": ctx.max(next_value, ~terminated),
        }

    def trains(self) -> Routes:
        return {"loss_qvalue": [self.critics]}


class ValueLoss(Loss):
    """``loss_value``: the squared error of a state value against a target. Trains ``value``, and gives ``td_error``.

    Args:
        value: The network that writes ``state_value``.
        estimator: Computes the target in each call. ``None`` reads the stored ``value_target``.
        clip: PPO's value clipping: take the larger of that error and the error of a value kept within ``clip`` of
            the stored ``state_value``.
        keys: ``value`` names what the network writes. ``old_value`` names the stored value, if that is elsewhere.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        value: Key = "state_value"
        value_target: Key = "value_target"
        old_value: Key | None = None

    clip: Tensor | None

    def __init__(
        self,
        value: nn.Module,
        estimator: Estimator | None = None,
        *,
        clip: float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_keyed("value", value)
        if estimator is not None:
            check_estimator_type(estimator)
        self.value, self.estimator = value, estimator
        if clip is None:
            self.clip = None
        else:
            self.register_coefficient("clip", clip)

    def reads(self) -> list[Key]:
        target = [self.tensor_keys.value_target] if self.estimator is None else []
        return target + ([] if self.clip is None else [self._old_key])

    @property
    def _old_key(self) -> Key:
        return self.tensor_keys.old_value or self.tensor_keys.value

    def prediction(self, ctx: Context) -> Tensor:
        """The value, ``[*batch, *agents, 1]``."""
        keys = self.tensor_keys
        vector = keys.value_target if self.estimator is None else under_next(self.estimator.tensor_keys.reward)
        return ctx.value_of(self.value, ctx.run(self.value), keys.value, ctx.get(vector))

    def prediction_and_target(self, ctx: Context) -> tuple[Tensor, Tensor]:
        """The value and its constant target, both ``[*batch, *agents, 1]``."""
        keys, value = self.tensor_keys, self.prediction(ctx)
        if self.estimator is not None:
            return value, ctx.as_column("the estimator's target", ctx.target(self.estimator), value).to(value.dtype)
        if ctx.get(keys.value_target) is None:
            advice = "Run GAE on the rollout before shuffling it, pass an estimator, or name the entry with set_keys."
            raise missing_key(keys.value_target, ctx.batch, advice)
        return value, stop_gradient(ctx.column(keys.value_target, value))

    def terms(self, ctx: Context) -> Terms:
        value, target = self.prediction_and_target(ctx)
        error = value - target
        loss = error.square()
        if self.clip is not None:
            old = stop_gradient(ctx.column(self._old_key, value))
            loss = torch.maximum(loss, (old + (value - old).clamp(-self.clip, self.clip) - target).square())
        return {"loss_value": loss, "td_error": error}

    def diagnose(self, ctx: Context) -> Terms:
        value, target = self.prediction_and_target(ctx)
        # The stored value is the prediction from before this round of updates.
        key = self._old_key
        before = value if ctx.get(key) is None else ctx.column(key, value)
        explained = explained_variance(before, target, ctx.mask_for(target))
        return {"explained_variance": explained, "target": target, **ctx.summary(value, "value")}

    def trains(self) -> Routes:
        return {"loss_value": [self.value]}

    def closure(self, batch: TensorDictBase) -> Closure:
        """What a trust-region optimiser's ``step`` takes: half the mean of ``loss_value`` on ``batch``.

        The network counts as the Gaussian ``N(V(s), 1)``, so a step's KL divergence is half the mean squared change of
        the value. The targets do not enter the curvature.
        """
        return partial(ValueRegion, self, self.context(batch))


class ValueRegion(Region):
    loss: ValueLoss
    scale = 0.5

    def output(self, ctx: Context) -> Tensor:
        return self.loss.prediction(ctx).squeeze(-1)

    def divergence(self, new: Tensor) -> Tensor:
        return 0.5 * (new - self.old).square()

    def own_scores(self) -> list[Tensor]:
        # Only the noise's second moment enters the Fisher matrix. Random signs have the Gaussian's, and their squares
        # do not vary, so one draw is exact. Adding them to a large value first would round them.
        noise = torch.randint_like(self.old, 2) * 2 - 1
        return [-0.5 * (self.old - self.now + noise).square()]
