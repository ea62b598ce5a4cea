from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlloss import language

PROMPTS = {"input_ids": torch.tensor([[0, 4], [5, 6]]), "attention_mask": torch.tensor([[0, 1], [1, 1]])}
OUTPUT = torch.tensor([[0, 4, 7, 0, 0], [0, 4, 9, 0, 0], [5, 6, 7, 7, 7], [5, 6, 7, 8, 9]])


@pytest.mark.parametrize("stop_tokens", [[0, 9], SimpleNamespace(eos_token_id=[9, 0])])
def test_every_stop_token_ends_a_completion_and_counts_though_it_is_the_padding(stop_tokens):
    batch = language.from_generate(PROMPTS, OUTPUT, stop_tokens)
    assert batch["completion_mask"].tolist() == [[0, 0, 1, 1, 0], [0, 0, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 1, 1, 1]]
    assert batch["attention_mask"].tolist() == [[0, 1, 1, 1, 0], [0, 1, 1, 0, 0], [1] * 5, [1] * 5]
    assert batch["group"].tolist() == [0, 0, 1, 1]
    assert batch["truncated"].tolist() == [False, False, True, False]


@pytest.mark.parametrize("output", [OUTPUT[:, 2:], OUTPUT[[0, 2, 1, 3]], OUTPUT[:3], OUTPUT[:1]])
def test_an_output_that_does_not_follow_its_prompts_is_refused(output):
    with pytest.raises(ValueError, match="do not start with the 2 prompts"):
        language.from_generate(PROMPTS, output, 0)


def test_what_would_hide_a_completions_end_is_refused():
    with pytest.raises(ValueError, match="padding_side='left'"):
        language.from_generate(PROMPTS | {"attention_mask": PROMPTS["attention_mask"].flip(-1)}, OUTPUT, 0)
    with pytest.raises(TypeError, match="only some of a model's stop tokens"):
        language.from_generate(PROMPTS, OUTPUT, SimpleNamespace(vocab_size=10, eos_token_id=0))
    with pytest.raises(ValueError, match="stop string"):
        language.from_generate(PROMPTS, OUTPUT, SimpleNamespace(stop_strings=["."], eos_token_id=0))


def test_a_tools_turn_is_read_and_not_learned():
    batch = language.from_turns(
        [[([1], False), ([2, 3], True), ([4], False), ([5], True)], [([6], False), ([7], True)]]
    )
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1] * 5, [1, 1, 0, 0, 0]]
    assert batch["completion_mask"].tolist() == [[0, 1, 1, 0, 1], [0, 1, 0, 0, 0]]


def test_torchrls_unpadded_output_is_refused():
    rows = [TensorDict(tokens={"full": torch.arange(n)}, masks={"all_attention_mask": torch.ones(n)}) for n in (2, 3)]
    with pytest.raises(ValueError, match="pad_output=True"):
        language.from_torchrl(lazy_stack(rows), 0)


@pytest.mark.parametrize("turn", [("Hello", False), ([1], "user"), {"role": "user", "content": "Hello"}])
def test_a_turn_of_text_is_refused(turn):
    with pytest.raises(TypeError, match="token ids, True or False"):
        language.from_turns([[turn]])
