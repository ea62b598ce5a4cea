"""What a recipe asks of an environment and of the machine."""

import numpy as np
import psutil
import torch

from rlloss.training.config import RunError
from rlloss.training.envs.spaces import Spaces

MOST_COPIES, MOST_WORKERS = 65_536, 1024


def check_copies(count: int, *, workers: bool) -> None:
    if count > (most := MOST_WORKERS if workers else MOST_COPIES):
        raise RunError(f"--envs must be at most {most}, not {count}.")


def check_memory(size: int, device: torch.device, what: str, way_out: str) -> None:
    """The CPU hands out memory that it does not have, and a GPU refuses at once."""
    if device.type == "cpu" and size > (total := psutil.virtual_memory().total):
        raise RunError(
            f"{what} would take {size / 2**30:,.0f} GiB or more, and there are {total / 2**30:,.0f}. {way_out}"
        )


def check_spaces(spaces: Spaces, recipe: str, env: str, *, continuous: bool, images: bool, vector: bool) -> None:
    if spaces.vector_size and not vector:
        raise RunError(
            f"{env} observes an image beside other entries, and {recipe} does not take both. Try ppo, dqn or impala, "
            "pick with gymnasium.wrappers.FilterObservation in a function, or flatten all with --raw-env."
        )
    if spaces.pixels and not images:
        raise RunError(
            f"{env} observes images, and {recipe} takes vectors. Try ppo, dqn or dreamer-v3, or flatten them with "
            "--raw-env."
        )
    if continuous and (spaces.discrete or not np.isfinite([spaces.low, spaces.high]).all()):
        kind = "discrete" if spaces.discrete else "unbounded"
        raise RunError(f"{recipe} needs bounded continuous actions, and {env} has {kind} ones. Try ppo.")


def meaning(spaces: Spaces) -> dict[str, str]:
    """What the networks' numbers stand for. Their shapes may stay the same when this changes."""
    found = {
        "action bounds": spaces.bounds,
        "choices": spaces.factors or spaces.choices,
        "first choices": spaces.start or 0,
        "entries of the observation": [".".join(path) for path, *_ in spaces.entries],
    }
    return {name: str(x) for name, x in found.items()}


def check_same_meaning(stored: dict[str, str], spaces: Spaces, env: str) -> None:
    for name, now in meaning(spaces).items():
        if stored.get(name, now) != now:
            raise RunError(
                f"{env} has changed since the run began: its {name} were {stored[name]}, and are {now}. Change it "
                "back, or start another run."
            )
