"""Plain functions and TorchRL's estimators, in the form that the checks take."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.value import ValueEstimatorBase

from rlloss.core.estimator import Estimator
from rlloss.core.reduction import is_objective
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.keys import Keys
from rlloss.testing.borrowing import Borrowed

Group: TypeAlias = "nn.Module | Tensor | TensorDictBase | Iterable[Group]"
#: What each objective trains. ``ANY`` stands for all objectives together.
Trains: TypeAlias = Mapping[str, list[Any]]
ANY = "any objective"


def members_of(group: Any) -> list[Any]:
    """The modules and tensors in ``group``."""
    if isinstance(group, Tensor | nn.Module):
        return [group]
    if isinstance(group, TensorDictBase):
        return [x for x in group.values(True, True) if isinstance(x, Tensor)]
    if isinstance(group, str) or not isinstance(group, Iterable):
        raise TypeError(f"Expected a module, a parameter or a list of them, not {group!r}.")
    return [x for member in group for x in members_of(member)]


def _objective(name: str) -> str:
    return name if is_objective(name) else f"loss_{name.removesuffix('_loss')}"


def read_trains(trains: Any) -> Trains:
    if isinstance(trains, Mapping) and not isinstance(trains, TensorDictBase):
        return {name if name == ANY else _objective(name): members_of(group) for name, group in trains.items()}
    return {ANY: members_of(trains)}


def _name_of(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "the function" if name == "<lambda>" else name


@dataclass(frozen=True)
class FunctionLoss:
    """What :func:`as_loss` gives. A call returns the function's results in a TensorDict."""

    function: Callable[[TensorDictBase], Any]
    trains: Trains
    keys: Keys

    def __deepcopy__(self, _: Any) -> "FunctionLoss":
        return self

    def __call__(self, batch: TensorDictBase) -> TensorDict:
        found = self.function(batch)
        if isinstance(found, Tensor):
            return TensorDict({next(iter(self.trains)) if ANY not in self.trains else "loss": found})
        if not isinstance(found, Mapping | TensorDictBase):
            raise TypeError(
                f"{_name_of(self.function)} must return a tensor or a dictionary of them, not a "
                f"{type(found).__name__}. Pick the objectives, as in as_loss(lambda batch: f(batch)[0], ...)."
            )
        tensors = {name: x for name, x in found.items() if isinstance(x, Tensor)}
        named = [name for name in tensors if _objective(name) in self.trains]
        objectives = named or [name for name in tensors if "loss" in name] or list(tensors)
        # A metric must not pass for an objective.
        metrics = {f"({name})": x.detach() for name, x in tensors.items() if name not in objectives}
        return TensorDict({_objective(name): tensors[name] for name in objectives} | metrics)


class BorrowedLoss(Borrowed):
    """A function's loss as a module."""

    def __init__(self, loss: FunctionLoss, batch: TensorDictBase) -> None:
        super().__init__(loss, batch, [x for group in loss.trains.values() for x in group], loss.function)
        self.adapted, self.label, self.given_keys = loss, _name_of(loss.function), loss.keys

    def declared(self) -> Trains:
        return {name: [self.stand_in(x) for x in group] for name, group in self.adapted.trains.items()}

    def forward(self, batch: TensorDictBase) -> TensorDict:
        with self.lent():
            return self.adapted(batch)


def as_loss(
    function: Callable[[TensorDictBase], Any], trains: "Group | Mapping[str, Group]", *, keys: Keys | None = None
) -> FunctionLoss:
    """Let the checks take a plain function. They find its other networks by watching it, and work on copies.

    Args:
        function: Takes a batch in TorchRL's layout, and gives a scalar or a dictionary of them. The objectives are
            the entries that ``trains`` names, or else those with "loss" in their name, or else all. They are added up.
        trains: The modules and tensors that an optimiser steps with it, or a dictionary of them for each objective.
        keys: Other names for the entries that the laws vary: ``reward``, ``done``, ``terminated``, ``truncated``,
            ``action``, ``advantage``, ``value_target``, ``value``, ``sample_log_prob`` and ``action_mask``.

    >>> from rlloss.testing import check_loss
    >>> value = nn.Linear(3, 1)
    >>> def regression(batch):
    ...     return (value(batch["observation"]) - batch["value_target"]).square().mean()
    >>> batch = TensorDict(observation=torch.randn(4, 3), value_target=torch.randn(4, 1), batch_size=[4])
    >>> "broadcast" in check_loss(as_loss(regression, trains=[value]), batch).held
    True
    """
    if not callable(function):
        raise TypeError(f"function must take a batch and give its loss, and a {type(function).__name__} cannot.")
    return FunctionLoss(function, read_trains(trains), dict(keys or {}))


