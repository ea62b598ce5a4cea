"""Prompts: from a JSON Lines file or the built-in task, as tokens, split and in order."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlloss.training.config import RunError

_NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Mark Nina Oscar Paul Rose Simon Tina Victor Zoe"
_CITIES = (
    "Amsterdam Athens Atlanta Berlin Boston Brussels Cairo Chicago Dallas Denver Detroit Dublin Glasgow Houston "
    "Istanbul Lisbon London Madrid Melbourne Miami Milan Montreal Moscow Mumbai Munich Oslo Paris Prague Rome Seattle "
    "Seoul Shanghai Stockholm Sydney Tokyo Toronto Vancouver Venice Vienna Warsaw"
)


@dataclass
class Prompt:
    #: Where it comes from, for messages.
    place: str
    example: dict[str, Any]
    ids: list[int]

    @property
    def rank(self) -> int:
        """Decides whether it is held out. Equal prompts share it, and no edit of another line changes it."""
        return int.from_bytes(hashlib.blake2b(repr(self.ids).encode(), digest_size=7).digest())


def built_in_examples() -> dict[str, dict[str, Any]]:
    pairs = itertools.product(_NAMES.split(), _CITIES.split())
    examples = ({"prompt": f"{name} moved to {city}. {name} now lives", "answer": city} for name, city in pairs)
    return {f"example {number} of the built-in task": example for number, example in enumerate(examples, 1)}


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(x, dict) and "role" in x for x in prompt)


def read_examples(path: Path) -> dict[str, dict[str, Any]]:
    """Each line's object, by its place."""
    if not path.is_file():
        raise RunError(f"--prompts {path} is not a file.")
    data, examples = path.read_bytes(), {}
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise RunError(f"Cannot read line {number} of {path}: JSON is UTF-8, so save it as that.") from error
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place = f"line {number} of {path}"
        try:
            example = examples[place] = json.loads(line)
        except json.JSONDecodeError as error:
            raise RunError(f"Cannot read {place} as one JSON object: {error.msg}, at column {error.colno}.") from error
        prompt = example.get("prompt") if isinstance(example, dict) else None
        if not (isinstance(prompt, str) or _is_chat(prompt)):
            raise RunError(f'There is no "prompt" in {place}. It is text, or a list of a chat\'s messages.')
        # Most templates would write nothing in its place.
        if isinstance(prompt, list) and any(x.get("content") is None and not x.get("tool_calls") for x in prompt):
            raise RunError(f'A message in {place} has no "content".')
    return examples


def tokenized(examples: dict[str, dict[str, Any]], tokenizer: Any, room: float) -> list[Prompt]:
    """``room`` is how many tokens a prompt may have."""
    prompts = []
    for place, example in examples.items():
        try:
            if _is_chat(prompt := example["prompt"]):
                ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
            else:
                ids = tokenizer.encode(prompt)
        except Exception as error:  # A chat template is a program, and may raise anything.
            raise RunError(f"The tokenizer cannot read the prompt in {place}: {error}") from error
        if not ids:
            raise RunError(f"The prompt in {place} is empty, and a completion needs a token before it.")
        if len(ids) > room:
            raise RunError(
                f"The prompt in {place} has {len(ids)} tokens, and beside --max-new-tokens the model has room for "
                f"{max(room, 0)}."
            )
        prompts.append(Prompt(place, example, ids))
    return prompts


def held_out_bound(prompts: list[Prompt], share: float) -> int:
    """The prompts of a lower rank are held out: that share of the different ones, and at least one on each side."""
    if len(ranks := sorted({prompt.rank for prompt in prompts})) < 2:
        raise RunError(f"--prompts has {len(ranks)} different prompt(s). Training needs one, and the score another.")
    return ranks[min(max(1, round(share * len(ranks))), len(ranks) - 1)]


def shuffled(prompts: list[Prompt], seed: int, start: int = 0) -> Iterator[Prompt]:
    """Pass after pass over the prompts, each in a new order, without the first ``start``."""
    first, skipped = divmod(start, len(prompts))
    orders = (np.random.default_rng([seed, number]).permutation(len(prompts)) for number in itertools.count(first))
    return (prompts[i] for i in itertools.islice(itertools.chain.from_iterable(orders), skipped, None))
