"""The terms of TD-MPC2, each weighted by the depth of its row in the unroll."""

from typing import Any

import torch
from torch import Tensor

from rlloss.algorithms.tdmpc2.networks import RunningScale, bins_of, two_values
from rlloss.algorithms.tdmpc2.unroll import Unroll, outputs_of
from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Masked, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.functional.two_hot import symlog, two_hot_cross_entropy
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, under_next
from rlloss.plumbing.torchrl_internals import ensemble_logits


class _Unrolled(Loss):
    def __init__(self, unroll: Unroll) -> None:
        super().__init__()
        self.unroll = unroll

    @property
    def in_keys(self) -> list[Key]:
        return self.unroll.in_keys

    def _model(self) -> list[Any]:
        """What leads to a row's latent state."""
        return [self.unroll.encoder, *([self.unroll.dynamics] if self.unroll.horizon > 1 else [])]

    def _cross_entropy(self, ctx: Context, logits: Tensor, target: Tensor) -> Tensor:
        """Of ``[*batch, members, bins]`` against ``[*batch, 1]``, averaged over the members."""
        bins, target = bins_of(self.unroll.estimator.critics, logits), symlog(target).unsqueeze(-1)
        if logits.shape[-1] != len(bins):
            raise ValueError(
                f"The head of {type(self).__name__} writes {logits.shape[-1]} logits, and the critics have {len(bins)} "
                "bins. Give both the same number."
            )
        error = two_hot_cross_entropy(logits, target.expand(*logits.shape[:-1], 1), bins).mean(-2)
        return error * self.unroll(ctx).weight.to(error.dtype)


class ConsistencyLoss(_Unrolled):
    """``loss_consistency``: the squared error of the predicted latent state against the encoded next observation."""

    reads_final_observation = True

    def terms(self, ctx: Context) -> Terms:
        steps, encoder = self.unroll(ctx), self.unroll.encoder
        with torch.no_grad():
            after = ctx.following(encoder.in_keys, self.unroll.estimator.tensor_keys)
            target = stop_gradient(after.run(encoder)[encoder.out_keys[0]])
        error = (widen(steps.predicted) - target).square().mean(-1, keepdim=True)
        return {"loss_consistency": Masked(error * steps.weight.to(error.dtype), after.mask)}

    def trains(self) -> Routes:
        return {"loss_consistency": [self.unroll.encoder, self.unroll.dynamics]}


class LatentRewardLoss(_Unrolled):
    """``loss_reward``: the cross-entropy of the reward head against the two-hot symlog of the reward."""

    def __init__(self, unroll: Unroll, head: Any) -> None:
        super().__init__(unroll)
        self.head, dynamics = head, unroll.dynamics
        self.offered: list[Key] = [*dynamics.in_keys, *dynamics.out_keys[:1]]  # type: ignore[index, misc]
        if not set(head.in_keys) <= set(self.offered):
            raise ValueError(f"The reward head reads {head.in_keys}, and the dynamics have only {self.offered}.")

    def terms(self, ctx: Context) -> Terms:
        entries = dict(zip(self.offered, self.unroll(ctx)[:3], strict=True))
        logits = outputs_of(self.head, ctx, *(entries[key] for key in self.head.in_keys))[0]
        reward = ctx.column(under_next(self.unroll.estimator.tensor_keys.reward), logits[..., :1])
        return {"loss_reward": self._cross_entropy(ctx, logits.unsqueeze(-2), reward)}

    def trains(self) -> Routes:
        predicts = self.offered[2] in self.head.in_keys
        return {"loss_reward": [*self._model(), *([self.unroll.dynamics] if predicts else []), self.head]}


class LatentValueLoss(_Unrolled):
    """``loss_value``: the same for the critics, averaged over them, against the one-step target."""

    def terms(self, ctx: Context) -> Terms:
        estimator = self.unroll.estimator
        target, steps = ctx.target(estimator), self.unroll(ctx)
        error = self._cross_entropy(ctx, ensemble_logits(estimator.critics, steps.latent, steps.action), target)
        return {"loss_value": error, "target": target}

    def trains(self) -> Routes:
        return {"loss_value": [*self._model(), self.unroll.estimator.critics]}


class PriorLoss(_Unrolled):
    """``loss_actor``: minus the scaled value and entropy of the prior's action, in each state of the unroll."""

    entropy_coeff: Tensor

    def __init__(self, unroll: Unroll, entropy_coeff: float) -> None:
        super().__init__(unroll)
        self.scale = RunningScale().to(device_of(unroll.encoder))
        self.register_coefficient("entropy_coeff", entropy_coeff)

    def terms(self, ctx: Context) -> Terms:
        steps, estimator, horizon = self.unroll(ctx), self.unroll.estimator, self.unroll.horizon
        latents = stop_gradient(torch.stack([steps.latent, steps.predicted], -2))
        action, _, _, entropy, scaled_entropy = outputs_of(estimator.prior, ctx, latents)[:5]
        q, is_start = two_values(estimator.critics, latents, action, "frozen").mean(-1), steps.is_start[..., 0]
        scale = self.scale(q[..., 0], is_start if ctx.mask is None else is_start & ctx.mask)
        own, predicted = (q / scale + self.entropy_coeff.to(q.dtype) * scaled_entropy[..., 0]).unbind(-1)
        # Each row answers for the state that it predicts, and the first for its own too: one more state than rows.
        gain = own.where(is_start, 0.0) + (self.unroll.rho * steps.weight[..., 0]).to(q.dtype) * predicted
        return {"loss_actor": gain * -(horizon / (horizon + 1)), "entropy": entropy[..., 0, :], "scale": scale}

    def trains(self) -> Routes:
        return {"loss_actor": [self.unroll.estimator.prior]}
