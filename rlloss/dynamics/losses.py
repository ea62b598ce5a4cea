"""Terms that fit a model of the dynamics to observed transitions."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from rlloss.batch.context import Context
from rlloss.batch.episodes import finite_rows, read_terminated
from rlloss.batch.missing_successors import leave_out_lost
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Masked, Reduction, Terms
from rlloss.dynamics.models import Dynamics, check_dynamics
from rlloss.dynamics.transition_filter import TransitionFilter
from rlloss.dynamics.transitions import draw_elites, draw_states
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_flag
from rlloss.functional.statistics import select
from rlloss.networks.scoring import log_prob
from rlloss.plumbing.keys import Key, Keys, under_next, unique


class TransitionLoss(Loss):
    """What the terms that read a state's true successor share."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        done: Key = "done"
        terminated: Key = "terminated"
        truncated: Key = "truncated"
        steps_to_next_obs: Key = "steps_to_next_obs"

    reads_final_observation = True

    def transition_keys(self, model: Dynamics) -> list[Key]:
        return [*model.in_keys, *model.out_keys, under_next(self.tensor_keys.terminated)]

    def successor(self, ctx: Context, model: Dynamics) -> tuple[Tensor, Tensor]:
        """The next state, and the rows that have one; a terminated row need not, and its own state stands in."""
        keys = self.tensor_keys
        if ctx.get(keys.steps_to_next_obs) is not None:
            raise ValueError(
                f"{type(self).__name__} needs single steps, and {keys.steps_to_next_obs!r} marks this batch as n-step "
                "transitions. Give it the data from before MultiStep."
            )
        leave_out_lost(ctx, keys, [key[1:] for key in model.out_keys])
        state, next_state = model.state(ctx.batch), model.state(ctx.batch, following=True)
        if next_state.shape != state.shape:
            raise ValueError(f"{model.out_keys[0]!r} has shape {list(next_state.shape)}, not {list(state.shape)}.")
        terminated = read_terminated(ctx, keys, state[..., :1]).squeeze(-1)
        known = finite_rows(next_state, terminated.ndim) | ~terminated
        return torch.where(known.unsqueeze(-1), next_state, state), known


