"""Losses that add up."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchrl.objectives import LossModule

from rlloss.batch.context import Context
from rlloss.core import torchrl_parts
from rlloss.core.loss import Loss, Routes
from rlloss.core.misuse import check_parts
from rlloss.core.parts import Parts
from rlloss.core.reduction import TD_ERROR, Reduction, Terms, is_objective, objectives, priority
from rlloss.core.schedule import is_partial, is_resting
from rlloss.plumbing.keys import Key, Keys, unique


def _objective_name(part: str, name: str, count: int) -> str:
    return f"loss_{part}" if count == 1 or name == "loss" else f"loss_{part}_{name.removeprefix('loss_')}"


class Compose(Loss):
    """Several losses as one, which share their passes through the networks and their random draws.

    A part named ``x`` gives ``loss_x``, or ``loss_x_actor`` and so on if it has several objectives, and its metrics
    as ``x/name``. ``loss["x"]`` is the part. The reduction and mask of the outermost loss hold for all.

    Args:
        parts: Losses by name: terms, algorithms, other compositions, or TorchRL's own losses.
        weights: Factors for some parts' objectives, already applied in the output; the default is 1.
            ``loss.weights["x"] = 0.1`` changes one, without recompiling.
        reduction: As for :class:`~rlloss.Loss`.
        keys: Other names for the batch's entries, passed to every part that has them.
    """

    def __init__(
        self,
        parts: Mapping[str, LossModule],
        *,
        weights: Mapping[str, float] | None = None,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        super().__init__(reduction=reduction, keys=keys)
        if not isinstance(parts, Mapping) or not parts:
            raise ValueError("Compose takes a dictionary with at least one loss, such as {'actor': QPolicyLoss(...)}.")
        for name, part in parts.items():
            if not isinstance(part, LossModule):
                raise TypeError(f"The part {name!r} must be a LossModule, not a {type(part).__name__}.")
            if not isinstance(part, Loss):
                torchrl_parts.adopt(part)
        self.parts = Parts(parts, "part")
        self.weights = self.parts.weighted(weights)
        check_parts(self)
        _ = self.out_keys  # Refuses colliding names now, as far as the parts declare them.

    def __getitem__(self, name: str) -> Any:
        return self.parts[self.weights._check(name)]

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def _gather(self, outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The parts' entries under their names in this loss."""
        gathered = {}
        for part, entries in outputs.items():
            # A part keeps the names that it has when all of it takes part.
            count = len(objectives(self[part].out_keys if is_partial(self, part) else entries))
            for name, entry in entries.items():
                name = _objective_name(part, name, count) if is_objective(name) else f"{part}/{name}"
                if name in gathered:
                    raise ValueError(f"Two parts both give {name!r}. Rename the part {part!r}.")
                gathered[name] = entry
        return gathered

    def terms(self, ctx: Context) -> Terms:
        outputs, errors = {}, []
        weights = self.weights
        for name, part in self.parts.items():
            if is_resting(self, name):
                continue
            terms: dict[str, Any] = dict(torchrl_parts.terms_of(part, ctx))
            if TD_ERROR in terms:
                errors.append(terms.pop(TD_ERROR))
            outputs[name] = {key: weights.scale(name, x) if is_objective(key) else x for key, x in terms.items()}
        gathered = self._gather(outputs)
        if errors:
            gathered[TD_ERROR] = errors[0] if len(errors) == 1 else torch.stack([priority(ctx, x) for x in errors], -1)
        return gathered

    def _ours(self) -> dict[str, Loss]:
        return {name: part for name, part in self.parts.items() if isinstance(part, Loss)}

    def diagnose(self, ctx: Context) -> Terms:
        return self._gather({name: part.diagnose(ctx) for name, part in self._ours().items()})

    def trains(self) -> Routes:
        """The routes of all parts but TorchRL's own losses, which declare none."""
        outputs: dict[str, Any] = {}
        for name, part in self._ours().items():
            # The part's undeclared objectives still count when its declared ones are named.
            outputs[name] = dict.fromkeys(objectives(part.out_keys)) | dict(part.trains())
        return {name: route for name, route in self._gather(outputs).items() if route is not None}

    def trained_parameters(self) -> list[nn.Parameter]:
        found: list[nn.Parameter] = []
        for part in self.parts.values():
            found += part.trained_parameters() if isinstance(part, Loss) else part.parameters()
        return list(dict.fromkeys(p for p in found if p.requires_grad))

    @property
    def reads_final_observation(self) -> bool:  # type: ignore[override]
        return any(part.reads_final_observation for part in self._ours().values())

    @property
    def in_keys(self) -> list[Key]:
        parts = [key for part in self.parts.values() for key in getattr(part, "in_keys", ())]
        return unique([*parts, *self.reads(), *self._spelled_out()])

    def reads(self) -> list[Key]:
        return []

    @property
    def out_keys(self) -> list[Key]:
        declared = {name: objectives(getattr(part, "out_keys", ())) for name, part in self.parts.items()}
        return list(self._gather({name: dict.fromkeys(keys) for name, keys in declared.items()}))
