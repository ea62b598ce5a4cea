"""Gymnasium wrappers that bring what an environment says to one place."""

from typing import Any

import gymnasium
from gymnasium import spaces

# Gymnasium's name, its name before 1.0, and Stable-Baselines3's.
FINAL_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")


class FinalObservation(gymnasium.Wrapper):
    """Ends an episode in its final observation, which an environment that resets itself leaves in ``info``."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = next((info[key] for key in FINAL_OBSERVATION if info.get(key) is not None), observation)
            info = {**info, **(info.get("final_info") or {})}
        return observation, reward, terminated, truncated, info


class _Rearranged(gymnasium.Wrapper):
    def _rearrange(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def reset(self, **options: Any) -> Any:
        return self._rearrange(*self.env.reset(**options))

    def step(self, action: Any) -> Any:
        observation, *results, info = self.env.step(action)
        observation, info = self._rearrange(observation, info)
        return observation, *results, info


class MaskInInfo(_Rearranged):
    """Puts an action mask in ``info``, from the observation or from an ``action_masks()`` method."""

    def _rearrange(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        in_observation = isinstance(observation, dict) and "action_mask" in observation
        mask = observation["action_mask"] if in_observation else self.env.get_wrapper_attr("action_masks")()
        return observation, {**info, "action_mask": mask}


class VectorInInfo(_Rearranged):
    """Observes the entry ``image`` of a dictionary, and puts the others in ``info`` as one ``vector``."""

    def __init__(self, env: gymnasium.Env, image: str) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        self._image, self.observation_space = image, whole[image]
        self.flattened_space = spaces.Dict([(key, space) for key, space in whole.items() if key != image])

    def _rearrange(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return observation[self._image], {**info, "vector": spaces.flatten(self.flattened_space, observation)}


class Flattened(gymnasium.wrappers.FlattenObservation):
    """Remembers the space that it flattens."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.flattened_space = env.observation_space
