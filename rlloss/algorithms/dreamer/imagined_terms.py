"""The terms that train an actor and a critic in a world model's dreams."""

from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from rlloss.algorithms.dreamer.imagination import Imagination
from rlloss.algorithms.dreamer.model_terms import StepLoss
from rlloss.algorithms.dreamer.networks import ScalarHead, check_scalar_head
from rlloss.algorithms.dreamer.percentiles import PercentileNormalizer
from rlloss.algorithms.dreamer.world_model import WorldModel, latent_batch
from rlloss.batch.context import Context
from rlloss.core.loss import Routes
from rlloss.core.reduction import Terms
from rlloss.functional.categorical import categorical_entropy
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.statistics import explained_variance, masked_mean, summary
from rlloss.networks.scoring import entropy
from rlloss.plumbing.calls import call, check_keyed
from rlloss.plumbing.keys import Keys

Gradient = Literal["auto", "reinforce", "dynamics"]


class _DreamLoss(StepLoss):
    def __init__(self, imagination: Imagination, keys: Keys | None) -> None:
        super().__init__(keys=keys)
        if not isinstance(imagination, Imagination):
            raise TypeError(f"imagination must be an rlloss.Imagination, not a {type(imagination).__name__}.")
        self.imagination = imagination

    @property
    def world_model(self) -> WorldModel:  # type: ignore[override]
        return self.imagination.world_model

    def _starts(self, ctx: Context) -> Tensor:
        return self.posterior(ctx).layout.mask


