"""The distributional target for continuous actions."""

from typing import Literal

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import member_logits, support_of
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.functional.distributional import project
from rlloss.functional.returns import one_step_return
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.keys import Keys


class ProjectedQ(ClippedDoubleQ):
    """:class:`ClippedDoubleQ` for a :class:`~rlloss.CategoricalCritic`. The target is a distribution over its atoms.

    It takes the whole distribution of the member with the lowest mean, or as ``aggregate`` says, the highest or the
    mixture of all. Each atom ``z`` moves to ``r + gamma * (z - alpha * log pi(a | next))``, and its mass goes to the
    two atoms around that, or to the last one.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        gamma: float = 0.99,
        temperature: Temperature | float | None = None,
        aggregate: Literal["min", "mean", "max"] = "min",
        deterministic: bool = False,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(
            actor,
            critics,
            gamma=gamma,
            temperature=temperature,
            aggregate=aggregate,
            deterministic=deterministic,
            keys=keys,
        )
        support_of(critics, "ProjectedQ")
        self.register_coefficient("lmbda", 0, 0, 0)  # A blend of atoms is not the distribution of a blend.

    @property
    def support(self) -> Tensor:
        """The critics' atoms."""
        return support_of(self.critics, "ProjectedQ")

    def distribution(self, rows: Context, logits: Tensor, log_prob: Tensor | None) -> Tensor:
        """The target, from the members' next ``logits`` and the next action's log-probability."""
        probs = logits.softmax(-1)
        support = self.support.to(probs.dtype)
        means = (probs * support).sum(-1)
        if self.aggregate == "mean":
            probs = probs.mean(-2)
        else:
            member = (torch.argmin if self.aggregate == "min" else torch.argmax)(means, -1, keepdim=True)
            probs = probs.take_along_dim(member.unsqueeze(-1), -2).squeeze(-2)
        bonus = self.soften(rows, means, log_prob)[1]
        reward, terminated, gamma = self.transition(rows, probs)
        following = support.expand_as(probs) if bonus is None else support + bonus
        return project(one_step_return(reward, following, terminated=terminated, gamma=gamma), probs, support)

    def estimate(self, rows: Context) -> Tensor:
        after = rows.over(self.successors(rows))
        action, log_prob = self.next_action(after.batch)
        result = after.run(self.critics, {self.tensor_keys.action: action})
        return self.distribution(rows, member_logits(after, self.critics, result), log_prob)
