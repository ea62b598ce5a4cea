"""Batches of sequences, from what a model has generated or from the turns of conversations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlloss.functional.shapes import as_flag


def _stop_ids(stop_tokens: Any) -> Tensor:
    if getattr(stop_tokens, "stop_strings", None):
        raise ValueError("The output of generate does not show where a stop string ended. Cut it, and use from_turns.")
    if hasattr(stop_tokens, "vocab_size"):
        raise TypeError(
            f"A {type(stop_tokens).__name__} knows only some of a model's stop tokens. Pass model.generation_config, "
            "or the ids that you gave generate."
        )
    ids = getattr(stop_tokens, "eos_token_id", stop_tokens)
    return torch.as_tensor([] if ids is None else ids, dtype=torch.long).flatten()


def _after_prompts(ids: Tensor, prompt_mask: Tensor, stop_tokens: Any) -> TensorDict:
    width = prompt_mask.shape[-1]
    stops = torch.isin(ids[:, width:], _stop_ids(stop_tokens).to(ids.device))
    # By position, and not by the padding's id: that is often the stop token's too.
    written = stops.cumsum(-1) == stops
    entries = {
        "input_ids": ids,
        "attention_mask": torch.cat([prompt_mask, written], -1),
        "completion_mask": torch.cat([torch.zeros_like(prompt_mask), written], -1),
        "truncated": ~stops.any(-1),
    }
    return TensorDict(entries, [len(ids)])


def from_generate(prompts: Mapping[str, Tensor], output: Any, stop_tokens: Any) -> TensorDict:
    """A batch ``[N]`` from a tokenizer's ``prompts`` and what ``generate`` made of them.

    A completion ends with its first stop token, which counts. The batch has ``input_ids``, ``attention_mask`` and
    ``completion_mask``; ``group``, the number of each sequence's prompt; and ``truncated``, true without a stop token.

    Args:
        prompts: ``input_ids`` and ``attention_mask``, padded on the left.
        output: The sequences with their prompts, one or ``num_return_sequences`` in a row for each.
        stop_tokens: The generation config that was used, or all the ids that end a completion.

    >>> prompts = {"input_ids": torch.tensor([[0, 5]]), "attention_mask": torch.tensor([[0, 1]])}
    >>> from_generate(prompts, torch.tensor([[0, 5, 7, 0, 0], [0, 5, 9, 0, 0]]), [0, 9])["completion_mask"].int()
    tensor([[0, 0, 1, 1, 0],
            [0, 0, 1, 0, 0]], dtype=torch.int32)
    """
    ids = getattr(output, "sequences", output)
    given, mask = prompts["input_ids"].to(ids.device), as_flag(prompts["attention_mask"]).to(ids.device)
    group = torch.arange(len(given), device=ids.device).repeat_interleave(len(ids) // len(given))
    if not torch.equal(ids[:, : given.shape[1]], given[group]):
        raise ValueError(
            f"The {len(ids)} generated sequences do not start with the {len(given)} prompts, equally often and in "
            "their order. Pass the prompts that generate got, and its whole output."
        )
    if not mask[:, -1].all():
        raise ValueError("A prompt ends in padding, which generate has continued. Tokenize with padding_side='left'.")
    return _after_prompts(ids.clone(), mask[group], stop_tokens).set("group", group)


def from_torchrl(output: TensorDictBase, stop_tokens: Any) -> TensorDict:
    """A batch ``[N]`` from the output of TorchRL's ``TransformersWrapper`` with ``pad_output=True``.

    The completion is ``("masks", "all_assistant_mask")`` if that is there, and otherwise the response up to its first
    stop token. ``stop_tokens`` is as for :func:`from_generate`. Add ``reward`` and ``group`` yourself.
    """
    try:
        ids, real = output.get(("tokens", "full"), None), output.get(("masks", "all_attention_mask"), None)
    except RuntimeError:  # Rows of several lengths cannot be stacked.
        ids = real = None
    if not isinstance(ids, Tensor) or not isinstance(real, Tensor) or ids.is_nested:
        raise ValueError("The output has no padded ('tokens', 'full') and masks. Give the wrapper pad_output=True.")
    ids, real = ids.flatten(0, -2), as_flag(real).flatten(0, -2)
    if isinstance(written := output.get(("masks", "all_assistant_mask"), None), Tensor):
        entries = {"input_ids": ids, "attention_mask": real, "completion_mask": as_flag(written).flatten(0, -2)}
        return TensorDict(entries, [len(ids)])
    if not isinstance(response := output.get(("tokens", "response"), None), Tensor):
        raise ValueError("The output has neither an assistant mask nor a response, so its completions are unknown.")
    return _after_prompts(ids, real[:, : ids.shape[1] - response.shape[-1]], stop_tokens)


def from_turns(conversations: Sequence[Sequence[tuple[Sequence[int] | Tensor, bool]]]) -> TensorDict:
    """A batch ``[N]`` from conversations, each a list of ``(token ids, whether the policy wrote them)``.

    The model reads the other turns, such as the prompt and a tool's answers, and does not learn to write them.

    >>> from_turns([[([4, 5], False), ([6], True), ([7], False), ([8], True)]])["completion_mask"].int()
    tensor([[0, 0, 1, 0, 1]], dtype=torch.int32)
    """
    if not conversations or not all(conversations):
        raise ValueError("from_turns takes at least one conversation, and each needs a turn.")
    if any(
        isinstance(turn, Mapping) or any(isinstance(x, str) for x in turn) for each in conversations for turn in each
    ):
        raise TypeError("A turn is (token ids, True or False), and holds no text or role. Use tokenizer.encode(text).")
    turns = [[(torch.as_tensor(ids, dtype=torch.long), own) for ids, own in each] for each in conversations]
    ids = [torch.cat([x for x, _ in each]) for each in turns]
    entries = {
        "input_ids": ids,
        "attention_mask": [torch.ones_like(x, dtype=torch.bool) for x in ids],
        "completion_mask": [
            torch.cat([torch.full_like(x, own, dtype=torch.bool) for x, own in each]) for each in turns
        ],
    }
    return TensorDict({name: pad_sequence(rows, batch_first=True) for name, rows in entries.items()}, [len(ids)])
