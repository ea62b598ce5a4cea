"""Learning from pairs of a chosen and a rejected sequence."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from tensordict import is_tensor_collection, unravel_key
from torch import Tensor, nn
from torch.nn.functional import softplus

from rlloss.batch.context import Context
from rlloss.core.compose import Compose
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Masked, Reduction, Terms
from rlloss.functional.shapes import widen
from rlloss.language.models import SequenceModel
from rlloss.language.policy import TokenPolicy, as_reference
from rlloss.language.tokens import attention
from rlloss.plumbing.coefficients import check_positive
from rlloss.plumbing.keys import Key, Keys

Kind: TypeAlias = Literal["sigmoid", "hinge", "ipo"]


class ImplicitReward(nn.Module):
    """``log pi - log pi_ref``, summed or averaged over the completion."""

    def __init__(self, policy: TokenPolicy, reference: nn.Module, per_token: bool) -> None:
        super().__init__()
        self.policy, self.reference, self.per_token = policy, as_reference(policy, reference), per_token

    @property
    def learner(self) -> SequenceModel:
        return self.policy

    def forward(self, ctx: Context) -> tuple[Tensor, Tensor]:
        """Each sequence's implicit reward, and how many tokens it has."""
        log_probs, length = self.policy.log_probs(ctx), self.policy.mask(ctx).sum(-1)
        score = (log_probs - self.reference.log_probs(ctx).to(log_probs.dtype)).sum(-1)
        return score / length.clamp_min(1) if self.per_token else score, length


class SequenceScore(SequenceModel):
    """What a reward model gives each whole sequence."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, None)

    @property
    def learner(self) -> SequenceModel:
        return self

    def forward(self, ctx: Context) -> tuple[Tensor, Tensor]:
        config = getattr(self.model, "config", None)
        fill = 0 if config is None else config.get_text_config().pad_token_id
        if fill is None:
            raise ValueError(
                "A Hugging Face reward model finds a sequence's end by its padding token, and this one has none. Set "
                "model.config.pad_token_id."
            )
        ids, length = self._inputs(ctx, fill=fill), attention(ctx, self.tensor_keys).sum(-1)
        last = (length.reshape(-1, 1) - 1).clamp_min(0)
        scores = self._call(ids, attention_mask=(torch.arange(ids.shape[1], device=ids.device) <= last).long())
        if scores.shape == (*ids.shape, 1):
            scores = scores.squeeze(-1).gather(-1, last)
        if scores.numel() != len(ids):
            raise ValueError(
                f"A reward model gives one number for each sequence or token, and this one gives {list(scores.shape)} "
                f"for {len(ids)} sequences. Load it with num_labels=1."
            )
        return widen(scores).reshape(ctx.shape), length


def _side(ctx: Context, key: Key) -> Context:
    if not is_tensor_collection(ctx[key]):
        raise TypeError(f"{key!r} must be a TensorDict of sequences, not a {type(ctx[key]).__name__}.")
    return ctx.over(ctx[key], ctx.mask)


class PreferenceLoss(Loss):
    """``loss_preference``: a function of the margin between the two sides' rewards: implicit, or a reward model's."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        chosen: Key = "chosen"
        rejected: Key = "rejected"

    beta: Tensor

    def __init__(self, score: ImplicitReward | SequenceScore, kind: Kind, beta: float) -> None:
        super().__init__()
        if kind not in ("sigmoid", "hinge", "ipo"):
            raise ValueError(f"kind must be 'sigmoid', 'hinge' or 'ipo', not {kind!r}.")
        self.score, self.kind = score, kind
        self.register_coefficient("beta", check_positive("beta", beta), 1e-12)

    @property
    def in_keys(self) -> list[Key]:
        return [unravel_key((side, key)) for side in self.reads() for key in self.score.learner.in_keys]

    def terms(self, ctx: Context) -> Terms:
        (chosen, length), (rejected, other_length) = (self.score(ctx.once(_side, ctx, key)) for key in self.reads())
        margin, counts = chosen - rejected, (length > 0) & (other_length > 0)
        if self.kind == "ipo":
            loss = (margin - 1 / (2 * self.beta)).square()
        else:
            loss = softplus(-self.beta * margin) if self.kind == "sigmoid" else (1 - self.beta * margin).relu()
        rewards = {"chosen_reward": self.beta * chosen, "rejected_reward": self.beta * rejected}
        terms = {"loss_preference": loss, "accuracy": (margin > 0).to(loss.dtype), **rewards}
        return {name: Masked(x, counts) for name, x in terms.items()}

    def trains(self) -> Routes:
        return {"loss_preference": [self.score.learner]}


class DPOLoss(Compose):
    """Direct preference optimisation: ``loss_preference``, from the sequences under ``chosen`` and ``rejected``.

    ``D`` is the chosen completion's ``log pi - log pi_ref`` less the rejected one's. A pair with an empty completion
    counts nowhere.

    Args:
        policy: A :class:`TokenPolicy`.
        reference: ``policy.reference()``, or another model or policy.
        beta: The larger, the nearer the policy stays to the reference.
        kind: ``"sigmoid"`` for ``-log sigmoid(beta * D)``, ``"hinge"`` for ``max(0, 1 - beta * D)``, or ``"ipo"`` for
            ``(D - 1 / (2 * beta)) ** 2``.
        per_token: Divide each side by its completion's length, as TRL does for IPO.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        reference: nn.Module,
        *,
        beta: float = 0.1,
        kind: Kind = "sigmoid",
        per_token: bool = False,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        parts = {"preference": PreferenceLoss(ImplicitReward(policy, reference, per_token), kind, beta)}
        super().__init__(parts, reduction=reduction, keys=keys)


class RewardModelLoss(Compose):
    """``loss_preference``: ``-log sigmoid(score(chosen) - score(rejected))``. It reads no ``completion_mask``.

    Args:
        model: Hugging Face's ``AutoModelForSequenceClassification`` with ``num_labels=1``, or any
            ``model(ids, attention_mask=)`` with a number for each sequence. Of a number for each token, ``[N, T, 1]``,
            the last counts. It is kept in evaluation mode.
    """

    def __init__(self, model: nn.Module, *, reduction: Reduction = "mean", keys: Keys | None = None) -> None:
        parts = {"preference": PreferenceLoss(SequenceScore(model), "sigmoid", 1.0)}
        super().__init__(parts, reduction=reduction, keys=keys)
