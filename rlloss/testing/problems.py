"""Tiny problems with known values and best actions, and one simulator for any set of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical

GAMMA, CHOICES, VOCABULARY, COST_LIMIT = 0.6, 3, 7, 1.0
# A discrete action stands for one of these amounts, and a continuous one lies in [-1, 1].
AMOUNTS = (-0.5, 0.0, 0.5)
# In good data, this share of the actions lies this near the best one.
EXPERTISE, NEAR = 0.9, 0.1


class State(NamedTuple):
    """It pays ``reward``, less ``2 * (action - best)^2`` if ``best`` is given, and moves to one of ``then``, or ends.

    A state that is ``masked`` looks like the one before it, and forbids that one's best action. A step costs
    ``1 + action``, and ``allowed`` is the best action whose cost is within the limit.
    """

    reward: float = 0.0
    then: tuple[int, ...] = ()
    best: float | None = None
    masked: bool = False
    checked: bool = True
    starts: bool = True
    allowed: float | None = None


class Task(NamedTuple):
    states: list[State]
    meaning: str


class Miss(NamedTuple):
    """A wrong answer. It ``is_short`` if it lies on the way from the data or the first policy to the right one."""

    what: str
    is_short: bool = False


TASKS = {
    "constant reward": Task([State(1.0)], "a flipped sign in the critic's error, or a bootstrap after a termination."),
    "observed reward": Task(
        [State(-1.0), State(1.0)], "values and targets of different rows paired up, as [B] against [B, 1] does."
    ),
    "bandit": Task(
        [State(0.5, best=-0.5, checked=False), State(0.5, best=0.5, checked=False)],
        "a flipped sign in the actor's objective or the advantage, or a min in place of a max.",
    ),
    "discount": Task(
        [State(then=(1,)), State(then=(2,)), State(1.5)],
        "a discount that is missing or applied twice, a scan the wrong way in time, or a Target that follows another "
        "network.",
    ),
    "time limit": Task(
        [State(0.4, then=(0,)), State(-0.4, then=(1,))],
        "a truncation treated as a termination, or a return that runs on into the next episode.",
    ),
    "noisy transition": Task(
        [State(then=(1, 2)), State(1.8, starts=False), State(-1.8, starts=False)],
        "a bootstrap that is not detached, so that the next value is pulled towards this one.",
    ),
    "best next action": Task(
        [State(then=(1,)), State(1.0, best=0.5, checked=False)],
        "a next action that is not the policy's or the best, or an entropy term with the wrong sign.",
    ),
    "masked action": Task(
        [State(then=(2,)), State(1.0, best=0.5, checked=False), State(masked=True, checked=False)],
        "a max, argmax or softmax over all actions, without the action_mask under 'next'.",
    ),
}
SIZE = sum(len(task.states) for task in TASKS.values())
# Each is learned alone, so it needs no observation of its own.
CONSTRAINED = {
    "binding limit": Task(
        [State(0.5, best=0.5, checked=False, allowed=0.0)],
        "a multiplier that moves the wrong way or not at all, or a cost with the wrong sign.",
    ),
    "slack limit": Task(
        [State(0.5, best=-0.5, checked=False, allowed=-0.5)],
        "a multiplier that can become negative, or that never falls.",
    ),
}
TASKS |= CONSTRAINED


@dataclass(frozen=True)
class Problem:
    """The sizes to build a loss for. Observations are one-hot vectors under ``"observation"``.

    Attributes:
        discrete: Whether ``"action"`` is an index, or a number in [-1, 1] of shape ``[1]``.
        observation_size: The length of an observation.
        gamma: The discount factor to give the loss.
        cost_limit: The highest mean of ``("next", "cost")`` to allow, for a constrained loss.
        vocabulary_size: The number of tokens, for a language model.
    """

    discrete: bool
    observation_size: int = SIZE
    gamma: float = GAMMA
    cost_limit: float = COST_LIMIT
    vocabulary_size: int = VOCABULARY

    @property
    def action_size(self) -> int:
        """The number of discrete actions, or 1."""
        return CHOICES if self.discrete else 1

    @property
    def action_spec(self) -> Any:
        return Categorical(CHOICES) if self.discrete else Bounded(-1.0, 1.0, (1,))


class World:
    """The named tasks side by side. An episode begins in any state that ``starts``."""

    def __init__(self, names: Sequence[str], discrete: bool) -> None:
        self.discrete, self.names, self.states, successors = discrete, list[str](), list[State](), []
        for name in names:
            first = len(self.states)
            for own, state in enumerate(TASKS[name].states, first):
                self.names.append(name)
                self.states.append(state)
                then = [first + step for step in state.then] or [own]
                successors.append([then[0], then[-1]])
        self.successors, self.every = torch.tensor(successors), torch.arange(len(self.states))
        self.ends = torch.tensor([not state.then for state in self.states])
        self.starts = torch.tensor([i for i, state in enumerate(self.states) if state.starts])
        self.masked = torch.tensor([state.masked for state in self.states])
        self.limited = ~self.ends & (self.successors[:, 0] == self.every)
        self.pays = torch.tensor([[s.reward, s.best or 0.0, 2.0 * (s.best is not None)] for s in self.states])
        # So that a masked state pays as the one it looks like, and both its legal actions alike.
        self.tempting = self.masked | self.masked.roll(-1)

    def observe(self, state: Tensor) -> TensorDictBase:
        seen = {"observation": torch.eye(SIZE)[state - self.masked[state].long()]}
        if self.discrete:
            seen["action_mask"] = ~self.masked[state, None] | (torch.arange(CHOICES) < CHOICES - 1)
        return TensorDict(seen, state.shape)

    def reward(self, state: Tensor, amount: Tensor) -> Tensor:
        base, best, cost = self.pays[state].unbind(-1)
        return torch.where(self.tempting[state], (amount > 0).float(), base - cost * (amount - best).square())

    def amount(self, action: Tensor) -> Tensor:
        if self.discrete:
            return torch.tensor(AMOUNTS)[action.float().argmax(-1) if action.ndim > 1 else action]
        return action[..., 0].clamp(-1, 1)

    def act_randomly(self, row: TensorDictBase) -> TensorDictBase:
        if not self.discrete:
            return row.update(
                {"action": torch.rand(len(row), 1) * 2 - 1, "action_log_prob": torch.full(row.shape, -math.log(2))}
            )
        legal = row["action_mask"].float()
        return row.update({"action": legal.multinomial(1)[:, 0], "action_log_prob": -legal.sum(-1).log()})

    def act_well(self, row: TensorDictBase) -> TensorDictBase:
        """Mostly near the best action, and otherwise at random."""
        state, row = row["observation"].argmax(-1), self.act_randomly(row)
        best, knows = self.pays[state, 1], EXPERTISE * (self.pays[state, 2] > 0)
        follows = torch.rand(len(row)) < knows
        if self.discrete:
            legal = row["action_mask"]
            best = self.reward(state[:, None], torch.tensor(AMOUNTS)).masked_fill(~legal, -math.inf).argmax(-1)
            action = torch.where(follows, best, row["action"])
            density = (1 - knows) / legal.sum(-1) + knows * (action == best)
        else:
            action = torch.where(follows[:, None], best[:, None] + NEAR * row["action"], row["action"])
            density = (1 - knows + knows * ((action[:, 0] - best).abs() <= NEAR) / NEAR) / 2
        return row.update({"action": action, "action_log_prob": density.log()})

    def rollout(self, envs: int, steps: int, policy: Callable[[TensorDictBase], TensorDictBase]) -> TensorDictBase:
        state, fresh, rows = self.starts[torch.arange(envs) % len(self.starts)], torch.ones(envs, dtype=torch.bool), []
        for _ in range(steps):
            row = policy(self.observe(state).set("is_init", fresh[:, None]))
            # The two outcomes take turns: a chance surplus of one would move a robust loss, such as Huber's, far.
            branches = self.successors[state, 0] != self.successors[state, 1]
            following = self.successors[state, (branches.cumsum(0) + torch.randint(2, ())) % 2]
            terminated, truncated = self.ends[state], self.limited[state] & (torch.rand(envs) < 0.5)
            fresh, reward = terminated | truncated, self.reward(state, self.amount(row["action"]))
            entries = {"reward": reward, "terminated": terminated, "truncated": truncated, "done": fresh}
            entries["cost"] = 1 + self.amount(row["action"])
            after = self.observe(following).update({name: x[:, None] for name, x in entries.items()})
            rows.append(row.update({"next": after.set("is_init", torch.zeros_like(fresh[:, None]))}))
            state = torch.where(fresh, self.starts[torch.randint(len(self.starts), (envs,))], following)
        return torch.stack(rows, 1)

    def values(self, temperature: float, *, random: bool = False) -> Tensor:
        """For each state that is ``checked``, the value of any of its actions, before optimal or ``random`` ones."""
        amounts = torch.tensor(AMOUNTS) if self.discrete else torch.linspace(-0.995, 0.995, 200)
        rewards = self.reward(self.every[:, None], amounts)
        if self.discrete:
            rewards = rewards.masked_fill(~self.observe(self.every)["action_mask"], -math.inf)
        spacing, value = 1.0 if self.discrete else 0.01, torch.zeros(len(self.states))
        for _ in range(40):
            q = rewards + GAMMA * (~self.ends * value[self.successors].mean(-1))[:, None]
            if random:
                count = q.isfinite().sum(-1)
                value = q.nan_to_num(neginf=0.0).sum(-1) / count + temperature * (count * spacing).log()
            elif temperature:
                value = temperature * ((q / temperature).logsumexp(-1) + math.log(spacing))
            else:
                value = q.amax(-1)
        return q[:, 0]
