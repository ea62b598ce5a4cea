"""What a recipe asks of an environment."""

import numpy as np

from rlloss.training.config import RunError
from rlloss.training.envs.spaces import Spaces

MOST_COPIES, MOST_WORKERS = 65_536, 1024


def check_copies(count: int, *, workers: bool) -> None:
    if count > (most := MOST_WORKERS if workers else MOST_COPIES):
        raise RunError(f"--envs must be at most {most}, not {count}.")


def check_spaces(spaces: Spaces, recipe: str, env: str, *, continuous: bool, images: bool) -> None:
    if spaces.pixels and not images:
        raise RunError(
            f"{env} observes images, and {recipe} takes vectors. Try ppo, dqn or dreamer-v3, or flatten them with "
            "--raw-env."
        )
    if continuous and (spaces.discrete or not np.isfinite([spaces.low, spaces.high]).all()):
        kind = "discrete" if spaces.discrete else "unbounded"
        raise RunError(f"{recipe} needs bounded continuous actions, and {env} has {kind} ones. Try ppo.")
