"""Maximum a posteriori policy optimisation."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Independent, Normal

from rlloss.batch.context import Context
from rlloss.core.action_values import (
    CriticKeys,
    action_probabilities,
    by_member,
    is_categorical,
    is_discrete,
    member_values,
)
from rlloss.core.compose import Compose
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.estimators.discrete import ExpectedQ
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.estimators.projected import ProjectedQ
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.distributions import Gaussian, TanhGaussian
from rlloss.networks.multiplier import Multiplier
from rlloss.networks.policies import check_stochastic
from rlloss.networks.targets import Target
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys, unique
from rlloss.terms.constrained import Constrained
from rlloss.terms.critics import QValueLoss
from rlloss.terms.distributional import CategoricalValueLoss


def _moments(ctx: Context, actor: Any) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of a Gaussian actor, before any tanh."""
    dist: Any = ctx.dist(actor)
    if isinstance(dist, Independent) and type(dist.base_dist) is Normal:
        dist = Gaussian(dist.base_dist.loc, dist.base_dist.scale)
    if not isinstance(dist, Gaussian | TanhGaussian):
        raise TypeError(
            f"MPO needs a diagonal Gaussian for continuous actions, with or without a tanh, not a "
            f"{type(dist).__name__}. For discrete ones, the critics write action_value."
        )
    return dist.loc, dist.scale


class _NearOld(Loss):
    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys, CriticKeys):
        pass

    def __init__(self, actor: nn.Module, old: nn.Module) -> None:
        super().__init__()
        self.actor: Any = check_stochastic(actor, "MPO")
        self.old = old

    def reads(self) -> list[Key]:
        return []


class OldPolicyKL(_NearOld):
    """``loss_kl``: KL(old || actor). Trains ``actor``.

    For a Gaussian it has an entry for each dimension of the action, in which only the ``"mean"`` or the ``"std"`` is
    the actor's.
    """

    def __init__(self, actor: nn.Module, old: nn.Module, of: Literal["mean", "std", "probs"]) -> None:
        super().__init__(actor, old)
        self.of = of

    def terms(self, ctx: Context) -> Terms:
        if self.of == "probs":
            key = self.tensor_keys.action_mask
            probs, old = map(stop_gradient, action_probabilities(ctx, self.old, key)[:2])
            return {"loss_kl": (probs * (old - action_probabilities(ctx, self.actor, key)[1])).sum(-1)}
        (mean, std), (old_mean, old_std) = _moments(ctx, self.actor), map(stop_gradient, _moments(ctx, self.old))
        if self.of == "mean":
            return {"loss_kl": 0.5 * ((mean - old_mean) / old_std).square()}
        change = (old_std / std).log()
        # The usual form cancels to float32's rounding at a limit of 1e-6.
        return {"loss_kl": 0.5 * (2 * change).expm1() - change}

    def trains(self) -> Routes:
        return {"loss_kl": [self.actor]}