@dataclass(frozen=True)
class AdaptedEstimator:
    """What :func:`as_estimator` gives."""

    source: Any
    gamma: float | None
    keys: Keys

    def __deepcopy__(self, _: Any) -> "AdaptedEstimator":
        return self

    @property
    def takes_gamma(self) -> bool:
        return isinstance(self.source, ValueEstimatorBase) or "gamma" in inspect.signature(self.source).parameters

    def compute(self, batch: TensorDictBase, gamma: float | None) -> dict[str, Tensor]:
        found = self.source(batch, gamma=gamma) if self.takes_gamma and gamma is not None else self.source(batch)
        if isinstance(found, tuple) and len(found) == 2:
            found = {"advantage": found[0], "value_target": found[1]}
        found = {"value_target": found} if isinstance(found, Tensor) else found
        if not isinstance(found, Mapping | TensorDictBase) or "value_target" not in found.keys():  # noqa: SIM118
            raise TypeError(
                f"{_name_of(self.source)} must return the target, a pair (advantage, target), or a dictionary with "
                "'value_target' and perhaps 'advantage'."
            )
        return {name: found[name] for name in ("value_target", "advantage") if name in found.keys()}  # noqa: SIM118


class ForeignEstimator(nn.Module):
    """A function or one of TorchRL's estimators as a module, with a discount that the laws can set."""

    def __init__(self, adapted: AdaptedEstimator, batch: TensorDictBase) -> None:
        super().__init__()
        source, self.adapted, self.given_keys = adapted.source, adapted, adapted.keys
        self.label, self.gamma = _name_of(source), adapted.gamma
        if isinstance(source, ValueEstimatorBase):
            self.source, self.gamma = source, float(source.gamma)
            self.value_network = source.value_network  # TorchRL does not register it as a submodule.
        else:
            parameter = inspect.signature(source).parameters.get("gamma")
            if self.gamma is None and parameter is not None and parameter.default is parameter.empty:
                self.gamma = 0.9
            self.source = Borrowed(lambda rows: adapted.compute(rows, self.gamma), batch, [], source)

    def forward(self, batch: TensorDictBase) -> dict[str, Tensor]:
        source: Any = self.source
        if isinstance(source, Borrowed):
            with source.lent():
                return self.adapted.compute(scratch(batch), self.gamma)
        source.gamma = torch.full_like(source.gamma, self.gamma or 0.0)
        written = source(scratch(batch))
        return {name: written[getattr(source.tensor_keys, name)] for name in ("value_target", "advantage")}

    def value_estimate(self, batch: TensorDictBase) -> Tensor:
        return self(batch)["value_target"]


def as_estimator(source: Any, *, gamma: float | None = None, keys: Keys | None = None) -> Any:
    """Let :func:`check_estimator` take one of TorchRL's value estimators, or a plain function.

    Args:
        source: The estimator, or a function of a batch of trajectories that returns the target, a pair
            ``(advantage, target)``, or a dictionary with ``value_target`` and perhaps ``advantage``. If the function
            has an argument named ``gamma``, the laws set it.
        gamma: The discount factor of a function without that argument. Some laws need to know it.
        keys: Other names for the entries, as for :func:`as_loss`.
    """
    if not callable(source) and not isinstance(source, AdaptedEstimator):
        raise TypeError(f"source must be an estimator or a function of a batch, not a {type(source).__name__}.")
    return (
        source
        if isinstance(source, Estimator | AdaptedEstimator)
        else AdaptedEstimator(source, gamma, dict(keys or {}))
    )
