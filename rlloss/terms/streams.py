"""Several reward streams behind one advantage."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from rlloss.batch.context import context_for
from rlloss.batch.episodes import EpisodeKeys
from rlloss.core.compose import Compose
from rlloss.core.estimator import Estimator, write_results
from rlloss.core.parts import Parts
from rlloss.plumbing.faults import Flag
from rlloss.plumbing.keys import Key, Keys, Renamable, accepted, check_accepted, rename, unique
from rlloss.plumbing.modes import training_modes
from rlloss.terms.critics import ValueLoss

ENTRIES = ("advantage", "value_target", "state_value")


class RewardStreams(Renamable, TensorDictModuleBase):
    """Runs an estimator for each reward stream, and writes ``advantage = sum(weight * stream's advantage)``.

    Each stream's own ``advantage``, ``value_target`` and ``state_value`` go under ``("streams", name)``. Call it once
    a rollout, before shuffling. ``streams["x"]`` is an estimator, and ``streams.weights["x"] = 0.5`` changes a weight.

    Args:
        estimators: The streams by name: any that write an advantage. Each has its own discount and value head, and
            names its reward with ``keys={"reward": ...}``.
            The heads may be networks that share a trunk, or one network that writes several entries,
            which each estimator picks from with ``keys={"value": ...}``.
        weights: Factors for some streams' advantages; the default is 1.
        keys: Other names for the entries that all streams share, as for :meth:`set_keys`.

    >>> from tensordict import TensorDict
    >>> from rlloss import GAE
    >>> step = {"reward": [1.0], "bonus": [0.5], "state_value": [0.0], "terminated": [1], "done": [1]}
    >>> estimators = {"task": GAE(None), "bonus": GAE(None, episodic=False, keys={"reward": "bonus"})}
    >>> streams = RewardStreams(estimators, weights={"task": 2.0})
    >>> streams(TensorDict({"state_value": [0.0], "next": step}, [1]))["advantage"]
    tensor([[2.5000]])
    """

    @dataclass
    class _AcceptedKeys:
        advantage: Key = "advantage"

    loss_mask_key: Key | None = "auto"

    def __init__(
        self,
        estimators: Mapping[str, Estimator],
        *,
        weights: Mapping[str, float] | None = None,
        keys: Keys | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(estimators, Mapping) or not estimators:
            raise ValueError("RewardStreams takes a dictionary with at least one GAE, such as {'task': GAE(value)}.")
        heads: dict[Any, str] = {}
        for name, estimator in estimators.items():
            if not isinstance(estimator, Estimator) or estimator.tensor_keys.advantage not in estimator.out_keys:
                raise TypeError(
                    f"The stream {name!r} must be an estimator that writes an advantage, such as rlloss.GAE, not a "
                    f"{type(estimator).__name__}."
                )
            other = heads.setdefault((estimator.value, estimator.tensor_keys.value), name)
            if other != name and estimator.value is not None:
                raise ValueError(
                    f"The streams {other!r} and {name!r} have the same value head. Give each its own network, or "
                    "name another output of this one with keys={'value': ...}."
                )
        self.estimators = Parts(estimators, "stream")
        self.weights = self.estimators.weighted(weights)
        self._start_keys(keys)

    def __getitem__(self, name: str) -> Any:
        return self.estimators[self.weights._check(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimators)

    def set_keys(self, **keys: Key | None) -> None:
        """Rename ``advantage``, or an episode flag in all streams. Rename the rest through ``streams[name]``."""
        check_accepted(type(self).__name__, keys, [*accepted(self), *EpisodeKeys.__dataclass_fields__])
        rename(self, {name: key for name, key in keys.items() if name in accepted(self)})
        for stream in self:
            self[stream].set_keys(**{name: key for name, key in keys.items() if name not in accepted(self)})

    def _entries(self, name: str) -> dict[str, Key]:
        """Those of the usual three results that a stream writes, each with its own key for it."""
        keys = self[name].tensor_keys
        own = zip(ENTRIES, (keys.advantage, keys.value_target, keys.value), strict=True)
        return {entry: key for entry, key in own if key in self[name].out_keys}

    @property
    def in_keys(self) -> list[Key]:
        return unique(key for name in self for key in self[name].in_keys)

    @property
    def out_keys(self) -> list[Key]:
        return [
            self.tensor_keys.advantage,
            *(("streams", name, entry) for name in self for entry in self._entries(name)),
        ]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the detached results into ``tensordict`` and return it; if it is locked, into a shallow copy."""
        outputs: dict[Key, Any] = {}
        with Flag(type(self).__name__) as flag, torch.no_grad(), training_modes():
            # One view for all, so a shared trunk runs once on it.
            rows = context_for(self, tensordict)
            for name in self:
                results = self[name].outputs(rows)
                outputs |= {("streams", name, entry): results[key] for entry, key in self._entries(name).items()}
            weighted: list[Any] = [self.weights.scale(name, outputs["streams", name, "advantage"]) for name in self]
            widest = max(weighted, key=torch.Tensor.dim)
            columns = (rows.as_column(f"{n}'s advantage", x, widest) for n, x in zip(self, weighted, strict=True))
            outputs[self.tensor_keys.advantage] = sum(columns)
        return write_results(tensordict, rows, outputs, flag)

    def value_loss(self, *, clip: float | None = None) -> Compose:
        """A :class:`~rlloss.ValueLoss` for each stream's head against its stored target, as ``loss_<name>``."""
        parts = {}
        for name in self:
            if self[name].value is None:
                raise ValueError(f"The stream {name!r} has no value network to train. Give its GAE one.")
            keys = {
                "value": self[name].tensor_keys.value,
                "value_target": ("streams", name, "value_target"),
                "old_value": ("streams", name, "state_value"),
            }
            parts[name] = ValueLoss(self[name].value, clip=clip, keys=keys)
        return Compose(parts)
