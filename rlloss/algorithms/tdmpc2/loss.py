"""TD-MPC2."""

from typing import Any

from torchrl.modules import TdMpc2QEnsemble

from rlloss.algorithms.tdmpc2.terms import ConsistencyLoss, LatentRewardLoss, LatentValueLoss, PriorLoss
from rlloss.algorithms.tdmpc2.unroll import LatentQ, Unroll
from rlloss.core.compose import Compose
from rlloss.core.reduction import Reduction
from rlloss.plumbing.keys import Keys


def _check_networks(model: Any, prior: Any, critics: Any) -> None:
    if not all(hasattr(model, name) for name in ("encoder", "dynamics", "reward_head")):
        raise TypeError("model must have an encoder, dynamics and a reward_head, as torchrl.modules.WorldModel has.")
    if any(getattr(model, name, None) is not None for name in ("done_head", "decoder")):
        raise ValueError("No term of TD-MPC2 would train the model's done_head or decoder. Leave them out.")
    if len(model.dynamics.in_keys) != 2 or model.dynamics.in_keys[0] != model.encoder.out_keys[0]:
        raise ValueError(f"The dynamics must read {model.encoder.out_keys[0]!r} and then the action.")
    if len(getattr(prior, "out_keys", ())) < 5:
        raise TypeError(
            "prior must write an action, its mean, log_std, entropy and scaled entropy, as PolicyPrior does."
        )
    if not isinstance(critics, TdMpc2QEnsemble):
        raise TypeError(f"critics must be TorchRL's TdMpc2QEnsemble, not a {type(critics).__name__}.")


class TDMPC2Loss(Compose):
    """TD-MPC2: ``loss_consistency``, ``loss_reward``, ``loss_value`` and ``loss_actor``.

    It takes sequences of any length, also flat ones from a ``SliceSampler``. ``update_targets`` moves the ensemble's
    own targets. TorchRL's ``TdMpc2Planner`` acts with the same three networks.

    Args:
        model: TorchRL's ``WorldModel``. Its reward head writes logits over the bins of ``critics``.
        prior: A :class:`~rlloss.modules.PolicyPrior`, or TorchRL's equal.
        critics: TorchRL's ``TdMpc2QEnsemble``.
        horizon: The most steps that the model predicts from one observation. A cut ends them sooner.
        gamma: The discount factor.
        rho: The factor by which each further step counts less.
        consistency_coeff: The weight of ``loss_consistency``.
        reward_coeff: The weight of ``loss_reward``.
        value_coeff: The weight of ``loss_value``.
        entropy_coeff: The weight of the prior's entropy, beside values that are scaled to a range of about 1.
    """

    def __init__(
        self,
        model: Any,
        prior: Any,
        critics: Any,
        *,
        horizon: int = 3,
        gamma: float = 0.99,
        rho: float = 0.5,
        consistency_coeff: float = 20.0,
        reward_coeff: float = 0.1,
        value_coeff: float = 0.1,
        entropy_coeff: float = 1e-4,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        _check_networks(model, prior, critics)
        unroll = Unroll(
            model.encoder, model.dynamics, LatentQ(model.encoder, prior, critics, gamma=gamma), horizon, rho
        )
        parts = {
            "consistency": ConsistencyLoss(unroll),
            "reward": LatentRewardLoss(unroll, model.reward_head),
            "value": LatentValueLoss(unroll),
            "actor": PriorLoss(unroll, entropy_coeff),
        }
        weights = {"consistency": consistency_coeff, "reward": reward_coeff, "value": value_coeff}
        super().__init__(parts, weights=weights, reduction=reduction, keys=keys)
