"""A traced update equals the eager one, for every registered loss."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss.optim import LaProp
from tests.cases import change_every_coefficient, one_quick_per_family
from tests.contract.registry import all_cases, build, example, exemptions

CASES = [case for case in all_cases() if isinstance(example(case)[0], rlloss.Loss) and "device" not in exemptions(case)]
ADAM = partial(torch.optim.Adam, lr=0.01, eps=1e-3)


def train(case, compile, make_optimizer=ADAM):
    """The outputs, priorities and final state of four updates, while the rate, weights and coefficients change."""
    loss, batch = build(case)
    optimizer = make_optimizer(loss.trained_parameters())
    update, results = rlloss.Update(loss, optimizer, tau=0.3, max_grad_norm=1.0, compile=compile), []
    for step in range(4):
        rows = batch.clone()
        rows["collector", "mask"] = (torch.arange(rows.numel()) != step).reshape(rows.shape)
        rows["priority_weight"] = torch.rand(rows.shape)
        results.append(update(rows).to_dict() | rows.select("td_error", strict=False).to_dict())
        optimizer.param_groups[0]["lr"] *= 0.7
        update.tau *= 0.9
        change_every_coefficient(loss)
    state = {name: x for name, x in loss.state_dict().items() if torch.is_tensor(x)}
    assert not compile or [graph.calls for graph in update._traced.traced.graphs] == [3]
    if compile is True and batch["action"].is_cpu:
        assert all(graph.captured for graph in update._traced.traced.graphs)
    return results, state, optimizer.state_dict()["state"], torch.rand(1)


def assert_as_eager(case, compile, **options):
    assert_close(train(case, compile, **options), train(case, False, **options), rtol=2e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("case", one_quick_per_family(CASES, "replayed"))
def test_replayed(case):
    assert_as_eager(case, "replay")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["core.sac_batch_norm_and_dropout", "core.surrogate"])
def test_compiled(case):
    assert_as_eager(case, True)


@pytest.mark.parametrize("case", one_quick_per_family([x for x in CASES if "dreamer" in x or "svg" in x], "pieces"))
def test_cut_into_the_pieces_that_are_compiled(case, monkeypatch):
    monkeypatch.setattr("rlloss.compiler.inductor.compile_graph", lambda graph, layouts: lambda *x: graph(*x))
    monkeypatch.setattr("rlloss.compiler.inductor.can_compile", lambda device: True)
    assert_as_eager(case, True)


OPTIMIZERS = {
    "fused adam": partial(torch.optim.Adam, lr=0.01, fused=True),
    "adam with options": partial(
        torch.optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True, maximize=True, betas=(0.0, 0.9)
    ),
    "adam with a tensor rate": lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.01)),
    "adamw": partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5),
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "laprop": partial(LaProp, lr=0.01, warmup=3),
    "laprop without clipping": partial(LaProp, lr=0.01, clip=None),
    "rmsprop, outside the graph": partial(torch.optim.RMSprop, lr=0.01),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimiser(optimizer):
    assert_as_eager("core.td3", "replay", make_optimizer=OPTIMIZERS[optimizer])
