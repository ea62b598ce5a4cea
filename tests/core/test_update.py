import copy
import itertools
import random
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch._inductor.config
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.modules import ValueOperator

import rlloss
from rlloss.compiler import inductor
from rlloss.compiler.recorder import TraceError
from tests.dreamer_support import transitions, world_model
from tests.support import OBS, gaussian_actor, make_batch, mlp, seeded, value_net

MODES = pytest.mark.parametrize("compile", [False, "replay"])


def regression(compile, lr=0.25, **options):
    """A value of w * x with w = 1 at first, whose loss on the batch is w squared."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    loss = rlloss.ValueLoss(ValueOperator(layer))
    batch = TensorDict(observation=torch.ones(2, 1), value_target=torch.zeros(2, 1), batch_size=[2])
    return rlloss.Update(loss, torch.optim.SGD(layer.parameters(), lr), compile=compile, **options), layer.weight, batch


@MODES
def test_steps_priorities_and_clipping_have_their_closed_form(compile):
    update, weight, batch = regression(compile, max_grad_norm=1.0)
    for before, after in [(1.0, 0.75), (0.75, 0.5), (0.5, 0.25), (0.25, 0.125)]:
        out = update(batch)
        assert_close(
            [out["loss_value"].item(), out["gradient_norm"].item(), weight.item()],
            [before**2, 2.0 * before, after],
            atol=1e-5,
            rtol=0,
        )
        assert (
            batch["td_error"].tolist() == pytest.approx([before] * 2, abs=1e-5) and not out["loss_value"].requires_grad
        )


@MODES
@pytest.mark.parametrize("tau", [None, 0.25])
def test_targets_follow_the_stepped_weights(compile, tau):
    value = value_net()
    target = rlloss.Target(value)
    loss = rlloss.ValueLoss(value, rlloss.OneStepBootstrap(target))
    update = rlloss.Update(loss, torch.optim.SGD(value.parameters(), 0.1), tau=tau, compile=compile)
    for _ in range(3):
        before = [p.clone() for p in target.parameters()]
        update(make_batch())
        assert_close(
            list(target.parameters()), [x.lerp(p, tau or 0) for x, p in zip(before, value.parameters(), strict=True)]
        )


def test_each_group_is_clipped_by_its_own_norm():
    actor, value = gaussian_actor(), value_net()
    groups = [
        {"name": "actor", "params": list(actor.parameters())},
        {"name": "value", "params": list(value.parameters())},
    ]
    update = rlloss.Update(
        rlloss.PPOLoss(actor, value), torch.optim.SGD(groups, 1.0), max_grad_norm={"actor": 1e-2, "value": 1e-3}
    )
    flat = nn.utils.parameters_to_vector
    before = flat(actor.parameters()), flat(value.parameters())
    update(make_batch())
    moves = [(flat(network.parameters()) - x).norm().item() for network, x in zip((actor, value), before, strict=True)]
    assert moves == pytest.approx([1e-2, 1e-3], rel=1e-2)


class Scaled(rlloss.ValueLoss):
    def __init__(self, value, factor):
        super().__init__(value)
        self.factor, self.scale, self.calls = factor, 1.0, 0

    def terms(self, ctx):
        return {"loss_value": super().terms(ctx)["loss_value"] * self.factor(self, ctx)}


def load_optimizer(update):
    state = copy.deepcopy(update.optimizers[0].state_dict())
    state["state"][0]["exp_avg"].fill_(5)
    update.optimizers[0].load_state_dict(state)


def load_loss(update, assign):
    update.loss.load_state_dict({name: 0.5 * x for name, x in update.loss.state_dict().items()}, assign=assign)
    update.optimizers[0].param_groups[0]["params"][:] = update.loss.parameters()


CHANGES = {
    "attribute": lambda update: setattr(update.loss, "scale", 3.0),
    "key": lambda update: update.loss.set_keys(value_target="advantage"),
    "reduction": lambda update: setattr(update.loss, "reduction", "sum"),
    "mode": lambda update: update.loss.eval(),
    "hook": lambda update: update.loss.value.module.register_forward_hook(lambda *args: 2 * args[-1]),
    "requires_grad": lambda update: next(update.loss.parameters()).requires_grad_(False),
    "optimiser state": load_optimizer,
    "weight decay": lambda update: update.optimizers[0].param_groups[0].update(weight_decay=0.5),
    "scheduler": lambda update: torch.optim.lr_scheduler.ConstantLR(update.optimizers[0], 0.1),
    "loaded state": partial(load_loss, assign=False),
    "assigned state": partial(load_loss, assign=True),
    "clipping": lambda update: setattr(update, "max_grad_norm", 1e-3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change):
    def train(compile):
        loss = Scaled(ValueOperator(nn.Sequential(nn.Dropout(0.5), mlp(OBS, 1))), lambda self, ctx: self.scale)
        update, outputs = rlloss.Update(loss, torch.optim.Adam(loss.parameters(), 0.01), compile=compile), []
        for step in range(6):
            outputs.append(update(make_batch()).to_dict())
            if step == 2:
                CHANGES[change](update)
        return outputs, loss.state_dict()

    assert_close(seeded(train, "replay"), seeded(train, False))


def test_other_shapes_keys_and_precisions_get_graphs_of_their_own():
    def train(compile):
        loss = rlloss.ValueLoss(value_net())
        update = rlloss.Update(loss, torch.optim.SGD(loss.parameters(), 0.1), compile=compile)
        batches = [make_batch(), make_batch(5), make_batch().set(("collector", "mask"), torch.rand(2, 6) < 0.5)]
        outputs = [update(batch.clone()).to_dict() for batch in batches * 3]
        with torch.autocast("cpu", torch.bfloat16):
            return outputs + [update(batches[0].clone()).to_dict() for _ in range(3)]

    assert_close(seeded(train, "replay"), seeded(train, False), atol=1e-4, rtol=1e-3)


def count_calls(self, ctx):
    self.calls += 1
    return 1.0


UNTRACEABLE = {
    "item": (lambda self, ctx: ctx["advantage"].mean().item(), r"test_update.py:\d+: .*item"),
    "branch": (lambda self, ctx: 1.0 if ctx["advantage"].mean() > 0 else 2.0, r"test_update.py:\d+: .*> 0"),
    "selection": (lambda self, ctx: ctx["advantage"][ctx["advantage"] > 0].sum(), r"test_update.py:\d+"),
    "numpy": (lambda self, ctx: float(ctx["advantage"].numpy().mean()), r"test_update.py:\d+: .*numpy"),
    "random": (lambda self, ctx: random.choice([1.0, 1.0]), "Python's or NumPy's generator"),
    "counter": (count_calls, "Scaled.calls"),
    "schedule": (lambda self, ctx, clock=itertools.count(): next(clock), "is a count, whose state"),  # noqa: B008
}


@pytest.mark.parametrize("kind", UNTRACEABLE)
def test_what_cannot_be_traced_is_an_error(kind):
    factor, message = UNTRACEABLE[kind]
    loss = Scaled(value_net(), factor)
    with pytest.raises(TraceError, match=message):
        rlloss.Update(loss, torch.optim.SGD(loss.parameters(), 0.1), compile="replay")(make_batch())


def test_an_attribute_that_keeps_changing_ends_the_tracing():
    loss = Scaled(value_net(), lambda self, ctx: self.scale)
    update, batch = rlloss.Update(loss, torch.optim.SGD(loss.parameters(), 0.0), compile="replay"), make_batch()
    first = update(batch.clone())["loss_value"]
    with pytest.warns(UserWarning, match="Scaled.scale keeps changing"):
        for loss.scale in map(float, range(2, 9)):
            assert_close(update(batch.clone())["loss_value"], loss.scale * first)


@pytest.mark.parametrize("lacking", ["g++", "MSVC", "Triton's C compiler"])
def test_without_a_compiler_the_graph_is_replayed_and_that_is_said_once(lacking, monkeypatch):
    update, weight, batch = regression(True)
    monkeypatch.setattr(inductor, "_said", set())
    missing = {} if "Triton" in lacking else {"cpp.cxx": ("no-such-compiler",)}
    if lacking == "MSVC":
        monkeypatch.setattr("torch._inductor.cpp_builder._IS_WINDOWS", True)
        monkeypatch.setenv("CXX", "no-such-compiler")
    elif not missing:
        failure = RuntimeError("Failed to find C compiler.\nMore.")
        monkeypatch.setattr(inductor, "compile_graph", Mock(side_effect=failure))
    one_line = r"^.*C(\+\+)? compiler.*replayed without compiling\.$"
    with torch._inductor.config.patch(missing), pytest.warns(UserWarning, match=one_line) as caught:
        for rows in (batch, batch, batch[:1], batch[:1]):
            update(rows.clone())
    assert len(caught) == 1 and weight.item() == 0.5**4
    assert not inductor.can_compile("mps")


def test_the_number_of_graphs_to_compile_does_not_grow_with_the_window(monkeypatch):
    def graphs(length):
        codes = set()
        monkeypatch.setattr("rlloss.compiler.inductor.can_compile", lambda device: True)
        monkeypatch.setattr(
            "rlloss.compiler.inductor.compile_graph",
            lambda g, layouts: codes.add((g.code, *layouts)) or (lambda *x: g(*x)),
        )
        loss = rlloss.LatentKLLoss(world_model())
        rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), compile=True)(transitions(2, length))
        return len(codes)

    assert graphs(20) == graphs(5) > 1


def test_a_call_in_evaluation_mode_between_updates_does_not_disturb_the_trace():
    eager = rlloss.ValueLoss(value_net())
    traced, batch = copy.deepcopy(eager), make_batch()
    for loss, compile in ((eager, False), (traced, "replay")):
        update = rlloss.Update(loss, torch.optim.SGD(loss.parameters(), 0.1), compile=compile)
        for _ in range(10):
            update(batch)
            loss.eval()(batch)
            loss.train()
    torch.testing.assert_close(traced.state_dict(), eager.state_dict())
