"""All that reads what an earlier release stored.

A pickle names modules, and some have moved. Open an older one with
``torch.load(file, weights_only=False, pickle_module=rlloss.migrations)``. Everything else is migrated as it is read.
"""

import importlib
import itertools
import json
import pickle
from collections.abc import Mapping
from typing import IO, Any

#: Of a run's files. Version 2 keeps an environment's images and action masks, and version 3 scales its actions.
FORMAT_VERSION = 3

# The old modules that a pickle or a stored setting can name, each with those that hold its names now.
_MOVED = {
    "algorithms.curiosity_ppo": "algorithms.curiosity.loss",
    "algorithms.dreamer": "algorithms.dreamer.loss",
    "algorithms.svg": "algorithms.svg.loss",
    "data.disturbance": "dynamics.disturbance",
    "data.imagination": "algorithms.dreamer.imagination",
    "data.intrinsic": "algorithms.curiosity.intrinsic_reward",
    "data.penalties": "dynamics.penalties",
    "data.rollouts": "dynamics.rollouts",
    "data.selectors": "dynamics.selectors",
    "data.world_model": "algorithms.dreamer.world_model",
    "estimators.base": "core.estimator",
    "estimators.episodes": "batch.episodes",
    "losses.actors": "terms.actors",
    "losses.base": "core.loss",
    "losses.behavior": "terms.behavior",
    "losses.compose": "core.parts core.compose",
    "losses.critics": "terms.critics",
    "losses.curiosity": "algorithms.curiosity.novelty algorithms.curiosity.rnd algorithms.curiosity.vae",
    "losses.dynamics": "dynamics.losses",
    "losses.entropy": "terms.entropy",
    "losses.harmonized": "terms.harmonized",
    "losses.imagined": "algorithms.dreamer.imagined_terms",
    "losses.off_policy": "terms.importance terms.fitted_values terms.behavior",
    "losses.streams": "terms.streams",
    "losses.trust_region": "algorithms.trust_region.surrogate",
    "losses.value_gradients": "algorithms.svg.policy_terms",
    "losses.world_model": "algorithms.dreamer.model_terms",
    "modules.action_codes": "algorithms.dreamer.action_codes",
    "modules.actors": "networks.actors",
    "modules.coefficients": "plumbing.coefficients",
    "modules.dreamer_networks": "algorithms.dreamer.networks",
    "modules.dynamics": "dynamics.models",
    "modules.ensembles": "networks.ensembles",
    "modules.latent_policy": "algorithms.dreamer.latent_policy",
    "modules.moments": "networks.moments",
    "modules.observations": "algorithms.dreamer.observations",
    "modules.percentiles": "algorithms.dreamer.percentiles",
    "modules.rssm": "algorithms.dreamer.rssm",
    "modules.snapshots": "networks.snapshots",
    "modules.targets": "networks.targets",
    "modules.temperature": "networks.temperature",
    "modules.transition_filter": "dynamics.transition_filter",
    "optim.kfac": "algorithms.trust_region.kfac",
    "optim.laprop": "algorithms.dreamer.laprop",
    "optim.steps": "algorithms.trust_region.line_search",
    "optim.trpo": "algorithms.trust_region.trpo",
    "recipes.curious_ppo": "recipes.parts.curiosity",
    "recipes.dreamer_networks": "recipes.parts.dreamer.networks",
    "recipes.functions": "training.functions",
    "recipes.value_gradients": "recipes.parts.value_gradients",
    "core.episodes": "batch.episodes",
    "recipes._shared.curiosity": "recipes.parts.curiosity",
    "recipes._shared.dreamer_networks": "recipes.parts.dreamer.networks",
    "recipes._shared.log_policy": "recipes.parts.offline.networks",
    "recipes._shared.value_gradients": "recipes.parts.value_gradients",
    "recipes.networks": "training.networks",
}
# For a setting that a recipe has gained, the value that its runs had until then.
_FORMER: dict[str, dict[str, Any]] = {
    "svg-inf": {"exact_kl": False, "anneal": False},
    "dreamer-v3": {"sample_state": False, "smallest_map": 1},
    "offline-sac": {
        **dict.fromkeys(("both_halves", "whole_episodes", "bootstrap", "penalty_reward"), False),
        "weight_decay": 0.0,
    },
}
# How environments were prepared up to each format version.
_PREPARED: dict[int, dict[str, Any]] = {1: {"raw_env": True}, 2: {"scale_actions": False, "frame_stacks": False}}
# How logs were read up to version 2, by any recipe.
_LOGS: dict[str, Any] = {"check_order": False}
# The defaults that have changed, as they were in version 2.
_DEFAULTS: dict[str, dict[str, Any]] = {"dreamer-v3": {"sample_state": True}}
_RENAMED = {"random_frames": "warmup_frames", "prefill_frames": "warmup_frames"}
# The buffers that a class has gained, which are empty in its older pickles.
_GAINED = {"CloningQPolicyLoss": ("half_range", "bounds")}


