"""Deep Q-learning."""

from typing import Literal

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.estimators.discrete import DoubleQ
from rlloss.networks.targets import Target
from rlloss.plumbing.keys import Keys
from rlloss.terms.critics import QValueLoss


class DQNLoss(Compose):
    """DQN: ``loss_qvalue``, for index or one-hot actions, with an optional ``action_mask``.

    Args:
        q: Writes ``action_value``, a value for every action, as TorchRL's ``QValueActor`` does.
        gamma: The discount factor.
        double: Double DQN: let ``q`` pick the next action that its target values.
        error: ``"huber"`` or ``"squared"``.
    """

    def __init__(
        self,
        q: nn.Module,
        *,
        gamma: float = 0.99,
        double: bool = True,
        error: Literal["squared", "huber"] = "huber",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        target = DoubleQ(q if double else None, Target(q), gamma=gamma)
        super().__init__({"qvalue": QValueLoss(q, target, error=error)}, reduction=reduction, keys=keys)
