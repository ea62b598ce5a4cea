"""Gymnasium environments as one batched TorchRL environment."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from rlloss.plumbing.entries import entries_of, fetch, new_batch, put
from rlloss.training.config import RunError
from rlloss.training.envs.factory import EnvSettings
from rlloss.training.envs.spaces import Pixels
from rlloss.training.envs.spaces import Spaces as Spaces
from rlloss.training.envs.vector import InTurn, InWorkers

FLAGS = ("done", "terminated", "truncated")
_total = np.add.reduce  # Without the Python around ndarray.sum.


class EnvError(RunError):
    """An environment raised an exception, or gave something that cannot be learned from."""


class GymBatch(EnvBase):
    """``count`` copies of a Gymnasium environment, stepped in turn in this process, or with ``workers`` in their own.

    It writes a flat float32 ``observation``, or uint8 ``pixels`` of ``[channels, height, width]``, ``is_init`` and any
    ``action_mask``; or both ``pixels`` and ``observation``, for an image beside other entries. It takes continuous
    actions as ``spaces`` bounds them, and clips them, and discrete ones as indices from 0 or one-hot.
    ``GymWrapper`` around a vector environment does the same in several times the time, which on small tasks is most
    of a run. With ``clip_rewards`` it writes the sign of each reward, and still lists the true returns.
    """

    def __init__(
        self,
        name: str | EnvSettings,
        count: int = 1,
        *,
        seed: int = 0,
        device: Any = "cpu",
        pixels: Pixels | None = None,
        workers: bool = False,
        clip_rewards: bool = False,
        render: bool = False,
    ) -> None:
        super().__init__(device=device, batch_size=[count])
        self.settings = settings = name if isinstance(name, EnvSettings) else EnvSettings(name, pixels=pixels, raw=True)
        self.copies = [settings.make(render=render and i == 0) for i in range(1 if workers else count)]
        self.spaces = spaces = settings.describe(self.copies[0])
        self._stepper = InWorkers(settings, count) if workers else InTurn(self.copies)
        self._clip_rewards, self._count = clip_rewards, count
        flag, dtype = Categorical(2, (count, 1), dtype=torch.bool), torch.uint8 if spaces.pixels else torch.float32
        observation = Unbounded((count, *spaces.observation_shape), dtype=dtype)
        masks = (
            {"action_mask": Binary(spaces.choices, (count, spaces.choices), dtype=torch.bool)} if spaces.masked else {}
        )
        vector = {"observation": Unbounded((count, spaces.vector_size))} if spaces.vector_size else {}
        self.observation_spec = Composite(
            {spaces.observation_key: observation, "is_init": flag, **vector, **masks}, shape=[count]
        )
        self._vector, self._scale = np.zeros((count, spaces.vector_size), np.float32), tuple(np.array(spaces.scale))
        self._mask, self._steps = np.ones((count, spaces.choices), bool), np.zeros(count, int)
        self.action_spec = spaces.action_spec.expand(count, *spaces.action_spec.shape)
        self.reward_spec = Unbounded((count, 1))
        self.full_done_spec = Composite({name: flag.clone() for name in FLAGS}, shape=[count])
        #: The returns of the episodes that have ended, until someone empties the list.
        self.returns: list[float] = []
        #: Copies that no longer step, which spares an evaluation the episodes it has no use for.
        self.paused = np.zeros(count, bool)
        self._observation = np.zeros(observation.shape, np.uint8 if spaces.pixels else np.float32)
        self._earned, self.ended = np.zeros(count), np.zeros(count, bool)
        self._no_flags = torch.zeros((4, count, 1), dtype=torch.bool, device=device).unbind()
        self._action_space: Any = self.copies[0].action_space
        #: Whether any episode has begun.
        self.has_started = False
        self._on_cpu, self._state_keys = self.device.type == "cpu", (*FLAGS, "is_init", spaces.observation_key)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        self._seeds: list[int | None] = np.random.SeedSequence(seed).generate_state(self._count).tolist()

    def _tensor(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x) if self._on_cpu else torch.from_numpy(x).to(self.device)

    def _state(self, marks: np.ndarray | None) -> TensorDict:
        """``marks`` has a row for each of the flags and for ``is_init``, unless nothing starts or ends."""
        flags = self._no_flags if marks is None else self._tensor(marks[..., None]).unbind()
        entries = dict(zip(self._state_keys, (*flags, self._tensor(self._observation.copy())), strict=True))
        if self.spaces.vector_size:
            entries["observation"] = self._tensor(self._vector.copy())
        if self.spaces.masked:
            entries["action_mask"] = self._tensor(self._mask.copy())
        return new_batch(entries, self.batch_size, self.device)

    def _observe(self, i: int, observation: Any, info: dict[str, Any]) -> None:
        self._observation[i] = np.asarray(observation).reshape(self._observation.shape[1:])
        if self.spaces.vector_size:
            self._vector[i] = info["vector"]
        if self.spaces.masked:
            mask = info["action_mask"]
            self._mask[i] = np.concatenate(mask) if isinstance(mask, tuple) else np.ravel(mask)

    def _results(self, method: Any, *arguments: Any) -> Iterator[tuple[int, Any]]:
        try:
            yield from method(*arguments)
        except Exception as error:
            raise EnvError(f"{self.settings.name} raised {type(error).__name__}: {error}") from error

    def _check(self, reward: np.ndarray, terminated: np.ndarray) -> None:
        """Nothing reads the state after a termination, so that alone may be anything."""
        masks_allow = not self.spaces.masked or self._mask.any(-1).all()
        vector = self._vector if self.spaces.pixels else self._observation
        if masks_allow and math.isfinite(_total(reward, None) + _total(vector, None)):
            return
        problems = {
            "a reward that is not finite": ~np.isfinite(reward),
            "an observation that is not finite": ~np.isfinite(vector).all(-1) & ~terminated,
            "an action mask that allows nothing": self.spaces.masked & ~self._mask.any(-1) & ~terminated,
        }
        for problem, found in problems.items():
            for i in np.flatnonzero(found & ~self.paused):
                raise EnvError(
                    f"{self.settings.name} gave {problem} at step {self._steps[i]} of an episode, in copy {i}"
                )

    def _restart(self, chosen: np.ndarray) -> TensorDict:
        for i, (observation, info) in self._results(self._stepper.reset, chosen, self._seeds):
            self._observe(i, observation, info)
            self._seeds[i], self._earned[i], self._steps[i] = None, 0.0, 0
        self._check(np.zeros(self._count), ~chosen)
        marks = np.zeros((4, self._count), bool)
        marks[3] = chosen
        return self._state(marks)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDict:
        self.has_started = True
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        return self._restart(np.ones_like(self.paused) if chosen is None else chosen.reshape(-1).numpy(force=True))

    def _actions(self, tensordict: TensorDictBase) -> Any:
        # A loaded policy's "action" already counts from the first choice's value.
        key = "action_index" if self.spaces.start and "action_index" in tensordict else "action"
        actions, space = fetch(tensordict, key).numpy(force=True), self._action_space
        if self.spaces.factors:
            return actions.reshape(-1, *space.shape) + space.start
        if self.spaces.discrete:
            return ((actions.argmax(-1) if actions.ndim > 1 else actions) + space.start).tolist()
        if not (math.isfinite(_total(actions, None)) or np.isfinite(actions).all()):
            raise RunError("The policy gave a non-finite action.")
        if self.spaces.units:
            middle, half_range = self._scale
            actions = middle + half_range * actions.reshape(self._count, -1)
        actions = np.minimum(np.maximum(actions.reshape(-1, *space.shape), space.low), space.high)
        return (actions if space.dtype.kind == "f" else actions.round()).astype(space.dtype, copy=False)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Uniformly random actions, among the legal ones."""
        tensordict = super().rand_action(tensordict)
        if self.spaces.masked:
            legal = self._tensor(self._mask.astype(np.float32)).split(self.spaces.factors or self.spaces.choices, -1)
            tensordict["action"] = torch.cat([x.multinomial(1) for x in legal], -1).reshape(self.action_spec.shape)
        return tensordict

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        reward, flags = np.zeros(self._count), np.zeros((4, self._count), bool)
        for i, result in self._results(self._stepper.step, self._actions(tensordict), self.paused):
            observation, reward[i : i + 1], terminated, truncated, info = result
            self._observe(i, observation, info)
            if terminated or truncated:
                flags[:3, i] = True, bool(terminated), bool(truncated)
        np.add(self._steps, 1, out=self._steps)
        self._check(reward, flags[1])
        np.add(self._earned, reward, out=self._earned)
        self.ended[:] = flags[0]
        if ends := np.count_nonzero(self.ended):
            self.returns.extend(self._earned[self.ended].tolist())
        following = self._state(flags if ends else None)
        reward = np.sign(reward) if self._clip_rewards else reward
        put(following, "reward", self._tensor(reward.astype(np.float32)[:, None]))
        return following

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """What the base class does, without its checks of specs and keys at every step."""
        following = self._step(tensordict)
        # A recurrent policy leaves its new state under "next".
        carried = {}
        if (written := fetch(tensordict, "next")) is not None:
            carried = {key: value for key, value in written.items() if fetch(following, key) is None}
        state = self._restart(self.ended) if np.count_nonzero(self.ended) else following
        entries = {**entries_of(tensordict), **carried, **entries_of(state)}
        for key in ("action", "action_index", "next", "reward"):
            entries.pop(key, None)
        if "collector" in entries:
            entries["collector"] = entries["collector"].copy()
        start = new_batch(entries, following.batch_size, following.device)
        for key, value in carried.items():
            put(following, key, value)
        put(tensordict, "next", following)
        return tensordict, start

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._stepper.close()
        self.is_closed = True