class ImaginedPolicyLoss(_DreamLoss):
    """``loss_actor``: raise the imagined return ``G``. Trains the actor::

        advantage = (G - V) / scale
        J = log pi(sg(a)) * sg(advantage)   for "reinforce",        J = advantage   for "dynamics"
        loss = -mean(w * (J + entropy_coeff * H[pi] + state_entropy_coeff * H[z]))

    Args:
        imagination: The dream, and its returns and weights ``w``.
        gradient: ``"dynamics"`` differentiates through the frozen model and critic, with reparameterised or
            straight-through actions. ``"auto"`` is that for continuous actions, and ``"reinforce"`` for discrete ones.
        normalizer: Gives the ``scale``, after it has followed this call's returns. Without it the scale is 1.
        entropy_coeff: The weight of the actor's entropy.
        state_entropy_coeff: The weight of the entropy of the distribution that each ``z`` was drawn from, which
            reaches the actor through the dynamics.
    """

    entropy_coeff: Tensor
    state_entropy_coeff: Tensor

    def __init__(
        self,
        imagination: Imagination,
        *,
        gradient: Gradient = "auto",
        normalizer: PercentileNormalizer | None = None,
        entropy_coeff: float = 3e-4,
        state_entropy_coeff: float = 0.0,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(imagination, keys)
        if gradient not in ("auto", "reinforce", "dynamics"):
            raise ValueError(f"gradient must be 'auto', 'reinforce' or 'dynamics', not {gradient!r}.")
        if gradient == "auto":
            gradient = "reinforce" if self.world_model.rssm.action_code.discrete else "dynamics"
        self.gradient, self.normalizer = gradient, normalizer
        self.register_coefficient("entropy_coeff", entropy_coeff)
        self.register_coefficient("state_entropy_coeff", state_entropy_coeff)

    def differentiates(self, component: nn.Module) -> bool:
        return component is self.imagination and (self.gradient == "dynamics" or self.is_nonzero("state_entropy_coeff"))

    def _advantage(self, ctx: Context) -> Tensor:
        returns = self.imagination.returns(ctx)
        advantage = returns - self.imagination.values(ctx)[:-1]
        if self.normalizer is None:
            return advantage
        self.normalizer.update(returns.movedim(0, -1), self._starts(ctx))
        return advantage / self.normalizer().to(advantage.dtype)

    def _state_entropy(self, ctx: Context) -> Tensor:
        return categorical_entropy(torch.stack(self.imagination.dream(ctx).probs[:-1]))

    def terms(self, ctx: Context) -> Terms:
        if self.differentiates(self.imagination) and not ctx.differentiates(self.imagination):
            raise ValueError("This dream keeps no gradient: make the ImaginedPolicyLoss a part of the loss you call.")
        dream, starts = self.imagination.dream(ctx), self._starts(ctx)
        gain = ctx.once(self._advantage, ctx)
        if self.gradient == "reinforce":
            gain = self.imagination.log_prob(dream) * stop_gradient(gain)
        spread = torch.stack([entropy(policy) for policy in dream.policies])
        gain = gain + spread * self.entropy_coeff
        if self.is_nonzero("state_entropy_coeff"):
            gain = gain + self._state_entropy(ctx) * self.state_entropy_coeff
        return {
            "loss_actor": self.objective(ctx, -(dream.weight * gain).mean(0), starts),
            "entropy": masked_mean(spread.detach().mean(0), starts),
        }

    def diagnose(self, ctx: Context) -> Terms:
        dream, starts = self.imagination.dream(ctx), self._starts(ctx)
        metrics = {
            **summary(self.imagination.returns(ctx).movedim(0, -1), "return", starts),
            **summary(ctx.once(self._advantage, ctx).movedim(0, -1), "advantage", starts),
            "reward": masked_mean(dream.reward.mean(0), starts),
            "weight": masked_mean(dream.weight.mean(0), starts),
            "state_entropy": masked_mean(self._state_entropy(ctx).mean(0), starts),
        }
        if (normalizer := self.normalizer) is not None:
            metrics |= {"low": normalizer.low.float(), "high": normalizer.high.float(), "scale": normalizer().float()}
        return metrics

    def trains(self) -> Routes:
        return {"loss_actor": [self.imagination.actor]}


class _CriticLoss(_DreamLoss):
    def __init__(
        self, critic: ScalarHead, imagination: Imagination, *, slow: nn.Module | None = None, keys: Keys | None = None
    ) -> None:
        super().__init__(imagination, keys)
        check_scalar_head("critic", critic)
        self.critic, self.slow = critic, slow

    def _errors(self, outputs: Tensor, latent: Tensor, target: Tensor) -> Tensor:
        """The critic's loss against the target and, if there is one, against the slow critic: ``[..., 1 or 2]``."""
        slow = [] if self.slow is None else [self.imagination.value_of(self.slow, latent.detach())]
        return self.critic.errors(outputs, torch.stack([target, *slow], -1).detach())

    def _terms(self, ctx: Context, name: str, errors: Tensor, mask: Tensor) -> Terms:
        terms = {name: self.objective(ctx, errors.sum(-1), mask)}
        for metric, error in zip(("error", "slow_error"), errors.detach().unbind(-1), strict=False):
            terms[metric] = masked_mean(error, mask)
        return terms


class ImaginedValueLoss(_CriticLoss):
    """``loss_critic``: fit the critic to the imagined returns ``G``. Trains the critic::

        loss = mean(w * (error(critic(sg(x)), sg(G)) + error(critic(sg(x)), slow(x))))

    Args:
        critic: A :class:`~rlloss.modules.TwoHotHead` or :class:`~rlloss.modules.SymlogHead`, whose loss is ``error``.
        imagination: The dream, and its returns and weights ``w``.
        slow: A :class:`~rlloss.Target` of the critic, as a regulariser. Without it there is no second term.
    """

    def terms(self, ctx: Context) -> Terms:
        imagination = self.imagination
        dream = imagination.dream(ctx)
        errors = self._errors(imagination.critic_outputs(ctx, self.critic), dream.latent[:-1], imagination.returns(ctx))
        return self._terms(ctx, "loss_critic", (errors * dream.weight.unsqueeze(-1)).mean(0), self._starts(ctx))

    def diagnose(self, ctx: Context) -> Terms:
        value = self.critic.predict(self.imagination.critic_outputs(ctx, self.critic)).squeeze(-1).movedim(0, -1)
        returns, starts = self.imagination.returns(ctx).movedim(0, -1), self._starts(ctx)
        return {"explained_variance": explained_variance(value, returns, starts), **summary(value, "value", starts)}

    def trains(self) -> Routes:
        return {"loss_critic": [self.critic]}


class ReplayValueLoss(_CriticLoss):
    """``loss_replay_critic``: the same two errors as :class:`ImaginedValueLoss`, unweighted, on the replayed states.

    The target is what the imagination's estimator makes of the real rewards and endings, with the imagined return
    from each next state as its value. The last step of each episode and window has no successor, and is left out.
    Trains the critic, the encoder and the RSSM.
    """

    def terms(self, ctx: Context) -> Terms:
        posterior = self.posterior(ctx)
        followed = (posterior.layout.mask & ~posterior.layout.first)[..., 1:]
        reward = posterior.reward[..., 1:, 0]
        bootstrap = self.imagination.returns(ctx)[0].detach()
        target = self.imagination.estimate(
            bootstrap, reward, torch.ones_like(reward), posterior.terminated[..., 1:], followed
        )
        latent = posterior.latent[..., :-1, :]
        errors = self._errors(self.critic.outputs(latent_batch(latent)), latent, target)
        return self._terms(ctx, "loss_replay_critic", errors, followed)

    def trains(self) -> Routes:
        return {"loss_replay_critic": [self.critic, *self._filter()]}


class ImaginedQValueLoss(_DreamLoss):
    """``loss_qvalue``: ``mean(w * sum_i (Q_i(x, a) - G)^2)`` for the dream's own actions. Trains ``critics``.

    They read ``"latent"`` and ``"action"``, which is one-hot if discrete, and write ``state_action_value``.
    """

    def __init__(self, critics: nn.Module, imagination: Imagination, *, keys: Keys | None = None) -> None:
        super().__init__(imagination, keys)
        check_keyed("critics", critics)
        self.critics = critics

    def terms(self, ctx: Context) -> Terms:
        dream, keys = self.imagination.dream(ctx), cast(Any, self.imagination.estimator.tensor_keys)
        steps = latent_batch(stop_gradient(dream.latent[:-1])).set("action", stop_gradient(torch.stack(dream.actions)))
        q = ctx.columns_of(self.critics, call(self.critics, steps), keys.state_action_value, "state_action_value")
        error = (q - stop_gradient(self.imagination.returns(ctx)).unsqueeze(-1)).square().sum(-1)
        return {"loss_qvalue": self.objective(ctx, (dream.weight * error).mean(0), self._starts(ctx))}

    def trains(self) -> Routes:
        return {"loss_qvalue": [self.critics]}
