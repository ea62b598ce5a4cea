"""A run's experience, kept as a log in the D4RL layout."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.training.envs.spaces import Spaces
from rlloss.training.envs.units import ActionUnits
from rlloss.training.files import write_atomically


class Experience:
    """Collects ``[environments, time]`` batches. A stretch lasts until the environments are made anew by a resume."""

    def __init__(self) -> None:
        self._earlier: list[dict[str, Tensor]] = []
        self._batches: list[dict[str, Tensor]] = []

    def add(self, batch: TensorDictBase, spaces: Spaces) -> None:
        observation_key, action = spaces.observation_key, batch["action"].detach().cpu()
        columns = {
            "observations": batch[observation_key],
            "actions": ActionUnits(spaces)(action, batch.ndim),
            "rewards": batch["next", "reward"].squeeze(-1),
            "next_observations": batch["next", observation_key],
            "terminals": batch["next", "terminated"].squeeze(-1),
            "timeouts": batch["next", "truncated"].squeeze(-1),
        }
        if spaces.vector_size:
            columns |= {"vectors": batch["observation"], "next_vectors": batch["next", "observation"]}
        self._batches.append({name: x.detach().to("cpu", copy=True) for name, x in columns.items()})

    def state_dict(self) -> dict[str, Any]:
        if not self._batches:
            return {"stretches": self._earlier}
        stretch = {name: torch.cat([batch[name] for batch in self._batches], 1) for name in self._batches[0]}
        # Each environment's rows follow the previous one's in the log, so its unfinished episode has to end.
        stretch["timeouts"][:, -1] = ~stretch["terminals"][:, -1]
        return {"stretches": [*self._earlier, {name: x.flatten(0, 1) for name, x in stretch.items()}]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier, self._batches = state["stretches"], []


def write_log(path: Path, states: list[dict[str, Any]]) -> None:
    stretches = [stretch for state in states for stretch in state["stretches"]]
    if stretches:
        columns: dict[str, Any] = {name: torch.cat([s[name] for s in stretches]).numpy() for name in stretches[0]}
        write_atomically(path, lambda file: np.savez(file, **columns))
