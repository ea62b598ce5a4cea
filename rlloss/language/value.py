"""The value of an unfinished completion."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Aggregate, Reduction, Terms
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.language.models import SequenceModel, before_tokens
from rlloss.language.terms import TokenLoss
from rlloss.language.tokens import Batch, TokenKeys, attention, completion, on_batch, stored
from rlloss.plumbing.keys import Key, Keys


class TokenValue(SequenceModel):
    """The value of the text before each completion token. It keeps the model in evaluation mode.

    Args:
        model: A causal model with one output for each token, such as Hugging Face's
            ``AutoModelForTokenClassification`` with ``num_labels=1``.
        keys: As for :class:`TokenPolicy`.
    """

    _AcceptedKeys = TokenKeys

    def __init__(self, model: nn.Module, *, keys: Keys | None = None) -> None:
        super().__init__(model, keys)
        if (count := self._check_causal()[0, 0].numel()) != 1:
            raise ValueError(f"A value model has one output for each token, not {count}. Load it with num_labels=1.")

    def values(self, batch: Batch) -> Tensor:
        """``[*batch, T]`` in at least float32, and zero outside the completion."""
        return on_batch(self, batch, self._values)

    def _values(self, ctx: Context) -> Tensor:
        mask, ids = completion(ctx, self.tensor_keys), self._inputs(ctx, without_last=True)
        values = before_tokens(self._call(ids), attention(ctx, self.tensor_keys), ids.shape[1])
        return select(widen(values).view(mask.shape), mask)


def check_value(value: object) -> TokenValue:
    if not isinstance(value, TokenValue):
        raise TypeError(f"value must be a TokenValue(model), not a {type(value).__name__}.")
    return value


class TokenValueLoss(TokenLoss):
    """``loss_value``: the squared error against the ``value_target`` of :class:`TokenAdvantage`. Trains ``value``.

    Args:
        value: A :class:`TokenValue`.
        clip: Take the larger of that error and the one of a value within ``clip`` of the stored ``token_value``.
        aggregate: As for :class:`~rlloss.Masked`.
    """

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        value_target: Key = "value_target"
        token_value: Key = "token_value"

    clip: Tensor

    def __init__(
        self,
        value: TokenValue,
        *,
        clip: float | None = None,
        aggregate: Aggregate = "token",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(aggregate, reduction, keys)
        self.value = check_value(value)
        if clip is not None:
            self.register_coefficient("clip", clip)

    def reads(self) -> list[Key]:
        return super().reads() if self.coefficient_names() else [self.tensor_keys.value_target]

    def terms(self, ctx: Context) -> Terms:
        values, mask = self.value.values(ctx), completion(ctx, self.value.tensor_keys)
        target = stored(ctx, self.tensor_keys.value_target, values, mask)
        error = (values - target).square()
        if self.coefficient_names():
            old = stored(ctx, self.tensor_keys.token_value, values, mask)
            error = torch.maximum(error, (values.clamp(old - self.clip, old + self.clip) - target).square())
        return self.over_tokens(ctx, mask, "loss_value", error, value=values)

    def trains(self) -> Routes:
        return {"loss_value": [self.value]}
