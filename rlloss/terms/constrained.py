"""A limit on a term, held by a learned multiplier."""

import math
from typing import Any

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Masked, Reduction, Terms, is_objective, objectives
from rlloss.core.torchrl_parts import terms_of
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.networks.multiplier import Multiplier
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys


class Constrained(Loss):
    """Holds the mean of a term ``C`` at or below ``limit``, with a Lagrange multiplier ``m > 0``.

    The term's objective ``loss_x`` becomes ``loss_penalty``, ``m * C``, which trains what the term does, and
    ``loss_multiplier``, ``m * (limit - C)``, which trains ``m`` alone. So ``m`` rises while ``C`` is too high, and
    decays while it is not. The metrics ``value`` and ``multiplier`` are ``C`` and ``m``. Like every metric,
    ``value`` ignores a buffer's priority weights, which the objectives follow.

    Args:
        term: A loss with one objective.
        limit: The highest mean to allow. It is a coefficient, so ``loss.limit = 0.5`` changes it.
        initial: The initial value of ``multiplier``. It is among the ``trained_parameters()``, and usually wants a
            higher learning rate than the networks.
        size: The objective ends in a dimension of this size, and each entry has the limit and a multiplier of its own.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from torchrl.modules import ValueOperator
    >>> from rlloss import ValueLoss
    >>> loss = Constrained(ValueLoss(ValueOperator(nn.Linear(3, 1))), 0.1)
    >>> sorted(loss(TensorDict(observation=torch.ones(4, 3), value_target=torch.ones(4), batch_size=[4])).keys())
    ['loss_multiplier', 'loss_penalty', 'multiplier', 'value']
    """

    limit: Tensor

    def __init__(
        self,
        term: Loss,
        limit: float,
        *,
        initial: float = 1.0,
        size: int | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        if not isinstance(term, Loss):
            raise TypeError(f"term must be an rlloss.Loss, not a {type(term).__name__}.")
        if len(names := objectives(term.out_keys)) != 1 or list(term.trains()) != names:
            raise ValueError(
                f"Constrained needs a term whose trains() names its one objective, and {type(term).__name__} has "
                f"{names}. Constrain one of its parts."
            )
        self.term, self.size = term, size
        self.multiplier = Multiplier(initial, size).to(device_of(term))
        self.register_coefficient("limit", limit, -math.inf)

    @property
    def reads_final_observation(self) -> bool:  # type: ignore[override]
        return self.term.reads_final_observation

    @property
    def in_keys(self) -> list[Key]:
        return self.term.in_keys

    def _constrain(self, ctx: Context, term: Tensor | Masked) -> dict[str, Any]:
        x, mask = term if isinstance(term, Masked) else (term, None)
        if self.size is not None and (x.ndim <= len(ctx.shape) or x.shape[-1] != self.size):
            raise ValueError(
                f"size is {self.size}, and {type(self.term).__name__} gives the shape {list(x.shape)}. It must be the "
                "length of the last dimension, as MPO's action_size is that of an action."
            )
        x = widen(x)
        multiplier = self.multiplier().to(x.dtype)
        penalty, dual = stop_gradient(multiplier) * x, multiplier * stop_gradient(self.limit.to(x.dtype) - x)
        if self.size is not None:  # The reduction averages, and each entry is a whole constraint.
            penalty, dual = penalty * self.size, dual * self.size
        elif x.ndim == 0:
            dual = ctx.mean(dual.expand(ctx.shape))  # Nothing if no row counts.
        found = {"loss_penalty": penalty, "loss_multiplier": dual, "value": x}
        masked = {name: each if mask is None else Masked(each, mask) for name, each in found.items()}
        return {**masked, "multiplier": multiplier.mean()}

    def terms(self, ctx: Context) -> Terms:
        terms = terms_of(self.term, ctx)
        if len(names := objectives(terms)) != 1:
            raise ValueError(f"{type(self.term).__name__} gives {names}, and Constrained takes one objective.")
        return {name: x for name, x in terms.items() if not is_objective(name)} | self._constrain(ctx, terms[names[0]])

    def diagnose(self, ctx: Context) -> Terms:
        return self.term.diagnose(ctx)

    def trains(self) -> Routes:
        (route,) = self.term.trains().values()
        return {"loss_penalty": route, "loss_multiplier": [self.multiplier]}

    def trained_parameters(self) -> list[nn.Parameter]:
        return [*self.term.trained_parameters(), *(p for p in self.multiplier.parameters() if p.requires_grad)]
