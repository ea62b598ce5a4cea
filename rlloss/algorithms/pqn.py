"""Q-learning without replay or a target network."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.estimators.discrete import DoubleQ
from rlloss.plumbing.keys import Keys
from rlloss.terms.critics import QValueLoss


class PQNLoss(Compose):
    """PQN: ``loss_qvalue``, the squared error against a stored Peng's Q(lambda) return.

    Call ``loss.estimator(rollout)`` on each rollout before you shuffle it, which writes ``value_target``.

    Args:
        q: Writes ``action_value``. With no target network, it needs layer normalisation to stay stable.
        gamma: The discount factor.
        lmbda: The weight of the following rows' rewards.
    """

    def __init__(
        self,
        q: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.65,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__({"qvalue": QValueLoss(q, None)}, reduction=reduction, keys=keys)
        self.estimator = DoubleQ(None, q, gamma=gamma, lmbda=lmbda)
