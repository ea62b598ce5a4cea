"""A run with --compile ends with the weights of an eager one."""

import pytest
from torch.testing import assert_close

from rlloss.cli import main
from rlloss.compiler import inductor
from rlloss.compiler.graph import Graph
from rlloss.recipes.catalog import RECIPES
from tests.compatibility.runs import has_trained, tiny_run, weights

pytestmark = pytest.mark.slow
# On so few rows, an undamped Fisher matrix would magnify the critic's rounding a thousandfold.
STEADY = {"trpo": "--damping 0.1"}
# Each recipe with its flags. LaProp takes a whole step along a gradient that is only rounding, as the 2025 actor's is
# while the critic is still zero, so the two come apart.
COMPARABLE = [
    *((recipe, STEADY.get(recipe, "")) for recipe in RECIPES if recipe != "grpo"),  # It refuses --compile.
    ("dreamer-v3", "--optimizer laprop --warmup 2 --pixels --image-size 8"),
    ("dreamer-v3", "--version 2025"),
    ("sac", "--pixels --image-size 8 --gray --features 4 --shift 1"),
]
# K-FAC reads each layer through hooks, and IMPALA's workers lag by chance.
VARIANTS = [(*each, False) for each in COMPARABLE if each[0] not in ("acktr", "impala")]
VARIANTS += [(recipe, "", True) for recipe in ("sac", "ppo", "dqn")]


@pytest.fixture
def runs(monkeypatch):
    """A list with an entry for each run of a graph."""
    calls, run = [], Graph.run
    monkeypatch.setattr(Graph, "run", lambda graph, *args: calls.append(graph) or run(graph, *args))
    return calls


def train(recipe, flags, folder):
    frames = "12" if recipe in ("offline-sac", "iql") else "100"
    settings = ["--env-kwargs", '{"max_episode_steps": 8}', "--frames", frames, *flags.split()]
    assert main([*tiny_run(recipe, folder), *settings]) == 0
    assert has_trained(folder)
    return weights(folder)


@pytest.mark.filterwarnings("error:.*(runs eagerly|replayed without)")
@pytest.mark.parametrize(("recipe", "flags", "through_inductor"), VARIANTS)
def test_the_weights_are_the_eager_ones(recipe, flags, through_inductor, tmp_path, monkeypatch, runs):
    if not through_inductor:
        monkeypatch.setattr(inductor, "attempt", lambda *_: False)
    eager = train(recipe, flags, tmp_path / "eager")
    assert_close(train(recipe, f"{flags} --compile", tmp_path / "traced"), eager, rtol=1e-3, atol=1e-5)
    assert any("code" in dict(graph._groups) for graph in runs)


def test_impala_trains_traced(tmp_path, monkeypatch, runs):
    monkeypatch.setattr(inductor, "attempt", lambda *_: False)
    train("impala", "--compile", tmp_path)
    assert runs
