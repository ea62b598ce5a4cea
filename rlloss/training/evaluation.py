"""The score of a policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrl.envs import ExplorationType

from rlloss._extras import require
from rlloss.plumbing.modes import exploring
from rlloss.training.config import RunError
from rlloss.training.envs.action_range import action_range
from rlloss.training.envs.factory import EnvSettings
from rlloss.training.envs.gym_batch import GymBatch
from rlloss.training.envs.requirements import MOST_COPIES
from rlloss.training.envs.spaces import Pixels, Spaces

# An environment without a time limit would let a good policy run for ever. An Atari game ends there by convention.
LONGEST_EPISODE, LONGEST_GAME = 10_000, 27_000
#: The run whose ``with`` block is open.
OPEN_RUN: ContextVar[Any] = ContextVar("open_run", default=None)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """For a policy that draws even without exploration. The caller's random state is left alone."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def _time_limit(env: Any, settings: EnvSettings) -> int:
    """The most steps of an episode, or 0 if nothing says."""
    limits = [settings.kwargs.get("max_episode_steps"), env.spec and env.spec.max_episode_steps]
    if env.has_wrapper_attr("_max_episode_steps"):  # A TimeLimit around an environment that has no spec.
        limits.insert(0, env.get_wrapper_attr("_max_episode_steps"))
    return next((x for x in limits if x and x > 0), LONGEST_GAME if settings.is_atari else 0)


def _check_units(trained: Spaces | None, found: Spaces, env: str | EnvSettings) -> None:
    if trained is not None and trained.units and trained.units != found.units:
        raise RunError(
            f"The network's actions between -1 and 1 stand for the bounds {trained.bounds}, and the environment has "
            f"{found.bounds}. Score load_policy(folder), which acts in the environment's units."
        )
    of_run = getattr(OPEN_RUN.get(), "spaces", None)
    if trained is None and isinstance(env, str) and found.low and of_run and of_run.units == found.bounds:
        raise RunError(
            f"The run's networks act between -1 and 1, {env} takes {found.bounds}, and nothing says which this policy "
            "does. Use run.evaluate(policy, episodes) for the former, or pass EnvSettings(name) for the latter."
        )


def evaluate(
    policy: nn.Module,
    env: str | EnvSettings,
    episodes: int,
    *,
    seed: int = 0,
    device: Any = "cpu",
    pixels: Pixels | None = None,
    video: str | Path | None = None,
    steps: int = 0,
) -> dict[str, float]:
    """The mean and standard deviation of the return over fresh episodes, without exploration.

    Each episode has a copy of the environment to itself: restarting early finishers would favour short episodes.
    ``video`` names an .mp4 or .gif file for the first one. With ``steps``, the return is that of at most so many.
    A network that a run has trained on actions between -1 and 1 gets an environment that takes those.
    """
    if not 0 < episodes <= MOST_COPIES:
        raise RunError(f"--episodes must be above 0 and at most {MOST_COPIES:,}, not {episodes}.")
    if video is not None and Path(video).suffix not in (".mp4", ".gif"):
        raise RunError(f"The video's name must end in .mp4 or .gif, unlike {video}.")
    imageio = None if video is None else require("imageio.v2", "video")
    settings = env if isinstance(env, EnvSettings) else EnvSettings(env, pixels=pixels, raw=True)
    if (trained := action_range(policy)) is not None:
        settings = replace(settings, scale_actions=bool(trained.units))
    batch = GymBatch(settings, episodes, seed=seed, device=device, render=video is not None)
    first, frames = batch.copies[0], list[Any]()
    limit = steps or _time_limit(first, batch.settings)
    returns, modes = np.zeros(episodes), {module: module.training for module in policy.modules()}
    try:
        _check_units(trained, batch.spaces, env)
        with torch.no_grad(), exploring(ExplorationType.DETERMINISTIC), _seeded(seed, torch.device(device)):
            policy.eval()
            state = batch.reset()
            for _ in range(limit or LONGEST_EPISODE):
                if imageio is not None and not batch.paused[0]:
                    frames.append(np.array(first.render()))
                step, state = batch.step_and_maybe_reset(policy(state))
                returns += step["next", "reward"].numpy(force=True)[:, 0]
                batch.paused |= batch.ended
                if batch.paused.all():
                    break
    finally:
        for module, mode in modes.items():
            module.training = mode
        batch.close()
    if not limit and (cut := int((~batch.paused).sum())):
        raise RunError(
            f"{cut} of {episodes} evaluation episodes had not ended after {LONGEST_EPISODE} steps, so their return is "
            "unknown. Say how many steps count with --eval-steps N, which train --resume and evaluate take."
        )
    if imageio is not None and video is not None:
        if frames[0].ndim != 3:
            raise RunError(f"{batch.settings.name} renders no picture, so there is no video to write.")
        fps = (first.metadata.get("render_fps") or 30) / batch.settings.action_repeat
        options = {"duration": 1000 / fps} if Path(video).suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        imageio.mimwrite(video, frames, **options)
    return {"eval_return_mean": float(returns.mean()), "eval_return_std": float(returns.std())}