class ModelLikelihoodLoss(TransitionLoss):
    """``loss_model``: the mean over members of each one's negative log-likelihood of the transition. Trains ``model``.

    The likelihood covers the next state, and the reward and termination if the model has those heads. The metrics
    ``nll_0``, ``nll_1``, ... are the members' own losses, without the model's penalty on its variance bounds;
    :meth:`member_nll` gives them as one vector. A terminated row without a finite next state trains only the heads.

    If the batch has ``member_mask``, ``[*batch, members]``, each member learns from its own rows only. With
    ``member_weight``, of that shape, it counts each row so many times, as in a bootstrap.
    """

    @dataclass
    class _AcceptedKeys(TransitionLoss._AcceptedKeys):
        reward: Key = "reward"
        member_mask: Key = "member_mask"
        member_weight: Key = "member_weight"

    def __init__(self, model: Dynamics, *, reduction: Reduction = "mean", keys: Keys | None = None) -> None:
        super().__init__(reduction=reduction, keys=keys)
        check_dynamics(model)
        self.model = model

    def reads(self) -> list[Key]:
        reward = [under_next(self.tensor_keys.reward)] if self.model.predicts_reward else []
        return self.transition_keys(self.model) + reward

    def _nll(self, ctx: Context) -> Tensor:
        """``[*batch, members]``."""
        model, keys = self.model, self.tensor_keys
        state = model.state(ctx.batch)
        next_state, known = self.successor(ctx, model)
        dist, reward, logit = model.predict(state, model.action(ctx.batch))
        if isinstance(dist, Tensor):
            raise TypeError(f"{type(model).__name__} predicts a tensor, and a likelihood needs a distribution.")
        nll = select(-_score(dist, model.predicted(next_state)), known)
        if reward is not None:
            nll = nll - _score(reward, ctx.column(under_next(keys.reward), state[..., :1]))
        if logit is not None:
            terminated = read_terminated(ctx, keys, state[..., :1]).expand_as(logit).to(logit.dtype)
            nll = nll + binary_cross_entropy_with_logits(logit, terminated, reduction="none")
        return nll

    def _of_members(self, ctx: Context, key: Key, nll: Tensor, noun: str) -> Tensor | None:
        if (x := ctx.get(key)) is not None and x.shape != nll.shape:
            raise ValueError(f"{key!r} has shape {list(x.shape)}, not a {noun} for each member, {list(nll.shape)}.")
        return x

    def terms(self, ctx: Context) -> Terms:
        loss = nll = self._nll(ctx)
        mask = self._of_members(ctx, self.tensor_keys.member_mask, nll, "flag")
        mask = None if mask is None else as_flag(mask)
        weight = self._of_members(ctx, self.tensor_keys.member_weight, nll, "number")
        if mask is not None or weight is not None:
            weight = select(torch.ones_like(nll) if weight is None else stop_gradient(weight).to(nll.dtype), mask)
            # Each member's loss is a mean over its own rows, however many it has.
            share = torch.stack([ctx.mean(rows) for rows in weight.unbind(-1)])
            loss = select(nll, weight > 0) * weight / torch.where(share > 0, share, 1.0)
        if (penalty := self.model.regularizer()) is not None:
            loss = loss + penalty
        terms: dict[str, Any] = {"loss_model": loss}
        for member, figure in enumerate(nll.detach().unbind(-1)):
            terms[f"nll_{member}"] = Masked(figure, None if mask is None else mask[..., member])
        return terms

    @torch.no_grad()
    def member_nll(self, batch: TensorDictBase) -> Tensor:
        """Each member's mean negative log-likelihood of ``batch``, ``[members]``: what ``choose_elites`` takes."""
        figures = self.diagnostics(batch)
        return torch.stack([figures[f"nll_{member}"] for member in range(self.model.members)])

    def trains(self) -> Routes:
        return {"loss_model": [self.model]}


def _score(dist: Any, value: Tensor) -> Tensor:
    """Every member's log-probability of ``value``, ``[*batch, size]``, summed over its elements."""
    score = log_prob(dist, value.unsqueeze(-2))
    return score.sum(-1) if score.ndim > value.ndim else score


class TransitionFilterLoss(TransitionLoss):
    """``loss_filter``: ``-log D(s, a, s') - log(1 - D(s, a, s~))``, with ``s~`` drawn from one of the model's elites.

    The batch holds real transitions. Trains the filter's discriminator, and not its model. Call the filter's
    ``step()`` after each update.
    """

    def __init__(
        self, transition_filter: TransitionFilter, *, reduction: Reduction = "mean", keys: Keys | None = None
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        if not isinstance(transition_filter, TransitionFilter):
            raise TypeError(f"TransitionFilterLoss takes a TransitionFilter, not a {type(transition_filter).__name__}.")
        self.transition_filter = transition_filter

    def reads(self) -> list[Key]:
        return unique(self.transition_keys(self.transition_filter.model))

    def terms(self, ctx: Context) -> Terms:
        judge, model = self.transition_filter, self.transition_filter.model
        state, action = model.state(ctx.batch), model.action(ctx.batch)
        next_state, known = self.successor(ctx, model)
        with torch.no_grad():
            members = draw_elites(model, *state.shape[:-1], 1)
            imagined = draw_states(model.predict(state, action).next_state, members).squeeze(-2)
        real, fake = (
            judge.logit(state, action, model.predicted(next_state)),
            judge.logit(state, action, stop_gradient(imagined)),
        )
        return {
            "loss_filter": Masked(softplus(-real) + softplus(fake), known),
            "real_score": Masked(real.sigmoid(), known),
            "model_score": Masked(fake.sigmoid(), known),
        }

    def trains(self) -> Routes:
        return {"loss_filter": [self.transition_filter.discriminator]}
