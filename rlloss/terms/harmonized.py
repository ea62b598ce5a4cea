"""Learned weights for terms of very different sizes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rlloss.batch.context import Context
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import Masked, Reduction, Terms, is_objective, objectives
from rlloss.core.torchrl_parts import terms_of
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import both, masked_mean
from rlloss.plumbing.faults import refuse_if
from rlloss.plumbing.keys import Key, Keys


class Harmonizer(nn.Module):
    """Holds one ``log_scale``, which starts at 0."""

    def __init__(self, like: Tensor | None) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()) if like is None else like.new_zeros(()))


def _suffix(objective: str) -> str:
    return objective.removeprefix("loss")


class Harmonized(Loss):
    """A learned weight for a non-negative term, as in HarmonyDream: ``exp(-s) * L + softplus(s)``.

    ``s`` settles where ``exp(s) = (L + sqrt(L^2 + 4 L)) / 2``, so a large term is scaled down and a small one up.
    Each objective ``loss_x`` of ``term`` gets its own ``s``, and becomes ``loss_harmonized_x``, with the metrics
    ``raw_x`` for ``L`` and ``weight_x`` for ``exp(-s)``. A negative mean is an error, since ``s`` would fall for ever.

    The scales are in ``harmonizers`` and among the ``trained_parameters()``. Give them to the optimiser, and to the
    gradient clipping, of the networks that ``term`` trains.

    >>> from tensordict import TensorDict
    >>> from tensordict.nn import TensorDictModule
    >>> from rlloss import ValueLoss
    >>> loss = Harmonized(ValueLoss(TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])))
    >>> sorted(loss(TensorDict(observation=torch.ones(4, 3), value_target=torch.ones(4), batch_size=[4])).keys())
    ['loss_harmonized_value', 'raw_value', 'weight_value']
    """

    def __init__(self, term: Loss, *, reduction: Reduction = "mean", keys: Keys | None = None) -> None:
        super().__init__(reduction=reduction, keys=keys)
        if not isinstance(term, Loss):
            raise TypeError(
                f"term must be an rlloss.Loss, not a {type(term).__name__}. Put a TorchRL loss in a Compose."
            )
        names = objectives(term.out_keys)
        if not names:
            raise ValueError(f"{type(term).__name__} must name its objectives in trains(), so that each gets a weight.")
        self.term = term
        like = next((p for p in term.parameters() if p.is_floating_point()), None)
        self.harmonizers = nn.ModuleDict({name: Harmonizer(like) for name in names})

    @property
    def reads_final_observation(self) -> bool:  # type: ignore[override]
        return self.term.reads_final_observation

    @property
    def in_keys(self) -> list[Key]:
        return self.term.in_keys

    @property
    def out_keys(self) -> list[Key]:
        return [f"loss_harmonized{_suffix(name)}" for name in self.harmonizers]

    def _harmonize(self, ctx: Context, name: str, term: Tensor | Masked) -> dict[str, Any]:
        if name not in self.harmonizers:
            raise ValueError(f"{type(self.term).__name__} gives {name!r}, which its trains() does not name.")
        x, mask = term if isinstance(term, Masked) else (term, None)
        log_scale = widen(self.harmonizers[name].log_scale)  # type: ignore[arg-type]
        weight, penalty = (-log_scale).exp(), softplus(log_scale)
        if x.ndim == 0:
            mean, penalty = x.detach(), ctx.mean(penalty.expand(ctx.shape))  # No penalty if no row counts.
        else:
            mean = masked_mean(x.detach(), both(ctx.mask_for(x), mask))
        refuse_if(mean < 0, f"Harmonized needs a non-negative term, and {name!r} is negative.")
        harmonized, suffix = widen(x) * weight + penalty, _suffix(name)
        return {
            f"loss_harmonized{suffix}": harmonized if mask is None else Masked(harmonized, mask),
            f"raw{suffix}": term,
            f"weight{suffix}": weight,
        }

    def terms(self, ctx: Context) -> Terms:
        terms: dict[str, Any] = {}
        for name, term in terms_of(self.term, ctx).items():
            terms |= self._harmonize(ctx, name, term) if is_objective(name) else {name: term}
        return terms

    def diagnose(self, ctx: Context) -> Terms:
        return self.term.diagnose(ctx)

    def trains(self) -> Routes:
        routes = self.term.trains().items()
        return {f"loss_harmonized{_suffix(name)}": [*route, self.harmonizers[name]] for name, route in routes}

    def trained_parameters(self) -> list[nn.Parameter]:
        return [*self.term.trained_parameters(), *(p for p in self.harmonizers.parameters() if p.requires_grad)]
