"""``update.many`` checks a graph's guards once, and is still the same as its calls."""

import copy
import itertools
import types

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import rlloss
from rlloss.compiler.graph import Graph
from rlloss.compiler.guards import Guards
from tests.compiler.test_guards import Fit, both, data, graph_calls, updater


def rounds(update, between):
    for start in range(0, 12, 3):
        update.many([data(step) for step in range(start, start + 3)])
        yield update
        between()


def test_a_change_between_two_rounds_is_followed():
    def program(compile):
        settings = types.SimpleNamespace(beta=1.0)
        update = updater(Fit(lambda: settings.beta), compile)

        def between():
            settings.beta = 3.0 - settings.beta
            update.optimizers[0].param_groups[0]["lr"] *= 0.5

        return rounds(update, between)

    assert graph_calls(both(program)) == 10


def test_a_change_by_a_step_hook_is_followed_within_a_round():
    def program(compile):
        settings = types.SimpleNamespace(beta=1.0)
        update = updater(Fit(lambda: settings.beta), compile)
        update.optimizers[0].register_step_post_hook(lambda *_: setattr(settings, "beta", 3.0 - settings.beta))
        return rounds(update, lambda: None)

    both(program)


def test_a_learning_rate_that_the_graph_lowers_is_followed_within_a_round():
    def program(compile):
        loss, rate = Fit(), torch.tensor(0.1)
        optimizer = optim.SGD(loss.net.parameters(), rate)
        return rounds(rlloss.Update(loss, optimizer, compile=compile, after_step=[lambda: rate.mul_(0.5)]), int)

    assert graph_calls(both(program)) == 11


def test_a_batch_of_another_shape_in_a_round_leaves_its_own_gradient():
    def program(compile):
        update = updater(Fit(), compile)
        for _ in range(2):
            update.many([data(0), data(1), data(2)[:5]])
            yield update

    assert graph_calls(both(program)) == 4


def test_a_refused_batch_ends_the_round_and_its_trust(monkeypatch):
    update, checks, change = updater(Fit(), "replay"), [], Guards.change
    update(data(0))
    monkeypatch.setattr(Guards, "change", lambda guards: checks.append(guards) or change(guards))
    with pytest.raises(rlloss.BatchError):
        update.many([data(1), data(2), data(3) * torch.nan, data(4)])
    assert (len(checks), update.calls) == (1, 3)
    update(data(4))
    update(data(5))
    assert len(checks) == 3


def test_the_call_that_finds_a_loss_untraceable_counts():
    update = updater(Fit(lambda: torch.ones(()).item()), "replay")
    with pytest.raises(rlloss.TraceError):
        update(data(0))
    assert update.calls == update.optimizers[0].state[update.loss.net[0].weight]["step"] == 1


def test_a_replaced_method_of_a_librarys_class_is_followed(monkeypatch):
    def program(compile):
        methods = itertools.cycle([torch.nn.Softsign.forward, torch.nn.Tanh.forward])
        with monkeypatch.context() as patches:
            yield from rounds(updater(Fit(), compile), lambda: patches.setattr(torch.nn.Tanh, "forward", next(methods)))

    assert graph_calls(both(program)) == 10


class Ranked(Fit):
    """Draws, and writes a priority."""

    def terms(self, ctx):
        error = self.net(ctx["observation"]) - torch.randn(8, 1) - self.target(ctx["observation"])
        return {"loss_fit": self.weight() * error.square(), "td_error": error.detach().abs()}


def stack(start, spoilt=None):
    return torch.stack([data(step) * (torch.nan if step == spoilt else 1) for step in range(start, start + 5)])


@pytest.mark.slow
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_compiled_loop_over_a_stack_is_the_same_as_its_eager_calls(nonfinite, monkeypatch):
    loops, run_each, outcomes = [], Graph.run_each, []
    monkeypatch.setattr(Graph, "run_each", lambda *args: loops.append(1) or run_each(*args))
    for compile in (False, True):
        torch.manual_seed(0)
        settings, seen = types.SimpleNamespace(beta=1.0), []
        update = updater(Ranked(lambda settings=settings: settings.beta), compile)
        update.nonfinite = nonfinite
        for start in range(0, 45, 5):
            settings.beta = 1.0 if start < 30 else 2.0
            update.optimizers[0].param_groups[0]["lr"] *= 0.9
            try:
                means = dict(update.many(batches := stack(start, spoilt=17)))
                seen.append([means, batches["td_error"], [p.grad.clone() for p in update.loss.net.parameters()]])
            except rlloss.BatchError as error:
                assert (nonfinite, start) == ("raise", 15) and "batch 2 of 5" in error.__notes__[0]
            seen.append([update.calls, copy.deepcopy(update.loss.state_dict())])
        outcomes.append(seen)
    assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-5)
    assert update.calls == (42 if nonfinite == "raise" else 45)
    assert len(loops) == 5  # Two of the nine rounds trace, and two have an audit.


@pytest.mark.slow
def test_a_learning_rate_that_a_compiled_graph_lowers_is_followed_within_a_stack():
    weights = []
    for compile in (False, True):
        torch.manual_seed(0)
        loss, rate = Fit(), torch.tensor(0.1)
        optimizer = optim.SGD(loss.net.parameters(), rate)
        update = rlloss.Update(loss, optimizer, compile=compile, after_step=[lambda rate=rate: rate.mul_(0.9)])
        for start in range(0, 20, 5):
            update.many(stack(start))
        weights.append(loss.state_dict())
    assert_close(*weights, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_an_error_in_a_compiled_kernel_leaves_the_count_of_the_updates_before_it():
    class Lookup(Fit):
        def terms(self, ctx):
            return {"loss_fit": self.net(torch.eye(3)[ctx["row"]]).square()}

    update, batches = updater(Lookup(), True), stack(0).set("row", torch.ones(5, 8, dtype=torch.long))
    for _ in range(2):
        update.many(batches)
    batches["row"][3, 0] = 7
    with pytest.raises(RuntimeError, match="out of bounds") as caught:
        update.many(batches)
    assert "batch 3 of 5" in caught.value.__notes__[0]
    assert update.calls == update.optimizers[0].state[update.loss.net[0].weight]["step"] == 13


def test_an_empty_stack_is_refused():
    with pytest.raises(ValueError, match=r"at least one, and these have the size \[0, 8\]"):
        updater(Fit(), False).many(stack(0)[:0])