def _module_of(module: str, name: str) -> str:
    """Where ``name`` is now, which was in ``module``."""
    places = _MOVED.get(module.removeprefix("rlloss."), "").split() if module.startswith("rlloss.") else []
    paths = (f"rlloss.{place}" for place in places)
    return next((path for path in paths if hasattr(importlib.import_module(path), name.partition(".")[0])), module)


class Unpickler(pickle.Unpickler):
    """Finds the classes and functions of rlloss under their earlier paths too."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_module_of(module, name), name)


def load(file: IO[bytes], **options: Any) -> Any:
    """As ``pickle.load``, for what any release pickled."""
    return Unpickler(file, **options).load()


def pickled_module(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled module of the class ``kind``, with what that has gained since."""
    gained = [name for base in kind.__mro__ for name in _GAINED.get(base.__name__, ())]
    return state | {"_buffers": dict.fromkeys(gained) | state["_buffers"]} if gained else state


def former_settings(recipe: str) -> dict[str, Any]:
    """The values, other than today's defaults, that an older run of ``recipe`` may go on with."""
    return _PREPARED[1] | _PREPARED[2] | _LOGS | _FORMER.get(recipe, {}) | _DEFAULTS.get(recipe, {})


def _setting(value: Any) -> Any:
    if not isinstance(value, str) or ":" not in value:
        return value
    module, _, name = value.partition(":")
    return f"{_module_of(module, name)}:{name}"


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings under today's names, with today's paths for the functions of rlloss."""
    return {_RENAMED.get(name, name): _setting(value) for name, value in stored.items()}


def _atari_limit(config: dict[str, Any]) -> dict[str, Any]:
    """Version 2 counted an Atari game's time limit in the emulator's frames, of which a step has four."""
    if config.get("raw_env") or not config.get("env", "").rpartition(":")[2].startswith("ALE/"):
        return {}
    given = config.get("env_kwargs", {})
    options = json.loads(given) if isinstance(given, str) else given
    if (limit := options.get("max_episode_steps") or 0) <= 0 or options.get("obs_type") == "ram":
        return {}
    options = options | {"max_episode_steps": -(-limit // 4)}
    return {"env_kwargs": json.dumps(options) if isinstance(given, str) else options}


def run_file(content: dict[str, Any]) -> dict[str, Any]:
    """The content of one of a run's files, of any version, as the present one would have it."""
    version = content["format_version"]
    if version < 3 and "ranks" in content:  # No n-step rows were waiting in a checkpoint.
        content = content | {"shared": {"n_steps": {}} | content["shared"]}
    if not isinstance(content.get("config"), dict):
        return content
    config = _FORMER.get(content.get("recipe", ""), {}) | settings(content["config"])
    for last, prepared in _PREPARED.items():
        config |= prepared if version <= last else {}
    config |= _LOGS if version < 3 and "decimal_comma" in config else {}
    return content | {"config": config | (_atari_limit(config) if version < 3 else {})}


def updates_made(config: Any, frames: int, processes: int) -> int:
    """For a checkpoint without its updates' counts: the count that its recipe derived from the frames."""
    if hasattr(config, "update_numbers"):
        return max(0, config.update_numbers(frames // processes).stop)
    past_warmup = max(0, frames - getattr(config, "warmup_frames", 0))
    return int(past_warmup / processes * getattr(config, "updates_per_frame", 0))


def optimizer_state(state: dict[str, Any], sizes: list[int]) -> dict[str, Any]:
    """``state`` for an optimiser whose groups have these sizes. Version 1 kept in one group what has several now."""
    whole, *others = state["param_groups"]
    if others or sum(sizes) != len(whole["params"]):
        return state
    positions = iter(whole["params"])
    return state | {"param_groups": [whole | {"params": list(itertools.islice(positions, size))} for size in sizes]}
