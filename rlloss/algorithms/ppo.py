"""Proximal policy optimisation."""

from dataclasses import dataclass

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.plumbing.keys import Key, Keys
from rlloss.terms.actors import ClippedSurrogateLoss, Normalization
from rlloss.terms.critics import ValueLoss
from rlloss.terms.entropy import EntropyLoss


class PPOLoss(Compose):
    """PPO: ``loss_objective``, ``loss_critic`` and ``loss_entropy``, for discrete, continuous or composite actions.

    Run :class:`~rlloss.GAE` on each rollout before you shuffle it.

    Args:
        actor: A stochastic actor, which stored ``action_log_prob`` when it collected.
        value: The network that writes ``state_value``.
        clip_epsilon: The clip range: the likelihood ratio is clipped this far from 1.
        normalize_advantage: Standardise the advantages of each batch; with ``"agent"``, each agent's apart.
        critic_coeff: The weight of ``loss_critic``, a mean squared error.
        entropy_coeff: The weight of ``loss_entropy``.
        clip_value: Also clip the value's change from the stored ``state_value``.
    """

    @dataclass
    class _AcceptedKeys(Compose._AcceptedKeys):
        # Never read. TorchRL's PPOTrainer passes them to the loss as well as to the estimator.
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"

    def __init__(
        self,
        actor: nn.Module,
        value: nn.Module,
        *,
        clip_epsilon: float = 0.2,
        normalize_advantage: Normalization = True,
        critic_coeff: float = 0.5,
        entropy_coeff: float = 0.01,
        clip_value: float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        parts = {
            "objective": ClippedSurrogateLoss(
                actor, clip_epsilon=clip_epsilon, normalize_advantage=normalize_advantage
            ),
            "critic": ValueLoss(value, clip=clip_value),
            "entropy": EntropyLoss(actor),
        }
        weights = {"critic": critic_coeff, "entropy": entropy_coeff}
        super().__init__(parts, weights=weights, reduction=reduction, keys=keys)

    @property
    def actor_network(self) -> nn.Module:
        """The actor, under the name that TorchRL's trainers use."""
        return self["objective"].actor

    @property
    def critic_network(self) -> nn.Module:
        return self["critic"].value
