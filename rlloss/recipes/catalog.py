"""The recipes by name."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

RECIPES = {
    "sac": "soft actor-critic, for continuous actions",
    "td3": "twin delayed deterministic policy gradients, for continuous actions",
    "tqc": "soft actor-critic with truncated quantile critics, for continuous actions",
    "crossq": "soft actor-critic with normalised critics and no targets, for continuous actions",
    "xqc": "soft actor-critic with normalised categorical critics, for continuous actions",
    "mpo": "maximum a posteriori policy optimisation",
    "td-mpc2": "planning in a latent model, for continuous actions",
    "dqn": "double Q-learning with n-step returns, for discrete actions",
    "impala": "an actor-critic on V-trace, fed by worker processes",
    "ppo": "proximal policy optimisation",
    "ppo-rnd": "PPO with curiosity from random network distillation",
    "ppo-vae": "PPO with curiosity from a variational autoencoder",
    "trpo": "trust region policy optimisation",
    "acktr": "actor-critic with a Kronecker-factored trust region",
    "offline-sac": "model-based SAC from a log, without touching the system",
    "iql": "implicit Q-learning from a log, without a model",
    "svg1": "one-step stochastic value gradients, for continuous actions",
    "soft-svg": "one-step stochastic value gradients with an entropy bonus",
    "svg-inf": "stochastic value gradients through whole episodes",
    "dreamer-v3": "learning in the imagination of a world model, from vectors or pixels",
    "grpo": "group relative policy optimisation of a language model",
}


def _from_file(path: Path) -> Any:
    name = f"{path.stem}_recipe" if path.stem in sys.modules else path.stem
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # For the files beside it, and for worker processes.
    spec.loader.exec_module(module)
    return module


def recipe_module(name: str) -> Any:
    """The module of a built-in recipe, of a Python file, or of an import path."""
    from rlloss.training.config import RunConfig, RunError  # Not above, so that the list of recipes loads at once.

    if name in RECIPES:
        return importlib.import_module(f"rlloss.recipes.{name.replace('-', '_')}")
    try:
        is_file = name.endswith(".py") and Path(name).is_file()
        module = _from_file(Path(name)) if is_file else importlib.import_module(name)
    except ModuleNotFoundError as error:
        if is_file or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise RunError(
            f"There is no recipe {name!r}. The recipes are: {', '.join(RECIPES)}, or your own file."
        ) from None
    except TypeError as error:
        if is_file:
            raise
        raise RunError(f"There is no recipe {name!r}, and no such file.") from error
    if missing := [part for part in ("Config", "make_policy", "train") if not hasattr(module, part)]:
        raise RunError(
            f"A recipe has a Config, make_policy(config, spaces) and train(config). {name} lacks {missing[0]}."
        )
    if not issubclass(module.Config, RunConfig):
        raise RunError(f"The Config of {name} must be a subclass of rlloss.training.RunConfig.")
    return module
