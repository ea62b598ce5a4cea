"""The terms that train a world model."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rlloss.algorithms.dreamer.world_model import Posterior, WorldModel, latent_batch
from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Terms
from rlloss.functional.categorical import categorical_entropy, categorical_kl
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import masked_mean
from rlloss.plumbing.keys import Key, Keys


class StepLoss(Loss):
    """A term over a world model's arrival steps. They are not the batch's rows, so it gives means only."""

    reads_final_observation = True
    world_model: WorldModel

    @property
    def in_keys(self) -> list[Key]:
        return self.world_model.in_keys

    def posterior(self, ctx: Context) -> Posterior:
        return self.world_model.posterior(ctx)

    def objective(self, ctx: Context, x: Tensor, mask: Tensor) -> Tensor:
        """The mean of ``x`` over the steps in ``mask``, each with its row's priority weight."""
        weight = self.priority_weight(ctx)
        if weight is not None:
            weight = self.posterior(ctx).layout.take(weight)[..., : mask.shape[-1]]
        return masked_mean(x, mask, weight)

    def _filter(self) -> list[nn.Module]:
        """The networks that the posterior depends on."""
        return [self.world_model.encoder, self.world_model.rssm]


class _ModelLoss(StepLoss):
    def __init__(self, world_model: WorldModel, *, keys: Keys | None = None) -> None:
        super().__init__(keys=keys)
        if not isinstance(world_model, WorldModel):
            raise TypeError(f"world_model must be an rlloss.WorldModel, not a {type(world_model).__name__}.")
        self.world_model = world_model


class ReconstructionLoss(_ModelLoss):
    """``loss_reconstruction``: the decoder's squared error, summed over each observation and over the keys.

    Images are compared in [0, 1], and vectors after ``symlog``. Trains the encoder, the RSSM and the decoder.
    """

    def _errors(self, ctx: Context) -> dict[Key, Tensor]:
        posterior, errors = self.posterior(ctx), {}
        for key, prediction in self.world_model.decoded(posterior.latent).items():
            target = stop_gradient(posterior.observations[key])
            if prediction.shape != target.shape:
                steps = posterior.seen.ndim
                raise ValueError(
                    f"The decoder gives {key!r} the shape {list(prediction.shape[steps:])}, and one observation has "
                    f"the shape {list(target.shape[steps:])}."
                )
            errors[key] = (widen(prediction) - target).square().flatten(posterior.seen.ndim).sum(-1)
        return errors

    def terms(self, ctx: Context) -> Terms:
        posterior, (first, *others) = self.posterior(ctx), ctx.once(self._errors, ctx).values()
        error = sum(others, first)
        return {
            "loss_reconstruction": self.objective(ctx, error, posterior.seen),
            "error": masked_mean(error.detach(), posterior.seen),
            "dropped_steps": masked_mean(posterior.layout.dropped),
        }

    def diagnose(self, ctx: Context) -> Terms:
        seen, errors = self.posterior(ctx).seen, ctx.once(self._errors, ctx)
        names = [key if isinstance(key, str) else "_".join(key) for key in errors]
        return {f"error_{name}": masked_mean(x, seen) for name, x in zip(names, errors.values(), strict=True)}

    def trains(self) -> Routes:
        return {"loss_reconstruction": [*self._filter(), self.world_model.decoder]}


class RewardLoss(_ModelLoss):
    """``loss_reward``: the reward head's loss against the reward received on arriving at each step.

    A first step counts, with reward 0, only if ``step_count`` shows that it starts an episode. Trains the encoder,
    the RSSM and the head.
    """

    def terms(self, ctx: Context) -> Terms:
        posterior, head = self.posterior(ctx), self.world_model.reward
        error = head.errors(head.outputs(latent_batch(posterior.latent)), posterior.reward).squeeze(-1)
        known = posterior.reward_known
        return {"loss_reward": self.objective(ctx, error, known), "error": masked_mean(error.detach(), known)}

    def trains(self) -> Routes:
        return {"loss_reward": [*self._filter(), self.world_model.reward]}


class ContinuationLoss(_ModelLoss):
    """``loss_continuation``: the continuation head's binary cross-entropy against ``gamma * (1 - terminated)``.

    A truncation is no termination. A ``gamma`` below 1 goes with ``Imagination(continuation="discount")``. Trains
    the encoder, the RSSM and the head.
    """

    gamma: Tensor

    def __init__(self, world_model: WorldModel, *, gamma: float = 1.0, keys: Keys | None = None) -> None:
        super().__init__(world_model, keys=keys)
        if world_model.continuation is None:
            raise ValueError("ContinuationLoss needs a world model with a continuation head, and this one has none.")
        self.register_coefficient("gamma", gamma, 0, 1)

    def terms(self, ctx: Context) -> Terms:
        posterior = self.posterior(ctx)
        logit, mask = widen(self.world_model.continuation_logit(posterior.latent)), posterior.layout.mask
        target = (~posterior.terminated).to(logit.dtype) * self.gamma
        error = binary_cross_entropy_with_logits(logit, target, reduction="none")
        return {"loss_continuation": self.objective(ctx, error, mask), "error": masked_mean(error.detach(), mask)}

    def trains(self) -> Routes:
        return {"loss_continuation": [*self._filter(), self.world_model.continuation]}


class LatentKLLoss(_ModelLoss):
    """``loss_kl``: KL balancing, which pulls the prior ``p`` and the posterior ``q`` together with a weight each::

        dynamics * max(free_nats, KL(sg(q) || p)) + representation * max(free_nats, KL(q || sg(p)))

    The KL is summed over the groups and floored at each step, before the mean. The metric ``divergence`` is the KL
    before the floor, and ``floored`` after it. Trains the encoder and the RSSM.
    """

    dynamics: Tensor
    representation: Tensor
    free_nats: Tensor

    def __init__(
        self,
        world_model: WorldModel,
        *,
        dynamics: float = 0.5,
        representation: float = 0.1,
        free_nats: float = 1.0,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(world_model, keys=keys)
        self.register_coefficient("dynamics", dynamics)
        self.register_coefficient("representation", representation)
        self.register_coefficient("free_nats", free_nats)

    def _prior(self, ctx: Context) -> Tensor:
        return self.world_model.rssm.prior(self.posterior(ctx).belief)

    def terms(self, ctx: Context) -> Terms:
        posterior, p = self.posterior(ctx), ctx.once(self._prior, ctx)
        q, seen = posterior.probs, posterior.seen
        divergence, floor = categorical_kl(stop_gradient(q), p), self.free_nats.to(q.dtype)
        dynamics = torch.maximum(divergence, floor)
        representation = torch.maximum(categorical_kl(q, stop_gradient(p)), floor)
        return {
            "loss_kl": self.objective(ctx, dynamics * self.dynamics + representation * self.representation, seen),
            "divergence": masked_mean(divergence.detach(), seen),
            "floored": masked_mean(dynamics.detach(), seen),
        }

    def diagnose(self, ctx: Context) -> Terms:
        posterior = self.posterior(ctx)
        return {
            "prior_entropy": masked_mean(categorical_entropy(ctx.once(self._prior, ctx)), posterior.seen),
            "posterior_entropy": masked_mean(categorical_entropy(posterior.probs), posterior.seen),
        }

    def trains(self) -> Routes:
        return {"loss_kl": self._filter()}
