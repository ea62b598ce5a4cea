"""Ways to pick a rollout's next state from an ensemble's predictions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlloss.dynamics.models import Dynamics, Prediction
from rlloss.dynamics.transition_filter import TransitionFilter
from rlloss.dynamics.transitions import draw_elites, draw_states, of_members
from rlloss.plumbing.coefficients import check_range

MAX_SCORE = 0.999


class Step(NamedTuple):
    """What a selector chooses from."""

    model: Dynamics
    prediction: Prediction
    state: Tensor
    action: Tensor
    sample: bool
    time: int
    previous_member: Tensor | None

    def next_states(self, members: Tensor) -> Tensor:
        return draw_states(self.prediction.next_state, members, sample=self.sample)


class Choice(NamedTuple):
    """For each row: the member, ``[rows, 1]``, its next state, and whether the rollout may keep this step."""

    member: Tensor
    next_state: Tensor
    trusted: Tensor | None = None


class EliteSelector(nn.Module):
    """Follow one elite for each row of a :class:`ModelRollout`, drawn uniformly.

    Args:
        every: Steps between two draws, or ``None`` to keep one member for a whole trajectory.
    """

    def __init__(self, *, every: int | None = 1) -> None:
        super().__init__()
        if every is not None and every < 1:
            raise ValueError(f"every must be at least 1, or None for one draw per trajectory, not {every}.")
        self.every = every

    def forward(self, step: Step) -> Choice:
        member = step.previous_member
        if member is None or (self.every is not None and step.time % self.every == 0):
            member = draw_elites(step.model, len(step.state), 1)
        return Choice(member, step.next_states(member).squeeze(-2))


class FilterSelector(nn.Module):
    """Draw several next states across the elites, and prefer those that look real::

        R = -log(1 - min(D, 0.999)),    P(candidate) = softmax(R / temperature)

    Args:
        transition_filter: Gives ``D``, the probability that a transition is real.
        candidates: How many to draw for each row and step.
        temperature: 0 takes the best candidate.
        threshold: End a rollout, as at a time limit, before a step whose ``R`` is lower. MOREC uses 0.6.
    """

    def __init__(
        self,
        transition_filter: TransitionFilter,
        *,
        candidates: int = 50,
        temperature: float = 0.1,
        threshold: float | None = None,
    ) -> None:
        super().__init__()
        if candidates < 1:
            raise ValueError(f"candidates must be at least 1, not {candidates}.")
        self.transition_filter, self.candidates, self.threshold = transition_filter, candidates, threshold
        self.temperature = check_range("temperature", temperature)

    def forward(self, step: Step) -> Choice:
        members = draw_elites(step.model, len(step.state), self.candidates)
        next_states = step.next_states(members)
        state, action = (x.unsqueeze(-2).expand(-1, self.candidates, -1) for x in (step.state, step.action))
        score = self.transition_filter(state, action, next_states).nan_to_num(0.0)
        realism = -(-score.clamp(max=MAX_SCORE)).log1p()
        # The Gumbel-max trick samples the softmax without multinomial's wait for the device, and is argmax at 0.
        noise = -torch.empty_like(realism).exponential_().clamp_min(torch.finfo(realism.dtype).tiny).log()
        best = (realism + self.temperature * noise).argmax(-1, keepdim=True)
        trusted = None if self.threshold is None else realism.gather(-1, best) >= self.threshold
        return Choice(members.gather(-1, best), of_members(next_states, best).squeeze(-2), trusted)
