"""A run compiles by itself where that pays, and never changes what is learned by it."""

import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rlloss.cli import main
from rlloss.compiler import inductor
from rlloss.recipes import sac
from rlloss.training import Callback, Run, RunConfig, in_groups, updating
from tests.compiler.test_guards import Fit, data


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """What would have been compiled, and is replayed. Twenty updates are worth it."""
    names = []
    monkeypatch.setattr(inductor, "attempt", lambda name, *_: names.append(name))
    monkeypatch.setattr(updating, "UPDATES_WORTH_COMPILING", 20)
    return names


def train(folder, weight=lambda: 1.0, turns=8, calls=lambda turn: 4, rows=lambda step: 8, **settings):
    with Run("own", RunConfig(out=folder, progress=False, **settings)) as run:
        loss, steps = Fit(weight), itertools.count()
        optimizer = run.adam(loss.net.parameters(), 0.01, eps=1e-3)
        run.track(loss=loss, optimizer=optimizer)
        update = run.update(loss, optimizer)
        for turn in run.steps(turns):
            if batches := [data(step)[: rows(step)] for step in itertools.islice(steps, calls(turn))]:
                update.many(batches)
        return loss.state_dict()


@pytest.mark.parametrize(
    ("settings", "compiles"),
    [
        ({"turns": 8}, True),
        ({"turns": 7}, False),
        ({"turns": 8, "compile": False}, False),
        ({"turns": 1, "compile": True}, True),
        ({"turns": 8, "calls": lambda turn: 15 if turn == 1 else 1}, False),
        ({"turns": 20, "calls": lambda turn: 4 * (turn % 5 == 0)}, False),
    ],
)
def test_it_compiles_if_enough_updates_remain(settings, compiles, compiled, tmp_path):
    found = train(tmp_path / "a", **settings)
    assert bool(compiled) == compiles
    assert_close(found, train(tmp_path / "b", **settings | {"compile": False}), rtol=1e-4, atol=1e-5)


def counter():
    state = types.SimpleNamespace(counts=[0])

    def weight():
        state.counts[0] += 1
        return 0.1 * state.counts[0]

    return weight


def numpy_draws():
    np.random.seed(0)
    return lambda: np.random.rand()


def iterator():
    values = itertools.count()
    return lambda: 0.1 * next(values)


def reads_a_value():
    return lambda: torch.rand(()).item()


@pytest.mark.parametrize("make", [counter, numpy_draws, iterator, reads_a_value])
def test_what_cannot_be_traced_runs_eagerly_with_one_line(make, compiled, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as said:
        found = train(tmp_path / "a", make())
    (line,) = [str(each.message) for each in said]
    assert "runs eagerly" in line
    assert "\n" not in line
    assert not compiled
    assert_close(found, train(tmp_path / "b", make(), compile=False), rtol=0, atol=0)


def test_batches_of_many_shapes_are_not_all_compiled(compiled, tmp_path):
    with pytest.warns(UserWarning, match="keep changing"):
        train(tmp_path, turns=12, rows=lambda step: 1 + step % 8)
    assert len(compiled) == 6


def test_callbacks_run_around_each_update_of_a_round(tmp_path):
    seen = []

    class Note(Callback):
        def before_update(self, run, loss, batch):
            seen.append(batch["observation"])

    train(tmp_path, turns=1, callbacks=(Note(),))
    assert_close(seen, [data(step)["observation"] for step in range(4)])


def test_bfloat16_reaches_the_forward_pass(tmp_path):
    seen = set()
    for flag in (False, True):
        train(
            tmp_path / str(flag), lambda: seen.add((torch.ones(1, 1) @ torch.ones(1, 1)).dtype) or 1.0, 1, bfloat16=flag
        )
        assert (torch.bfloat16 in seen) == flag


@pytest.mark.parametrize(("flags", "expected"), [([], None), (["--compile"], True), (["--no-compile"], False)])
def test_the_command_tells_the_three_choices_apart(flags, expected, monkeypatch):
    seen = []
    monkeypatch.setattr(sac, "train", lambda config: seen.append(config.compile))
    main(["train", "sac", *flags])
    assert seen == [expected]


def test_groups_keep_the_order_and_stay_small():
    small = [TensorDict(x=torch.tensor([i]), batch_size=[1]) for i in range(70)]
    assert [[int(x["x"]) for x in group] for group in in_groups(small)] == [
        [*range(32)],
        [*range(32, 64)],
        [*range(64, 70)],
    ]
    large = TensorDict(x=torch.zeros(1, 6 << 20, dtype=torch.uint8), batch_size=[1])
    assert list(map(len, in_groups([large] * 5))) == [2, 2, 1]


def test_the_command_refuses_in_one_line_what_it_was_told_to_compile(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sac, "train", lambda config: train(tmp_path, reads_a_value(), compile=config.compile))
    assert main(["train", "sac", "--compile"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot be traced" in line
