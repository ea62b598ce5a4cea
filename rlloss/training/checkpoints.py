"""What a checkpoint holds of each kind of component.

``torchrl.checkpoint`` replaces a checkpoint by two renames, between which a kill leaves none under its name, and
stores a buffer's whole capacity. These states go into one file instead, and hold only the rows that are filled.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.data import PrioritizedSampler, ReplayBuffer

from rlloss.core.update import Update
from rlloss.migrations import optimizer_state
from rlloss.plumbing.torchrl_internals import write_position
from rlloss.training import files
from rlloss.training.buffers import read_priorities, rows_at, write_priorities
from rlloss.training.config import RunError
from rlloss.training.experience import Experience
from rlloss.training.n_steps import NStepRows
from rlloss.training.processes import Processes

_HOW_IT_RUNS = ("name", "fused", "foreach", "capturable")
# How many rows pass between a buffer's device and the CPU at once.
PIECE = 4096


def _piece(shape: torch.Size) -> int:
    return max(1, PIECE // shape[1:].numel())


def _refill(buffer: Any, rows: TensorDict) -> None:
    buffer.empty()
    # A buffer is sized to --frames, and a storage of several dimensions rounds its size up.
    if rows.numel() >= buffer.storage.max_size + rows.shape[1:].numel():
        raise RunError(f"The run's buffer already holds {rows.numel()} rows, so --frames cannot be set this low.")
    for piece in rows.split(_piece(rows.shape)):
        buffer.extend(piece.transpose(0, buffer.dim_extend) if buffer.dim_extend else piece)


def state_of(component: Any) -> Any:
    if isinstance(component, dict):
        return component
    if not isinstance(component, ReplayBuffer):
        return component.state_dict()
    if len(component) == 0:
        return None
    shape = component.storage[:].shape
    # Oldest first, so that a restored buffer overwrites the same rows next.
    length, oldest, size = shape[0], write_position(component) % shape[0], _piece(shape)
    rows = rows_at(component, 0, 1).apply(lambda x: x.new_empty((length, *x.shape[1:])), batch_size=shape)
    for first, last in ((oldest, length), (0, oldest)):
        for start in range(first, last, size):
            piece, at = rows_at(component, start, min(start + size, last)), (start - oldest) % length
            rows[at : at + len(piece)] = piece
    state = {"rows": rows.to_dict(), "batch_size": list(rows.batch_size)}
    if isinstance(component.sampler, PrioritizedSampler):
        places = torch.arange(shape.numel(), device="cpu").reshape(length, -1).roll(-oldest, 0).flatten()
        state["priorities"] = read_priorities(component.sampler, places)
    return state


def restore(component: Any, state: Any) -> None:
    if isinstance(component, dict):
        component.update(state)
    elif isinstance(component, ReplayBuffer):
        if state is not None:
            _refill(component, TensorDict(state["rows"], state["batch_size"]))
            if "priorities" in state:
                write_priorities(component.sampler, state["priorities"])
    elif isinstance(component, torch.optim.Optimizer):
        state = optimizer_state(state, [len(group["params"]) for group in component.param_groups])
        # The run may go on with another device, or with CUDA graphs.
        for stored, group in zip(state["param_groups"], component.param_groups, strict=True):
            stored.update({name: group[name] for name in _HOW_IT_RUNS if name in group})
            if "lr" in group:
                rate = float(stored["lr"])
                stored["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate
        component.load_state_dict(state)
    else:
        component.load_state_dict(state)


class Updates(dict[str, Update]):
    """A run's updates, which go on from their stored state whether they are built before it is read or after."""

    _stored: Mapping[str, Any] = {}
    _calls = 0

    def add(self, prefix: str, update: Update) -> None:
        name = f"{prefix}#{sum(name.rpartition('#')[0] == prefix for name in self)}"
        self[name] = update
        update.load_state_dict(self._stored.get(name, {"calls": self._calls}))

    def resume(self, stored: Mapping[str, Any] | None, calls: int) -> None:
        """``calls`` is each one's count if the checkpoint holds none."""
        self._stored, self._calls = stored or {}, calls if stored is None else 0
        for name, update in self.items():
            update.load_state_dict(self._stored.get(name, {"calls": self._calls}))

    def states(self) -> dict[str, Any]:
        return {**self._stored, **{name: update.state_dict() for name, update in self.items()}}


class Checkpoint:
    """The file at ``path``, with the state of each of the ``components``. Each process keeps its own experience."""

    def __init__(self, path: Path, components: Mapping[str, Any], processes: Processes) -> None:
        self.path, self.components, self.processes = path, components, processes

    def write(self, progress: dict[str, Any]) -> None:
        for name, module in self.components.items():
            if isinstance(module, nn.Module) and not all(p.isfinite().all() for p in module.parameters()):
                raise RunError(
                    f"The weights of {name!r} are not finite at frame {progress['frames']}. The last checkpoint is "
                    "kept."
                )
        states = {name: state_of(component) for name, component in self.components.items()}
        own = [name for name, x in self.components.items() if isinstance(x, ReplayBuffer | Experience | NStepRows)]
        ranks = self.processes.gather_on_first({name: states.pop(name) for name in own})
        if self.processes.rank == 0:
            files.write_tensors(self.path, {**progress, "shared": states, "ranks": ranks})

    def restore(self) -> dict[str, Any]:
        """Give each component its state. Returns the progress that was written with them."""
        stored = files.read_tensors(self.path)
        try:
            if (count := len(stored["ranks"])) != self.processes.count:
                raise RunError(f"{self.path} is from a run of {count} process(es). Resume it with as many.")
            states = stored["shared"] | stored["ranks"][self.processes.rank]
            for name, component in self.components.items():
                restore(component, states[name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise RunError(f"{self.path} does not fit this run: {' '.join(str(error).split())[:200]}") from error
        return {name: x for name, x in stored.items() if name not in ("shared", "ranks")}
