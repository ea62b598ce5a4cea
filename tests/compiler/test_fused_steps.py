"""Adam's and the targets' kernels, against PyTorch's own steps."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import rlloss
from rlloss.plumbing.fused_steps import BINDERS
from tests.compiler.test_guards import Fit, both, data


def fused_operators(update):
    (graph,) = update._traced.traced.graphs
    return [each.func._opname for each in graph.recording.operations if each.func in BINDERS]


@pytest.mark.parametrize(
    ("kind", "settings", "operators"),
    [
        (optim.Adam, {}, ["adam", "follow"]),
        (optim.Adam, {"weight_decay": 0.3, "maximize": True, "betas": (0.0, 0.5)}, ["adam", "follow"]),
        (optim.AdamW, {"weight_decay": 0.3, "fused": True}, ["adam", "follow"]),
        (optim.Adam, {"amsgrad": True}, ["follow"]),
    ],
)
def test_they_equal_the_eager_steps(kind, settings, operators):
    def program(compile):
        loss = Fit()
        update = rlloss.Update(loss, kind(loss.net.parameters(), 0.05, eps=1e-3, **settings), tau=0.3, compile=compile)
        for step in range(5):
            update(data(step))
            yield update

    assert fused_operators(both(program)) == operators


def test_a_weight_that_is_not_contiguous_is_left_to_the_graph():
    def program(compile):
        loss = Fit()
        loss.net[0].weight = nn.Parameter(torch.randn(3, 4).T)
        update = rlloss.Update(loss, optim.Adam(loss.net.parameters(), 0.05, eps=1e-3), tau=0.3, compile=compile)
        for step in range(4):
            update(data(step))
            yield update

    assert fused_operators(both(program)) == []


def test_a_refused_batch_moves_nothing_also_with_a_function_after_the_step():
    loss = Fit()
    optimizer = optim.Adam(loss.net.parameters(), 0.05)
    update = rlloss.Update(loss, optimizer, compile="replay", after_step=[lambda: loss.net[0].weight.mul_(0.5)])
    update.many([data(0), data(1)])
    before = copy.deepcopy((loss.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(rlloss.BatchError):
        update(data(2) * torch.nan)
    assert_close((loss.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_autograd_notices_that_a_weight_has_moved():
    loss = Fit()
    update = rlloss.Update(loss, optim.Adam(loss.net.parameters()), compile="replay")
    update(data(0))
    earlier = loss.net(torch.ones(3)).sum()
    update(data(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()
