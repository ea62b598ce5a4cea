"""Hypothesis strategies for batches of token sequences."""

from typing import TYPE_CHECKING, Any, Literal

import torch
from tensordict import TensorDict

from rlloss._extras import require

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Side = Literal["right", "left", "both"]
MOST_TOKENS = 4


def _sequence(st: Any, vocabulary: int, padding: Side) -> Any:
    """A prompt, a completion, and how much padding goes before them."""
    if vocabulary < 2 or padding not in ("right", "left", "both"):
        raise ValueError(f"Expected at least two tokens and 'right', 'left' or 'both', not {vocabulary}, {padding!r}.")
    tokens = st.lists(st.integers(0, vocabulary - 1), min_size=1, max_size=MOST_TOKENS)
    before = {"right": st.just(0), "left": st.just(2 * MOST_TOKENS), "both": st.integers(0, 2 * MOST_TOKENS)}
    return st.tuples(tokens, tokens, before[padding])


def _padded(rows: list[tuple[list[int], list[int], int]]) -> TensorDict:
    length = max(len(prompt) + len(completion) for prompt, completion, _ in rows)
    ids, kinds = torch.zeros(2, len(rows), length, dtype=torch.long)
    for i, (prompt, completion, before) in enumerate(rows):
        tokens = prompt + completion
        start = min(before, length - len(tokens))
        ids[i, start : start + len(tokens)] = torch.tensor(tokens)
        kinds[i, start : start + len(tokens)] = torch.tensor([1] * len(prompt) + [2] * len(completion))
    return TensorDict(input_ids=ids, attention_mask=kinds > 0, completion_mask=kinds > 1, batch_size=[len(rows)])


def completions(vocabulary: int, *, group_size: int = 3, padding: Side = "right") -> "SearchStrategy[TensorDict]":
    """Batches of one to three groups of completions, whose rows follow each other. Needs the ``testing`` extra.

    A batch has ``input_ids``, ``attention_mask``, ``completion_mask``, ``token_log_prob``, ``group``, ``reward``, and
    the reward less its group's mean as ``advantage``. Lengths differ, and a group's rewards are often tied.

    Args:
        vocabulary: The number of tokens. Token 0 pads, and also occurs as a real one.
        group_size: The number of completions of each prompt.
        padding: The side, or ``"both"`` for any mixture.

    >>> from hypothesis import find
    >>> find(completions(5), lambda batch: True)["input_ids"].shape
    torch.Size([3, 2])
    """
    st = require("hypothesis.strategies", "testing")
    reward = st.sampled_from([0.0, 1.0]) | st.floats(-3, 3, width=32)
    row = st.tuples(_sequence(st, vocabulary, padding), reward, st.floats(0.5, 4, width=32))

    def assemble(groups: list[list[Any]]) -> TensorDict:
        batch = _padded([(group[0][0][0], *row[0][1:]) for group in groups for row in group])
        rewards, surprise = (torch.tensor([[row[i] for row in group] for group in groups]) for i in (1, 2))
        batch["token_log_prob"] = -surprise.reshape(-1, 1) * batch["completion_mask"]
        batch["group"] = torch.arange(len(groups)).repeat_interleave(group_size)
        return batch.update({"reward": rewards.flatten(), "advantage": (rewards - rewards.mean(1, True)).flatten()})

    return st.lists(st.lists(row, min_size=group_size, max_size=group_size), min_size=1, max_size=3).map(assemble)


def preferences(vocabulary: int, *, padding: Side = "right") -> "SearchStrategy[TensorDict]":
    """Batches of one to six prompts, with a ``chosen`` and a ``rejected`` batch of sequences.

    The two may differ in length. The arguments are those of :func:`completions`.
    """
    st = require("hypothesis.strategies", "testing")

    def assemble(pairs: list[Any]) -> TensorDict:
        chosen, rejected = _padded([a for a, _ in pairs]), _padded([(a[0], *b[1:]) for a, b in pairs])
        return TensorDict(chosen=chosen, rejected=rejected, batch_size=[len(pairs)])

    return st.lists(st.tuples(*[_sequence(st, vocabulary, padding)] * 2), min_size=1, max_size=6).map(assemble)
