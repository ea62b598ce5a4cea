"""Rollouts of an actor inside a world model."""

from typing import Any, Literal, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlloss._torch import loop_step
from rlloss.algorithms.dreamer.networks import ScalarHead
from rlloss.algorithms.dreamer.world_model import Posterior, WorldModel, latent_batch
from rlloss.batch.context import Context, Supplied
from rlloss.core.estimator import Estimator, check_estimator_type
from rlloss.functional.categorical import draw_one_hot
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.networks.policies import check_stochastic, distribution
from rlloss.networks.scoring import action_shape, check_reparameterized, log_prob
from rlloss.plumbing.calls import call, output
from rlloss.plumbing.entries import put
from rlloss.plumbing.freezing import frozen, while_frozen
from rlloss.plumbing.keys import Key, under_next

Continuation = Literal["mode", "probability", "discount"]


class Dream(NamedTuple):
    """``H`` imagined actions from every step of a posterior. Tensors are ``[H or H + 1, *batch, steps, ...]``.

    Attributes:
        latent: The ``H + 1`` states; the first is the posterior's.
        probs: For each, the distribution that its ``z`` was drawn from.
        policies: The actor's ``H`` distributions, whose gradient reaches the actor alone.
        actions: Their samples; one-hot if discrete.
        reward: The ``H`` rewards, read at the successors.
        continuation: ``c`` at the ``H + 1`` states, a constant; a step's discount is gamma times its successor's.
        weight: The ``H`` trajectory weights, constants.
    """

    latent: Tensor
    probs: list[Tensor]
    policies: list[Any]
    actions: list[Tensor]
    reward: Tensor
    continuation: Tensor
    weight: Tensor


