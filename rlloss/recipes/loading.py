"""Rebuild a saved policy with its recipe, and score it."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from rlloss.recipes.catalog import RECIPES, recipe_module
from rlloss.training.config import RunConfig, RunError
from rlloss.training.envs.action_range import note_action_range
from rlloss.training.envs.factory import EnvSettings, names_a_function
from rlloss.training.envs.gym_batch import GymBatch
from rlloss.training.envs.spaces import Pixels, Spaces
from rlloss.training.envs.units import EnvironmentPolicy
from rlloss.training.evaluation import evaluate
from rlloss.training.files import read_tensors
from rlloss.training.folders import MODEL
from rlloss.training.processes import usable_device
from rlloss.training.saving import answers

ADVICE = "Name the recipe that trained it, with --recipe FILE or load_policy(folder, recipe=...)."


def _check_probe(policy: nn.Module, probe: dict[str, Any], path: Path) -> None:
    found = answers(policy, TensorDict(probe["states"], [len(probe["states"]["is_init"])]))
    for key, x in probe["answers"].items():
        y = found.get(key, x)
        if x.shape != y.shape or not torch.allclose(x.double(), y.double(), 1e-3, 1e-5 + 1e-4 * float(x.abs().max())):
            raise RunError(f"The rebuilt policy does not act as the one in {path} did. {ADVICE}")


def load(run: str | Path, device: Any, recipe: Any) -> tuple[nn.Module, dict[str, Any]]:
    """The policy as its recipe makes it, and all that was stored with it."""
    path = Path(run) if Path(run).is_file() else Path(run) / "policy.pt"
    if not path.exists() and path.with_name(MODEL).is_dir():
        raise RunError(
            f"The run in {run} has trained a language model, and its score is in summary.json. Open it with "
            f"AutoModelForCausalLM.from_pretrained({str(path.with_name(MODEL))!r})."
        )
    if not path.exists() and path.with_name("config.json").exists():
        raise RunError(
            f"The run in {run} has saved no policy yet. It does at its first checkpoint after training begins: wait "
            "for that, or if it has stopped, continue it with --resume."
        )
    stored = read_tensors(path)
    if "weights" not in stored:
        raise RunError(f"{path} is not a saved policy. Pass the run's folder, or its policy.pt.")
    if recipe is None and stored["recipe"] not in RECIPES:
        raise RunError(f"{path} is from {stored['recipe']}, which is no built-in recipe. {ADVICE}")
    recipe = recipe or stored["recipe"]
    module = recipe_module(str(recipe)) if isinstance(recipe, str | Path) else recipe
    policy = module.make_policy(module.Config.from_json(stored["config"]), Spaces(**stored["spaces"]))
    try:
        policy.load_state_dict(stored["weights"])
    except RuntimeError as error:
        raise RunError(f"The weights in {path} do not fit the rebuilt policy. {ADVICE}") from error
    if "probe" in stored:
        _check_probe(policy.cpu().eval(), stored["probe"], path)
    note_action_range(policy, Spaces(**stored["spaces"]))
    return policy.to(device).eval(), stored


def load_policy(run: str | Path, *, device: Any = "cpu", recipe: Any = None) -> nn.Module:
    """The policy that a run saved, given the run's folder or its ``policy.pt``.

    It reads a flat float32 ``observation``, ``pixels`` or a dictionary's entries from a ``TensorDict``, and writes the
    ``action`` that the environment would execute, in its units. A stochastic one samples, unless you call it under
    ``set_exploration_type(ExplorationType.DETERMINISTIC)``. A run of your own recipe needs ``recipe``: its module,
    file or import path. A policy that is rebuilt differently is refused.
    """
    policy, stored = load(run, device, recipe)
    spaces = Spaces(**stored["spaces"])
    return EnvironmentPolicy(policy, spaces).eval() if spaces.low or spaces.start or spaces.entries else policy


def _settings(stored: dict[str, Any], env: str | None) -> EnvSettings:
    config = RunConfig.from_json(stored["config"])
    if not env and names_a_function(config.env) and config.env.partition(":")[0] not in sys.modules:
        raise RunError(f"The run's environment comes from code. If you trust it, pass --env {config.env}.")
    pixels, images = (Pixels(**form) if (form := stored.get(name)) else None for name in ("pixels", "images"))
    keywords = config.keywords() if env in (None, config.env) else {}
    settings = EnvSettings.of(config, pixels, images)
    return dataclasses.replace(settings, name=env or config.env, kwargs=keywords, scale_actions=False)


def evaluate_run(
    run: str | Path,
    *,
    env: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    device: str = "cpu",
    recipe: Any = None,
    video: str | Path | None = None,
    eval_steps: int | None = None,
) -> dict[str, float]:
    """Score a saved policy on fresh episodes, without exploration.

    Args:
        run: The run's folder. Of an unfinished run, the latest checkpoint's policy is scored.
        env: The environment; by default the one it trained on.
        episodes: How many episodes to average.
        seed: Chooses the episodes.
        device: Where the policy runs.
        recipe: As for :func:`load_policy`.
        video: An .mp4 or .gif file to write the first episode to.
        eval_steps: The most steps of an episode, or 0 for the environment's time limit; by default the run's.

    Returns:
        ``eval_return_mean``, ``eval_return_std`` and, if the run stored it, the ``frames`` that it had trained on.
        ``eval_samples_state`` is there for a policy that samples its latent state.
    """
    if episodes < 1 or seed < 0:
        raise RunError(f"--episodes must be above 0 and --seed 0 or more, not {episodes} and {seed}.")
    if (eval_steps or 0) < 0:
        raise RunError(f"--eval-steps must be 0 or more, not {eval_steps}.")
    policy, stored = load(run, usable_device(str(device), 0), recipe)
    settings, spaces = _settings(stored, env), Spaces(**stored["spaces"])
    trained = spaces.unscaled()
    with contextlib.closing(GymBatch(settings)) as one:
        found = one.spaces
    if not stored["config"]["env"]:  # The bounds are the extremes of a log, and need only lie inside the true ones.
        inside = zip(found.low, trained.low, trained.high, found.high, strict=False)
        if len(found.low) == len(trained.low) and all(a <= b and c <= d for a, b, c, d in inside):
            found = dataclasses.replace(found, low=trained.low, high=trained.high)
    if trained != found:
        raise RunError(f"The policy is for {trained}, and {settings.name} has {found}.")
    names, others = ([".".join(path) for path, *_ in x.entries] for x in (trained, found))
    if names and others and names != others:
        raise RunError(f"The policy observes {names}, in that order, and {settings.name} gives {others}.")
    steps = stored["config"].get("eval_steps", 0) if eval_steps is None else eval_steps
    acting = EnvironmentPolicy(policy, dataclasses.replace(spaces, entries=(), start=()))
    score = evaluate(acting, settings, episodes, seed=seed, device=device, video=video, steps=steps)
    score |= {"eval_samples_state": True} if getattr(policy, "sample_state", False) else {}
    return score if stored.get("frames") is None else {**score, "frames": stored["frames"]}
