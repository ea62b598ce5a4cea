"""Flow Q-learning."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import FlowMatchingPolicy, OneStepPolicy

from rlloss.batch.context import Context
from rlloss.batch.stored_actions import check_within_bounds
from rlloss.core.action_values import member_values
from rlloss.core.compose import Compose
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.networks.targets import Target
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, Keys, unique
from rlloss.terms.critics import QValueLoss


class FromNoise(TensorDictModuleBase):
    """One of TorchRL's flow policies, perhaps behind encoders, which draws its noise anew whatever the batch holds."""

    def __init__(self, policy: Any, kind: type) -> None:
        super().__init__()
        *encoders, last = list(policy) if isinstance(policy, TensorDictSequential) else [policy]
        if not isinstance(last, kind):
            raise TypeError(f"FQL needs TorchRL's {kind.__name__} here, or a sequence that ends in one.")
        head: Any = last
        self.encoder = TensorDictSequential(*encoders) if encoders else None
        self.model, self.feature_key = head.module, head.in_keys[0]
        self.in_keys = [key for key in policy.in_keys if key not in head.in_keys[1:]]
        self.out_keys = list(head.out_keys)

    def features(self, ctx: Context) -> Tensor:
        return ctx[self.feature_key] if self.encoder is None else ctx.run(self.encoder)[self.feature_key]

    def clamp(self, action: Tensor) -> Tensor:
        return action.clamp(self.model.low.to(action.dtype), self.model.high.to(action.dtype))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        encoded = tensordict if self.encoder is None else self.encoder(tensordict.copy())
        return tensordict.set(self.out_keys[0], self.model(encoded[self.feature_key]))


class FlowMatchingLoss(Loss):
    """``loss_flow``: the squared error of the velocity on a straight path from noise to the logged action."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"

    def __init__(self, flow: FromNoise) -> None:
        super().__init__()
        self.flow = flow

    def reads(self) -> list[Key]:
        return [self.tensor_keys.action]

    def terms(self, ctx: Context) -> Terms:
        features, action = self.flow.features(ctx), ctx[self.tensor_keys.action]
        if action.shape != (shape := (*features.shape[:-1], self.flow.model.action_dim)):
            raise ValueError(
                f"{self.tensor_keys.action!r} has shape {list(action.shape)}, not the flow's {list(shape)}."
            )
        check_within_bounds(ctx, (self.flow.model.low, self.flow.model.high), self.tensor_keys.action, action)
        action = action.to(widen(features).dtype)
        noise, time = torch.randn_like(action), torch.rand_like(action[..., :1])
        between = (1 - time) * noise + time * action
        velocity = self.flow.model.velocity(features, between.to(features.dtype), time.to(features.dtype))
        return {"loss_flow": (velocity - (action - noise)).square().mean(-1)}

    def trains(self) -> Routes:
        return {"loss_flow": [self.flow]}


class OneStepPolicyLoss(Loss):
    """``loss_actor``: ``alpha`` times the squared distance to the flow's action for the same noise, less the mean Q."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    alpha: Tensor

    def __init__(
        self, flow: FromNoise, critics: nn.Module, estimator: ClippedDoubleQ, alpha: float, normalize: bool
    ) -> None:
        super().__init__()
        self.actor: Any = estimator.actor
        self.flow, self.critics, self.estimator, self.normalize = flow, critics, estimator, normalize
        self.register_coefficient("alpha", alpha)

    @property
    def in_keys(self) -> list[Key]:
        return unique(key for key in super().in_keys if key != self.tensor_keys.action)

    def terms(self, ctx: Context) -> Terms:
        keys, features = self.tensor_keys, self.actor.features(ctx)
        noise = features.new_empty((*features.shape[:-1], self.actor.model.action_dim)).normal_()
        with torch.no_grad():
            # The plain loop: the model's own scan is slower on small networks, and cannot be traced.
            taught = stop_gradient(self.flow.clamp(self.flow.model.euler(self.flow.features(ctx), noise)))
        action = self.actor.model(features, noise, clamp=False)
        result = ctx.run(frozen(self.critics), {keys.action: self.actor.clamp(action)})
        q = member_values(ctx, self.critics, result, keys.state_action_value).mean(-1, keepdim=True)
        distance = ctx.as_column("the actions' distance", (widen(action) - taught).square().mean(-1, keepdim=True), q)
        scale: Tensor | float = 1.0
        if self.normalize:
            self.estimator.successors(ctx)  # It may leave rows out, which must not enter the mean.
            scale = stop_gradient(ctx.mean(q.detach().abs()).clamp_min(1e-7))
        return {"loss_actor": self.alpha.to(q.dtype) * distance - q / scale, "distillation": distance, "q": q}

    def trains(self) -> Routes:
        return {"loss_actor": [self.actor]}


class MeanQValueLoss(QValueLoss):
    """:class:`~rlloss.QValueLoss`, averaged over the members."""

    def terms(self, ctx: Context) -> Terms:
        terms: Any = super().terms(ctx)
        return terms | {"loss_qvalue": terms["loss_qvalue"] / terms["td_error"].shape[-1]}


class FQLLoss(Compose):
    """Flow Q-learning, from a log: ``loss_flow``, ``loss_actor`` and ``loss_qvalue``.

    Args:
        flow: TorchRL's ``FlowMatchingPolicy``, which learns the log's actions. Encoders may precede it in a
            ``TensorDictSequential``.
        actor: Its ``OneStepPolicy``, likewise, which follows the flow and maximises Q. This is what acts.
        critics: The action values, usually an :class:`~rlloss.Ensemble` of two.
        alpha: The weight of the actor's distance to the flow.
        gamma: The discount factor.
        aggregate: The target takes the critics' ``"mean"`` or their ``"min"``.
        normalize: Divide the actor's Q by its mean magnitude, so that ``alpha`` does not depend on the rewards' unit.
    """

    def __init__(
        self,
        flow: nn.Module,
        actor: nn.Module,
        critics: nn.Module,
        *,
        alpha: float = 10.0,
        gamma: float = 0.99,
        aggregate: Literal["mean", "min"] = "mean",
        normalize: bool = False,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        check_keyed("critics", critics)
        teacher, student = FromNoise(flow, FlowMatchingPolicy), FromNoise(actor, OneStepPolicy)
        target = ClippedDoubleQ(student, Target(critics), gamma=gamma, aggregate=aggregate)
        parts = {
            "flow": FlowMatchingLoss(teacher),
            "actor": OneStepPolicyLoss(teacher, critics, target, alpha, normalize),
            "qvalue": MeanQValueLoss(critics, target),
        }
        super().__init__(parts, reduction=reduction, keys=keys)
