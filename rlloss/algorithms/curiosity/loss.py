"""PPO with a curiosity bonus."""

from torch import nn

from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction
from rlloss.plumbing.keys import Keys
from rlloss.terms.actors import ClippedSurrogateLoss, Normalization
from rlloss.terms.entropy import EntropyLoss
from rlloss.terms.streams import RewardStreams


class CuriosityPPOLoss(Compose):
    """PPO over reward streams: ``loss_objective``, ``loss_critic_<stream>``, ``loss_entropy`` and ``loss_curiosity``.

    Run :class:`~rlloss.IntrinsicReward` and then ``streams`` on each rollout before you shuffle it. With a single
    stream the value term is ``loss_critic``.

    Args:
        actor: A stochastic actor, which stored ``action_log_prob`` when it collected.
        streams: The reward streams, whose value heads it trains.
        curiosity: An :class:`~rlloss.RNDLoss` or a :class:`~rlloss.VAELoss`.
        clip_epsilon: The clip range: the likelihood ratio is clipped this far from 1.
        normalize_advantage: Standardise the combined advantage of each batch; with ``"agent"``, each agent's apart.
        critic_coeff: The weight of each head's mean squared error.
        entropy_coeff: The weight of ``loss_entropy``.
        clip_value: Also clip each value's change from the stored one.
    """

    def __init__(
        self,
        actor: nn.Module,
        streams: RewardStreams,
        curiosity: Loss,
        *,
        clip_epsilon: float = 0.1,
        normalize_advantage: Normalization = False,
        critic_coeff: float = 0.5,
        entropy_coeff: float = 0.001,
        clip_value: float | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if not isinstance(streams, RewardStreams):
            raise TypeError(f"streams must be an rlloss.RewardStreams, not a {type(streams).__name__}.")
        rewards = [streams[name].tensor_keys.reward for name in streams]
        if len(rewards) > 1 and len(set(rewards)) == 1:
            raise ValueError(
                f"Every stream reads the reward {rewards[0]!r}, so none gets the bonus. Give the intrinsic stream's "
                "GAE keys={'reward': 'intrinsic_reward'}."
            )
        parts = {
            "objective": ClippedSurrogateLoss(
                actor,
                clip_epsilon=clip_epsilon,
                normalize_advantage=normalize_advantage,
                keys={"advantage": streams.tensor_keys.advantage},
            ),
            "critic": streams.value_loss(clip=clip_value),
            "entropy": EntropyLoss(actor),
            "curiosity": curiosity,
        }
        weights = {"critic": critic_coeff, "entropy": entropy_coeff}
        super().__init__(parts, weights=weights, reduction=reduction, keys=keys)
