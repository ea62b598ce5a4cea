"""The reward of a completion."""

import copy
import math
import pkgutil
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from rlloss.recipes.parts.language.prompts import Prompt
from rlloss.training.config import RunError
from rlloss.training.envs.gym_batch import EnvError

Reward: TypeAlias = Callable[[str, dict[str, Any]], Any]


def names_the_answer(completion: str, example: dict[str, Any]) -> float:
    """1 if the completion contains the example's ``"answer"``, and not inside a longer word or number.

    >>> [names_the_answer(text, {"answer": 4}) for text in ("It is 4.", "It is 42.", "It is 4.5", "It is -4")]
    [1.0, 0.0, 0.0, 0.0]
    """
    answer = re.escape(str(example["answer"]).strip())
    return float(bool(re.search(rf"(?<!\w)(?<!\d[.,])(?!(?<=-)\d){answer}(?!\w|[.,]\d)", completion)))


def load_reward(setting: str | Reward, examples: dict[str, dict[str, Any]]) -> Reward:
    if not setting:
        for place, example in examples.items():
            if not isinstance(answer := example.get("answer"), str | int | float) or not str(answer).strip():
                raise RunError(f'There is no "answer" in {place}. Add it as text or a number, or pass a --reward.')
        return names_the_answer
    try:
        return pkgutil.resolve_name(setting) if isinstance(setting, str) else setting
    except (ImportError, AttributeError, ValueError) as error:
        raise RunError(
            f"--reward {setting} cannot be imported: {error}. Write it as module:function, such as my_task:reward for "
            "my_task.py in this folder."
        ) from error


def reward_of(reward: Reward, completion: str, prompt: Prompt) -> float:
    """A failure is an ``EnvError``, after which a run keeps what it has learned."""
    case = f"for the completion {completion[:200]!r} of {prompt.place}"
    try:
        result = reward(completion, copy.deepcopy(prompt.example))
    except Exception as error:
        raise EnvError(f"The reward raised {type(error).__name__}: {error}, {case}") from error
    try:
        if math.isfinite(result):
            return float(result)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise EnvError(f"The reward must be one finite number, and is {result!r} {case}")