class ReweightedPolicyLoss(_NearOld):
    """MPO's two steps. Actions of ``old`` get the weights ``softmax(Q / eta)``, and ``actor`` is fitted to them.

    ``loss_policy`` trains ``actor``. ``loss_temperature`` is the dual that trains ``eta``, so that the weights stay
    within a KL divergence of ``epsilon`` from ``old``. That divergence is the metric ``kl``.
    """

    epsilon: Tensor

    def __init__(self, actor: nn.Module, old: nn.Module, critics: nn.Module, *, epsilon: float, samples: int) -> None:
        super().__init__(actor, old)
        self.critics, self.samples = check_keyed("critics", critics), check_count("samples", samples)
        if samples < 2:
            raise ValueError("MPO weighs actions against each other, so samples must be at least 2.")
        self.temperature = Multiplier().to(device_of(self))
        self.register_coefficient("epsilon", epsilon)

    @property
    def in_keys(self) -> list[Key]:
        return unique([*self.actor.in_keys, *(key for key in self.critics.in_keys if key != self.tensor_keys.action)])

    def _every_action(self, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        """For each action, in the last dimension: its value, its old log-probability, and its new one."""
        keys = self.tensor_keys
        _, old, legal = action_probabilities(ctx, self.old, keys.action_mask)
        q = by_member(ctx, self.critics, keys.action_value).amin(-2)
        q = torch.where(legal, q, q.masked_fill(~legal, -math.inf).amax(-1, keepdim=True))
        return q, old.masked_fill(~legal, -math.inf), action_probabilities(ctx, self.actor, keys.action_mask)[1]

    def _drawn_actions(self, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        """The same for draws from the old policy. A tanh adds only a constant to their log-probability."""
        keys, old = self.tensor_keys, ctx.dist(self.old)
        (mean, std), (old_mean, old_std) = _moments(ctx, self.actor), map(stop_gradient, _moments(ctx, self.old))
        x = Gaussian(old_mean, old_std).rsample((self.samples,))
        action = old.squash(x) if isinstance(old, TanhGaussian) else x.to(old.mean.dtype)
        result = ctx.over(ctx.batch.expand(self.samples, *ctx.shape)).run(self.critics, {keys.action: action})
        q = member_values(ctx, self.critics, result, keys.state_action_value).amin(-1)
        score = Gaussian(mean, old_std).log_prob(x) + Gaussian(old_mean, std).log_prob(x)
        if q.shape != score.shape:
            raise ValueError(
                f"The critics give values {list(q.shape)} for actions {list(x.shape)}: one each is needed."
            )
        q = q.movedim(0, -1)
        return q, torch.full_like(q, -math.log(self.samples)), score.movedim(0, -1)

    def terms(self, ctx: Context) -> Terms:
        discrete = is_discrete(self.critics, self.tensor_keys)
        q, prior, score = self._every_action(ctx) if discrete else self._drawn_actions(ctx)
        q, prior, eta = stop_gradient(q), stop_gradient(prior), self.temperature().to(q.dtype) + 1e-8
        best = q.amax(-1, keepdim=True)  # Taken out, or a small temperature would round the differences away.
        gain = (q - best) / eta
        level = (prior + gain).logsumexp(-1, keepdim=True)
        weight = stop_gradient((prior + gain - level).exp())
        return {
            "loss_policy": -(weight * score).sum(-1),
            "loss_temperature": eta * (self.epsilon.to(q.dtype) + level) + best,
            "temperature": eta,
            "kl": (weight * (gain - level)).sum(-1),
        }

    def trains(self) -> Routes:
        return {"loss_policy": [self.actor], "loss_temperature": [self.temperature]}


class MPOLoss(Compose):
    """MPO, for Gaussian or discrete actors: the parts ``qvalue``, ``actor``, and ``mean`` and ``std``, or ``kl``.

    The last are :class:`~rlloss.Constrained` KL divergences from the target actor. Give the :meth:`duals` a higher
    learning rate than the networks, such as 1e-2.

    Args:
        actor: A diagonal Gaussian, with or without a tanh, or a categorical actor.
        critics: They read a continuous action, as a :class:`~rlloss.CategoricalCritic` may, or write ``action_value``.
            Of several members the smallest counts.
        action_size: The length of a continuous action. Leave it out for discrete ones.
        gamma: The discount factor.
        epsilon: The KL divergence that the actions' weights may have from the target actor.
        kl_limit: The limit on the actor's KL divergence: for a Gaussian, of the mean in each dimension.
        std_kl_limit: The same for the standard deviation.
        samples: The continuous actions drawn for each row.
        qvalue: Your own term for ``critics``, such as one on :class:`~rlloss.Retrace`, in place of the one-step one.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        action_size: int | None = None,
        gamma: float = 0.99,
        epsilon: float = 0.1,
        kl_limit: float = 0.0025,
        std_kl_limit: float = 1e-6,
        samples: int = 20,
        qvalue: Loss | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        named = CriticKeys(**{name: key for name, key in (keys or {}).items() if key and hasattr(CriticKeys, name)})
        if is_discrete(check_keyed("critics", critics), named) != (action_size is None):
            raise ValueError("Give action_size if the critics read a continuous action, and only then.")
        old, slow = Target(actor), Target(critics)
        if qvalue is None and is_categorical(critics):
            qvalue = CategoricalValueLoss(critics, ProjectedQ(old, slow, gamma=gamma))
        elif qvalue is None:
            qvalue = QValueLoss(critics, (ExpectedQ if action_size is None else ClippedDoubleQ)(old, slow, gamma=gamma))
        parts = {"qvalue": qvalue, "actor": ReweightedPolicyLoss(actor, old, slow, epsilon=epsilon, samples=samples)}
        if action_size is None:
            parts["kl"] = Constrained(OldPolicyKL(actor, old, "probs"), kl_limit)
        else:
            parts["mean"] = Constrained(OldPolicyKL(actor, old, "mean"), kl_limit, size=action_size)
            parts["std"] = Constrained(OldPolicyKL(actor, old, "std"), std_kl_limit, initial=10.0, size=action_size)
        super().__init__(parts, reduction=reduction, keys=keys)

    def duals(self) -> list[nn.Parameter]:
        """The parameters of the temperature and the multipliers, which are among the ``trained_parameters()``."""
        return [p for module in self.modules() if isinstance(module, Multiplier) for p in module.parameters()]
