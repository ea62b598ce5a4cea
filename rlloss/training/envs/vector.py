"""Copies of an environment, stepped in this process or each in one of its own."""

import signal
from collections.abc import Iterator
from functools import partial
from multiprocessing import parent_process
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from rlloss.training.envs.factory import EnvSettings


def leave_interrupts_to_the_parent() -> None:
    """Ctrl-C reaches every process, and the run needs its workers until it has written a checkpoint."""
    if parent_process() is not None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


class InTurn:
    """Both methods give, for each chosen copy, its position and what Gymnasium's method of that name returns."""

    def __init__(self, copies: list[gymnasium.Env]) -> None:
        self.copies = copies

    def reset(self, chosen: np.ndarray, seeds: list[int | None]) -> Iterator[tuple[int, Any]]:
        return ((i, self.copies[i].reset(seed=seeds[i])) for i in np.flatnonzero(chosen).tolist())

    def step(self, actions: Any, paused: np.ndarray) -> Iterator[tuple[int, Any]]:
        return ((i, env.step(actions[i])) for i, env in enumerate(self.copies) if not paused[i])

    def close(self) -> None:
        for env in self.copies:
            env.close()


def _in_worker(settings: EnvSettings) -> gymnasium.Env:
    leave_interrupts_to_the_parent()
    return settings.make()


def _info(infos: dict[str, Any], i: int) -> dict[str, Any]:
    return {key: infos[key][i] for key in ("action_mask", "vector") if key in infos}


class InWorkers:
    """The same, with Gymnasium's ``AsyncVectorEnv``. No copy can pause."""

    def __init__(self, settings: EnvSettings, count: int) -> None:
        self.envs: Any = AsyncVectorEnv([partial(_in_worker, settings)] * count, autoreset_mode=AutoresetMode.DISABLED)

    def reset(self, chosen: np.ndarray, seeds: list[int | None]) -> Iterator[tuple[int, Any]]:
        observations, infos = self.envs.reset(seed=list(seeds), options={"reset_mask": chosen.copy()})
        return ((i, (observations[i], _info(infos, i))) for i in np.flatnonzero(chosen).tolist())

    def step(self, actions: Any, paused: np.ndarray) -> Iterator[tuple[int, Any]]:
        *results, infos = self.envs.step(np.asarray(actions))
        return ((i, (*row, _info(infos, i))) for i, row in enumerate(zip(*results, strict=True)))

    def close(self) -> None:
        self.envs.close(terminate=True)
