"""The short way to fused Adam's kernel is ``optimizer.step()``, bit for bit."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from rlloss.plumbing.optimizer_steps import step
from tests.compiler.test_guards import Fit, both, data, updater

SETTINGS = [{}, {"weight_decay": 0.1}, {"maximize": True, "betas": (0.5, 0.9)}, {"amsgrad": True}, {"fused": False}]


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_gives_the_optimisers_own_weights_and_state(kind, settings):
    first, results = nn.ModuleList([nn.Linear(3, 3) for _ in range(3)]), []
    for take_step in (step, kind.step):
        layers = copy.deepcopy(first)
        groups = [{"params": layers[:2].parameters()}, {"params": layers[2].parameters(), "lr": 0.3}]
        optimizer = kind(groups, 0.1, **{"fused": True, **settings})
        for used in ([0], [0], [0, 1, 2], [0, 1, 2], [1], [2, 0]):
            optimizer.zero_grad()
            sum(layers[i](torch.ones(3)).square().sum() for i in used).backward()
            take_step(optimizer)
        results.append([layers.state_dict(), optimizer.state_dict()["state"]])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_was_replaced_on_the_class_is_called(fused, monkeypatch):
    usual, calls = optim.Adam.step, []

    @functools.wraps(usual)
    def twice(optimizer):
        calls.append(usual(optimizer) or usual(optimizer))

    def program(compile):
        update = updater(Fit(), compile)
        update.optimizers = [optim.Adam(update.loss.net.parameters(), 0.01, eps=1e-3, fused=fused)]
        for number in range(4):
            update(data(number))
            yield update

    monkeypatch.setattr(optim.Adam, "step", twice)
    both(program)
    assert len(calls) == 8
