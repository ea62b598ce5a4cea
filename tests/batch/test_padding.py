"""Masked rows that a network over time needs."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import GRUModule, ValueOperator, set_recurrent_mode

import rlloss
from tests.batch.test_cuts import steps


def values(network, batch, key):
    loss = rlloss.ValueLoss(network)
    loss.loss_mask_key = key
    with set_recurrent_mode(True):
        return loss.prediction(loss.context(batch))


@pytest.mark.parametrize("key", ["answer", ("collector", "mask")])
@pytest.mark.parametrize("padding", [0.0, math.nan, 1e30])
def test_a_prompt_stays_and_padding_that_no_network_could_take_does_not(key, padding):
    network = TensorDictModule(lambda x: x.cumsum(-2), ["observation"], ["state_value"])
    batch = TensorDict(observation=torch.tensor([[500, 2, 3, 4, padding]])[..., None], batch_size=[1, 5])
    found = values(network, batch.set(key, torch.tensor([[0, 0, 1, 1, 0]]).bool()), key)
    assert found[0, 2:4, 0].tolist() == [505, 509]
    assert found.max() < 1e3


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(10, 4), nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, tokens, attended):
        x = self.embedding(tokens)
        return self.attention(x, x, x, key_padding_mask=attended == 0)[0].sum(-1, keepdim=True)


@pytest.mark.parametrize("padding", [0, -100, 10])
def test_tokens_and_their_attention_mask_stay(padding):
    network = TensorDictModule(Language(), ["tokens", "attended"], ["state_value"])
    entries = {"tokens": [[9, 8, 1, 2, padding]], "attended": [[1, 1, 1, 1, 0]], "answer": [[0, 0, 1, 1, 0]]}
    batch = TensorDict(entries, [1, 5])
    assert_close(values(network, batch, "answer")[:, 2:4], network(batch[:, :4])["state_value"][:, 2:])


@pytest.mark.parametrize("before", ["burn-in", "zeros"])
def test_a_recurrent_network_runs_through_a_burn_in_and_restarts_after_padding(before):
    gru = GRUModule(1, 4, in_key="observation", out_key="features")
    network = TensorDictSequential(gru, ValueOperator(nn.Linear(4, 1), ["features"]))
    batch = steps(2, 6).set("is_init", torch.zeros(2, 6, 1, dtype=torch.bool))
    with set_recurrent_mode(True):
        expected = network(batch[:, 0 if before == "burn-in" else 2 :].clone())["state_value"][:, -4:]
    if before == "zeros":
        batch[:, :2] = batch[:, :2].apply(torch.zeros_like)
    batch["collector", "mask"] = (torch.arange(6) >= 2).expand(2, 6)
    assert_close(values(network, batch, "auto")[:, 2:], expected)


def test_a_policy_that_acted_without_its_memory_is_refused():
    gru = GRUModule(1, 4, in_key="observation", out_key="features")
    network = TensorDictSequential(gru, ValueOperator(nn.Linear(4, 1), ["features"]))
    batch = network(steps(6).set("is_init", torch.zeros(6, 1, dtype=torch.bool))).exclude("recurrent_state")
    with pytest.raises(rlloss.BatchError, match="primer"):
        values(network, batch, "auto")
