"""A replay buffer for images, and reading any buffer's rows in pieces, and its priorities."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, TensorDictReplayBuffer

NEXT_PICTURE = ("next", "pixels")


class PictureBuffer(TensorDictReplayBuffer):
    """Holds ``[environments, time]`` rollouts with each image once, and gives the rows back whole.

    A row's next image is the following row's own, unless that row has ``is_init`` or has not arrived. Only those
    are kept apart. The storage must have ``ndim=2``.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # By the row's place in the storage, (time, environment).
        self._apart: dict[tuple[int, int], Tensor] = {}
        self._newest: int | None = None

    def extend(self, rollout: TensorDictBase) -> Tensor:
        index = super().extend(rollout.exclude(NEXT_PICTURE))
        times = index.reshape(-1, len(rollout), 2)[:, 0, 0].tolist()
        starts = rollout["is_init"].reshape(rollout.shape).tolist()
        for env, fresh in enumerate(starts):
            if self._newest is not None and not fresh[0]:
                del self._apart[self._newest, env]
            for step, (time, ends) in enumerate(zip(times, [*fresh[1:], True], strict=True)):
                self._apart.pop((time, env), None)
                if ends:
                    self._apart[time, env] = rollout[NEXT_PICTURE][env, step].to(self.storage.device, copy=True)
        self._newest = times[-1]
        return index

    def empty(self, *args: Any, **kwargs: Any) -> None:
        super().empty(*args, **kwargs)
        self._apart, self._newest = {}, None

    def next_pictures(self, index: Tensor) -> Tensor:
        """The next image of each row that ``index``, ``[rows, 2]``, names."""
        stored = self.storage[:]["pixels"]
        pictures = stored[(index[:, 0] + 1) % len(stored), index[:, 1]]
        for row, place in enumerate(map(tuple, index.tolist())):
            if place in self._apart:
                pictures[row] = self._apart[place]
        return pictures

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        batch = super().sample(batch_size)
        return batch.set(NEXT_PICTURE, self.next_pictures(batch["index"]))


def rows_at(buffer: Any, start: int, stop: int) -> TensorDictBase:
    """The whole rows at these places of the storage's first dimension, on the CPU."""
    rows = buffer.storage[:][start:stop].exclude("index").cpu()
    if isinstance(buffer, PictureBuffer):
        index = torch.cartesian_prod(torch.arange(start, stop), torch.arange(rows.shape[1]))
        rows[NEXT_PICTURE] = buffer.next_pictures(index).cpu().unflatten(0, rows.shape)
    return rows


def read_priorities(sampler: PrioritizedSampler, places: Tensor) -> dict[str, Any]:
    """The sampler's state for these places of the flattened storage, in tensors and plain values."""
    state = sampler.state_dict()
    highest = None if (known := state["_max_priority"][0]) is None else float(known)
    weights = torch.as_tensor(state["_sum_tree"][places.to(sampler.device)]).cpu()
    return {"weights": weights, "highest": highest, "alpha": float(sampler.alpha), "beta": float(sampler.beta)}


def write_priorities(sampler: PrioritizedSampler, stored: dict[str, Any]) -> None:
    """Give the first places of the storage what :func:`read_priorities` returned."""
    state, weights = sampler.state_dict(), stored["weights"].to(sampler.device)
    for tree in ("_sum_tree", "_min_tree"):
        state[tree][torch.arange(len(weights), device=weights.device)] = weights
    highest = (None, None) if stored["highest"] is None else (torch.tensor(stored["highest"]), weights.argmax())
    sampler.load_state_dict(state | {"_max_priority": highest, "_alpha": stored["alpha"], "_beta": stored["beta"]})