class Imagination(nn.Module):
    """Dreams ``horizon`` actions ahead from every posterior state of a batch, once per call for all terms::

        a[t] ~ actor(sg(x[t]))        x[t + 1] ~ prior(x[t], a[t])        d[t] = gamma * c[t + 1]
        G[t] = r[t + 1] + d[t] * ((1 - lmbda) * V(x[t + 1]) + lmbda * G[t + 1])        w[t] = c[0] * d[0] * ... * d[t-1]

    The world model and ``V`` are frozen. The rollout keeps a graph only if a term differentiates through it.

    Args:
        world_model: The model.
        actor: A stochastic actor that reads ``"latent"``.
        estimator: Gives ``G``, usually ``LambdaReturn(critic, gamma=1 - 1 / 333)``; with a ``Target`` of the critic,
            the slow critic bootstraps. With ``ClippedDoubleQ(actor, Target(critics), lmbda=0.95)``, twin action
            values do, at the actor's actions; :class:`~rlloss.ImaginedQValueLoss` trains those.
        horizon: The number of actions.
        continuation: What ``c`` is. ``"mode"``: 1 where the head's probability is above one half, and from the data
            at the start. ``"probability"``: that probability, and 1 at the start. ``"discount"``: the head has learned
            the discount itself, with ``ContinuationLoss(gamma=...)``, so its probability is ``d``, and ``w[0]``.
        sample: If false, take the prior's mode.
    """

    def __init__(
        self,
        world_model: WorldModel,
        actor: nn.Module,
        estimator: Estimator,
        *,
        horizon: int = 15,
        continuation: Continuation = "mode",
        sample: bool = True,
    ) -> None:
        super().__init__()
        check_stochastic(actor, "Imagination")
        check_estimator_type(estimator)
        if estimator.value is None and not hasattr(estimator, "critics"):
            raise ValueError(
                "Imagination needs an estimator with a state value or critics, such as LambdaReturn(critic)."
            )
        if getattr(estimator, "temperature", None) is not None:
            raise ValueError("A dream's return has no entropy in it. Use ImaginedPolicyLoss's entropy_coeff instead.")
        if horizon < 1:
            raise ValueError(f"horizon must be at least 1 action, not {horizon}.")
        if continuation not in ("mode", "probability", "discount"):
            raise ValueError(f"continuation must be 'mode', 'probability' or 'discount', not {continuation!r}.")
        if continuation == "discount" and world_model.continuation is None:
            raise ValueError("continuation='discount' reads the continuation head, and the world model has none.")
        self.world_model, self.actor, self.estimator = world_model, actor, estimator
        self.horizon, self.continuation, self.sample = horizon, continuation, sample

    @property
    def in_keys(self) -> list[Key]:
        return self.world_model.in_keys

    def dream(self, rows: Context) -> Dream:
        """The dream of a loss's context, which all terms share."""
        return rows.once(self._dream, rows)

    def _act(self, latent: Tensor, differentiable: bool) -> tuple[Any, Tensor]:
        policy: Any = distribution(self.actor, latent_batch(stop_gradient(latent)))
        code = self.world_model.rssm.action_code
        if code.discrete != hasattr(policy, "probs"):
            kind = "discrete" if code.discrete else "continuous"
            raise TypeError(f"The RSSM's actions are {kind}, and the actor gives {type(policy).__name__}.")
        shape = policy.probs.shape if code.discrete else action_shape(policy)
        if shape != (*latent.shape[:-1], code.size):
            raise ValueError(f"The RSSM's actions have size {code.size}, and the actor's have shape {list(shape)}.")
        if code.discrete:
            return policy, draw_one_hot(widen(policy.probs), straight_through=differentiable)
        if differentiable:
            check_reparameterized(policy, "A gradient through the imagined dynamics")
            return policy, policy.rsample()
        return policy, stop_gradient(policy.sample())

    def _dream(self, rows: Context) -> Dream:
        posterior, differentiable = self.world_model.posterior(rows), rows.differentiates(self)
        return while_frozen(self.world_model, lambda model: self._roll_out(model, posterior, differentiable))

    def _roll_out(self, model: WorldModel, posterior: Posterior, differentiable: bool) -> Dream:
        latents, probs = [stop_gradient(posterior.latent)], [stop_gradient(posterior.probs)]
        policies, actions = [], []
        for _ in range(self.horizon):
            with loop_step():
                policy, action = self._act(latents[-1], differentiable)
                code = model.rssm.action_code(action, action.ndim - 1)
                latent, prior = model.rssm.imagine(
                    latents[-1], code, mode=not self.sample, straight_through=differentiable
                )
            latents.append(latent)
            probs.append(prior)
            policies.append(policy)
            actions.append(action)
        latent = torch.stack(latents)
        reward = model.reward.predict(model.reward.outputs(latent_batch(latent[1:]))).squeeze(-1)
        continuation = stop_gradient(self._continuation(model, latent.detach(), posterior.terminated))
        discount = torch.cat([continuation[:1], continuation[1:-1] * self.estimator.gamma])
        return Dream(latent, probs, policies, actions, reward, continuation, discount.cumprod(0))

    def _continuation(self, model: WorldModel, latent: Tensor, terminated: Tensor) -> Tensor:
        dtype = widen(latent[..., :0]).dtype
        if self.continuation == "discount":
            discount = widen(model.continuation_logit(latent)).sigmoid()
            # The estimator multiplies by gamma, which the head's prediction holds already.
            return torch.cat([discount[:1], discount[1:] / self.estimator.gamma.clamp_min(1e-6)])
        start = (~terminated if self.continuation == "mode" else torch.ones_like(terminated)).to(dtype).unsqueeze(0)
        if model.continuation is None:
            return torch.cat([start, start.new_ones((self.horizon, *terminated.shape))])
        logit = widen(model.continuation_logit(latent[1:]))
        return torch.cat([start, (logit > 0).to(dtype) if self.continuation == "mode" else logit.sigmoid()])

    def log_prob(self, dream: Dream) -> Tensor:
        """The log-probability of each imagined action, held constant."""
        if self.world_model.rssm.action_code.discrete:
            probs = widen(torch.stack([policy.probs for policy in dream.policies]))
            return (probs * stop_gradient(torch.stack(dream.actions))).sum(-1).log()
        pairs = zip(dream.policies, dream.actions, strict=True)
        return torch.stack([log_prob(policy, stop_gradient(action)) for policy, action in pairs])

    def critic_outputs(self, rows: Context, critic: ScalarHead) -> Tensor:
        """The outputs of ``critic`` at the first ``H`` states, with a gradient to its parameters alone."""
        return rows.once(self._critic_outputs, rows, critic)

    def _critic_outputs(self, rows: Context, critic: ScalarHead) -> Tensor:
        return critic.outputs(latent_batch(stop_gradient(self.dream(rows).latent[:-1])))

    def value_of(self, network: Any, latent: Tensor) -> Tensor:
        """The prediction of the frozen ``network``, without a trailing 1."""
        result = call(frozen(network), latent_batch(latent))
        return widen(output(network, result, self.estimator.tensor_keys.value, "value")).reshape(latent.shape[:-1])

    def values(self, rows: Context) -> Tensor:
        """``V`` at the ``H + 1`` states."""
        return rows.once(self._values, rows)

    def _values(self, rows: Context) -> Tensor:
        network, latent = self.estimator.value, self.dream(rows).latent
        if network is None:
            states = Context(latent_batch(latent))
            return while_frozen(self.estimator, lambda each: each.next_value(states, states.batch)).squeeze(-1)
        if rows.differentiates(self) or not isinstance(network, ScalarHead):
            return self.value_of(network, latent)
        # No gradient is wanted, so the pass that trains the critic serves here too.
        known = network.predict(stop_gradient(self.critic_outputs(rows, network))).squeeze(-1)
        return torch.cat([known, self.value_of(network, latent[-1:])])

    def returns(self, rows: Context) -> Tensor:
        """``G`` at the first ``H`` states."""
        return rows.once(self._returns, rows)

    def _returns(self, rows: Context) -> Tensor:
        dream = self.dream(rows)
        value, reward, continuation = (x.movedim(0, -1) for x in (self.values(rows), dream.reward, dream.continuation))
        never = torch.zeros_like(reward, dtype=torch.bool)
        return self.estimate(value, reward, continuation[..., 1:], never).movedim(-1, 0)

    def estimate(
        self, value: Tensor, reward: Tensor, continuation: Tensor, terminated: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """The estimator's target for ``[..., n]`` transitions between ``[..., n + 1]`` states of known ``value``."""
        keys = self.estimator.tensor_keys
        td = TensorDict({"next": TensorDict(batch_size=reward.shape)}, reward.shape)
        put(td, keys.value, value[..., :-1, None])
        following = [
            (keys.value, value[..., 1:]),
            (keys.reward, reward),
            (keys.done, terminated),
            (keys.terminated, terminated),
        ]
        for key, x in following:
            put(td, under_next(key), x.unsqueeze(-1))
        supplied = Supplied(values=True, continuation=select(continuation.unsqueeze(-1), mask))
        return self.estimator.estimate(Context(td, mask=mask, mask_key=None, supplied=supplied)).squeeze(-1)
