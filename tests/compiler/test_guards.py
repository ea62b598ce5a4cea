"""Whatever Python state a call reads, a traced update equals the eager one, or raises before a weight differs."""

import argparse
import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import itertools
import logging
import mmap
import multiprocessing
import os
import pickle
import random
import struct
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn, optim
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rlloss
from rlloss.compiler import inductor
from rlloss.compiler.policy import CompiledPolicy
from rlloss.compiler.recorder import record

BETA = 1.0


class Fit(rlloss.Loss):
    """A regression with a target, whose penalty is weighed by ``weight()``."""

    def __init__(self, weight=lambda: 1.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.target, self.weight = rlloss.Target(self.net), weight

    def terms(self, ctx):
        y = self.net(ctx["observation"])
        return {"loss_fit": (y - 1 - 0.5 * self.target(ctx["observation"])).square() + self.weight() * y.square()}

    def trains(self):
        return {"loss_fit": [self.net]}


def data(step):
    return TensorDict(observation=torch.randn(8, 3, generator=torch.Generator().manual_seed(step)), batch_size=[8])


def updater(loss, compile):
    return rlloss.Update(loss, optim.Adam(loss.net.parameters(), 0.01, eps=1e-3), tau=0.1, compile=compile)


def both(program):
    """Run ``program(compile)``, which yields after each step, both ways. Returns the traced one's last result."""
    results = []
    for compile in (False, "replay"):
        torch.manual_seed(0)
        steps = [
            (copy.deepcopy((x.loss.state_dict(), [p.grad for p in x.loss.parameters()])), x) for x in program(compile)
        ]
        results.append([state for state, _ in steps])
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)
    return steps[-1][1]


def graph_calls(update):
    return sum(graph.calls for graph in update._traced.traced.graphs)


# Each place gives a function that reads a number there, and one that writes it.


def attribute(holder):
    holder.beta = 1.0
    return (lambda: holder.beta), functools.partial(setattr, holder, "beta")


def item(holder, key, wrap=float):
    return (lambda: float(holder[key]) if wrap is float else holder[key]), lambda x: holder.__setitem__(key, wrap(x))


def closure():
    beta = 1.0

    def write(x):
        nonlocal beta
        beta = x

    return (lambda: beta), write


def nested():
    config = types.SimpleNamespace(losses={"kl": [{"beta": 1.0}]})
    return (lambda: config.losses["kl"][0]["beta"]), lambda x: config.losses["kl"][0].update(beta=x)


def class_attribute():
    class Base:
        beta = 1.0

    class Config(Base):
        pass

    config = Config()
    return (lambda: config.beta), functools.partial(setattr, Config, "beta")


def computed_name():
    config, name = argparse.Namespace(kl_beta=1.0), "kl"
    return (lambda: getattr(config, f"{name}_beta")), functools.partial(setattr, config, "kl_beta")


def behind_a_property():
    class Schedule:
        step = 1.0

        @property
        def beta(self):
            return 1.0 if self.step > 0.5 else self.step

    schedule = Schedule()
    return (lambda: schedule.beta), functools.partial(setattr, schedule, "step")


def imported():
    sys.modules["lab_settings"] = module = types.ModuleType("lab_settings")
    module.beta = 1.0

    def read():
        from lab_settings import beta

        return beta

    return read, functools.partial(setattr, module, "beta")


def scheduler():
    schedule = optim.lr_scheduler.LambdaLR(optim.SGD([torch.zeros(1, requires_grad=True)], 1.0), lambda step: step / 8)
    return (lambda: schedule.get_last_lr()[0]), lambda x: schedule.step(round(8 * x))


def default_argument():
    state = [1.0]
    return (lambda state=state: state[0]), lambda x: state.__setitem__(0, x)


def keyword_of_a_partial():
    read = functools.partial(lambda beta: beta, beta=1.0)
    return read, lambda x: read.keywords.update(beta=x)


def shared_memory():
    value = multiprocessing.Value("d", 1.0, lock=False)
    return (lambda: value.value), functools.partial(setattr, value, "value")


def context_variable():
    variable = contextvars.ContextVar("beta")
    variable.set(1.0)
    return (lambda: variable.get()), variable.set


def tensor_data():
    beta = torch.tensor(1.0)
    return (lambda: beta), lambda x: setattr(beta, "data", torch.tensor(x))


def cached_config():
    config = functools.cache(lambda: argparse.Namespace(beta=1.0))
    return (lambda: config().beta), lambda x: setattr(config(), "beta", x)


def cached_dictionary():
    config = functools.lru_cache(maxsize=4)(lambda name: {name: 1.0})
    return (lambda: config("beta")["beta"]), lambda x: config("beta").update(beta=x)


def cleared_cache():
    state = [1.0]
    load = functools.lru_cache(lambda: state[0] + 0.0)
    return (lambda: load()), lambda x: (state.__setitem__(0, x), load.cache_clear())


def behind_a_weak_reference(refer):
    owner = argparse.Namespace(beta=1.0)
    weak = refer(owner)
    return (lambda: (weak() if refer is weakref.ref else weak).beta), lambda x: setattr(owner, "beta", x)


def logging_level():
    logging.getLogger("lab").setLevel(11)
    return (
        lambda: (logging.getLogger("lab.losses").getEffectiveLevel() - 1) / 10,
        lambda x: logging.getLogger("lab").setLevel(1 + round(10 * x)),
    )


def restarting(read, write):
    write(1.0)
    return read, write


@dataclasses.dataclass(slots=True)
class Slots:
    beta: float = 1.0


def computed_global():
    config, kind = types.ModuleType("hyperparameters"), "a"
    config.weight_a = 1.0
    return lambda: getattr(config, f"weight_{kind}"), lambda x: setattr(config, "weight_a", x)


def first_in_order():
    weights = collections.OrderedDict.fromkeys([1.0, 0.0, 0.25, 0.5, 2.0, 3.0, 5.0])

    def write(x):
        weights.setdefault(x)
        weights.move_to_end(x, last=False)

    return lambda: list(weights)[0], write  # noqa: RUF015


def reloaded():
    def read():
        return 1.0

    return read, lambda x: setattr(read, "__code__", eval(f"lambda: {x}").__code__)


def dispatched():
    weight = functools.singledispatch(lambda _: 1.0)
    return lambda: weight(0), lambda x: weight.register(int, lambda _: x)


def swapped_class():
    module = nn.Identity()
    classes = {0.0: nn.Sigmoid, 1.0: nn.Identity}
    return lambda: 1 + module(-torch.ones(())), lambda x: setattr(module, "__class__", classes.get(x, nn.Tanh))


PLACES = {
    "attribute of a parameter": lambda: attribute(nn.Parameter(torch.ones(1))),
    "computed name in a Python module": computed_global,
    "order of an OrderedDict": first_in_order,
    "reloaded function": reloaded,
    "single dispatch": dispatched,
    "class of a module": swapped_class,
    "namespace": lambda: attribute(types.SimpleNamespace()),
    "slots": lambda: attribute(Slots()),
    "thread local": lambda: attribute(threading.local()),
    "another module": lambda: attribute(nn.Identity()),
    "function attribute": lambda: attribute(lambda: None),
    "list": lambda: item([1.0], 0),
    "deque": lambda: item(collections.deque([1.0]), 0),
    "chain map": lambda: item(collections.ChainMap({}, {"beta": 1.0}), "beta"),
    "array": lambda: item(np.ones(3), 1),
    "array of the standard library": lambda: item(array.array("d", [1.0]), 0),
    "weak reference": lambda: behind_a_weak_reference(weakref.ref),
    "weak proxy": lambda: behind_a_weak_reference(weakref.proxy),
    "rebound tensor": lambda: item({"beta": torch.tensor(1.0)}, "beta", torch.tensor),
    "global": lambda: restarting(lambda: BETA, lambda x: globals().update(BETA=x)),
    "environment": lambda: restarting(lambda: float(os.environ["BETA"]), lambda x: os.environ.update(BETA=str(x))),
    **{
        make.__name__: make
        for make in (
            *(closure, nested, class_attribute, computed_name, behind_a_property, imported, scheduler),
            *(default_argument, keyword_of_a_partial, shared_memory, context_variable, tensor_data),
            *(cached_config, cached_dictionary, cleared_cache, logging_level),
        )
    },
}


@pytest.mark.filterwarnings("ignore:.*(scheduler|epoch)")
@pytest.mark.parametrize("place", PLACES)
def test_a_number_is_followed_wherever_it_is_kept(place):
    def program(compile):
        read, write = PLACES[place]()
        update = updater(Fit(read), compile)
        for step in range(6):
            if step == 3:
                write(0.25)
            update(data(step))
            yield update

    assert graph_calls(both(program)) == 4


def clamp(loss):
    return lambda *_: loss.net[0].weight.data.clamp_(-0.2, 0.2)


def halve(p):
    p.grad.mul_(0.5)


def patched_step(update):
    optimizer = update.optimizers[0]
    step = optimizer.step
    optimizer.step = lambda: (step(), clamp(update.loss)())


def replace_optimizer(kind):
    return lambda update: update.optimizers.__setitem__(0, kind(update.loss.net.parameters(), lr=0.003))


def reinitialise(update):
    update.loss.net[2] = nn.Linear(4, 1)
    update.optimizers[0].add_param_group({"params": update.loss.net[2].parameters()})


# Each changes an update, and may return a handle that undoes it.
CHANGES = {
    "tensor hook": lambda u: u.loss.net[0].bias.register_hook(torch.zeros_like),
    "accumulation hook": lambda u: u.loss.net[0].bias.register_post_accumulate_grad_hook(halve),
    "forward hook": lambda u: u.loss.net[1].register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda u: u.loss.net[2].register_forward_pre_hook(lambda _, x: (x[0] + 1,)),
    "backward hook": lambda u: u.loss.net[1].register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "step hook": lambda u: u.optimizers[0].register_step_post_hook(clamp(u.loss)),
    "patched step": patched_step,
    "patched forward": lambda u: setattr(u.loss.net[1], "forward", torch.sin),
    "other activation": lambda u: u.loss.net.__setitem__(1, nn.Softplus()),
    "new layer": reinitialise,
    "frozen layer": lambda u: u.loss.net[0].weight.requires_grad_(not u.loss.net[0].weight.requires_grad),
    "new adam": replace_optimizer(functools.partial(optim.Adam, eps=1e-3)),
    "new rmsprop": replace_optimizer(functools.partial(optim.RMSprop, eps=1e-3)),
    "second optimiser": lambda u: u.optimizers.append(optim.SGD(u.loss.net[0].parameters(), 0.01, weight_decay=1.0)),
    "cleared state": lambda u: u.optimizers[0].state.clear(),
    "cleared gradients": lambda u: u.loss.zero_grad(),
    "rate": lambda u: u.optimizers[0].param_groups[0].update(lr=0.02),
    "no targets": lambda u: setattr(u, "tau", None if u.tau else 0.3),
}


def changing(changes, places=()):
    """A program that makes each change before a step of its own, with two plain steps after it."""

    def program(compile):
        pairs, handles = [PLACES[place]() for place in places], []
        update = updater(Fit(lambda: sum([read() for read, _ in pairs])), compile)
        for step, change in enumerate(x for each in (None, *changes) for x in (each, None, None)):
            if change == "remove":
                handles and handles.pop().remove()
            elif isinstance(change, tuple):
                pairs[change[0] % len(pairs)][1](change[1])
            elif change and hasattr(handle := CHANGES[change](update), "remove"):
                handles.append(handle)
            update(data(step))
            yield update

    return program


@pytest.mark.parametrize("change", CHANGES)
def test_a_hook_or_optimiser_is_followed_and_so_is_its_removal(change):
    assert graph_calls(both(changing([change, "remove"]))) >= 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(list(PLACES)), min_size=1, max_size=3, unique=True),
    st.lists(
        st.sampled_from([*CHANGES, "remove"]) | st.tuples(st.integers(0, 2), st.sampled_from([0.0, 0.25, 1.0])),
        min_size=2,
        max_size=5,
    ),
)
def test_any_sequence_of_changes_is_followed(places, changes):
    both(changing(changes, places))


def running_mean():
    state = types.SimpleNamespace(mean=torch.zeros(()))

    def read():
        state.mean = 0.5 * (state.mean + 1)
        return state.mean

    return read


def appending(log):
    return lambda: log.append(0) or 1.0


UNREPEATABLE = {
    "a rebound tensor": (running_mean, r"Each call changes state\.mean"),
    "a log": (lambda: appending([]), "Each call changes log"),
    "an iterator": (lambda: functools.partial(next, itertools.cycle([1.0, 1.0, 1.0, 1.0, 0.0])), "is a cycle"),
    "a generator": (lambda: lambda x=(1.0 for _ in range(99)): next(x), "is a generator"),
    "NumPy's generator": (lambda: lambda rng=np.random.default_rng(0): float(rng.random() < 0.999), "is a Generator"),  # noqa: B008
    "Python's generator": (lambda: lambda rng=random.Random(0): float(rng.random() < 0.999), "random number"),  # noqa: B008
    "the clock": (lambda: lambda: float(time.time() > 0), r"test_guards\.py:\d+ asks for the time"),
    "a file": (lambda: lambda: float(os.path.exists(__file__)), r"test_guards\.py:\d+ asks for the time, a file"),
}


@pytest.mark.parametrize("kind", UNREPEATABLE)
def test_what_a_graph_would_not_repeat_is_refused_in_the_first_call(kind):
    make, message = UNREPEATABLE[kind]
    with pytest.raises(rlloss.TraceError, match=message):
        updater(Fit(make()), "replay")(data(0))


def test_state_that_no_function_reads_costs_no_graph():
    def program(compile):
        config, totals = types.SimpleNamespace(beta=0.5, seen=[]), {"beta": 0.5}
        update = updater(Fit(lambda: config.beta * totals["beta"]), compile)
        for step in range(10):
            config.iteration = totals["frames"] = update.loss.updates_done = step
            config.beta = float("0.5")
            config.seen.append(update(data(step)))
            yield update

    assert graph_calls(both(program)) == 9


def test_a_branch_that_alternates_keeps_a_graph_for_each_side():
    def program(compile):
        config = types.SimpleNamespace()
        update = updater(Fit(lambda: 1.0 if config.is_even else 0.0), compile)
        for step in range(20):
            config.is_even = step % 2 == 0
            update(data(step))
            yield update

    assert graph_calls(both(program)) == 18


def test_a_number_that_keeps_changing_runs_eagerly_until_it_rests():
    def program(compile):
        read, write = closure()
        update = updater(Fit(read), compile)
        for step in range(30):
            write(max(0.0, 1 - step / 12))
            update(data(step))
            yield update

    with pytest.warns(UserWarning, match="^beta keeps changing") as caught:
        assert 0 < graph_calls(both(program)) < 18
    assert len(caught) == 1


def test_a_graph_that_the_audit_finds_stale_is_never_run_again():
    hidden = mmap.mmap(-1, 8)  # Only C code reads it.
    update = updater(Fit(lambda: struct.unpack_from("d", hidden)[0]), "replay")
    with pytest.raises(rlloss.TraceError, match="changes from call to call"):
        for step in range(10):
            update(data(step))
            struct.pack_into("d", hidden, 0, 1.0)
    for beta in (2.0, 3.0):
        struct.pack_into("d", hidden, 0, beta)
        expected = update.loss(data(0))["loss_fit"].detach()
        assert_close(update(data(0))["loss_fit"], expected)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_checkpointing_is_traced_unless_it_must_repeat_a_draw(dropout):
    class Checkpointed(Fit):
        def terms(self, ctx):
            def network(x):
                return self.net[2](nn.functional.dropout(self.net[:2](x), dropout))

            return {"loss_fit": checkpoint(network, ctx["observation"], use_reentrant=False).square()}

    def program(compile):
        update = updater(Checkpointed(), compile)
        for step in range(3):
            update(data(step))
            yield update

    with pytest.raises(rlloss.TraceError, match="rewinds") if dropout else contextlib.nullcontext():
        assert graph_calls(both(program)) == 2


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_pytorchs_recurrent_layers_are_traced(kind, batch_first):
    class Recurrent(Fit):
        def terms(self, ctx):
            return {"loss_fit": self.net(ctx["observation"].reshape(2, 4, 3))[0].reshape(8, -1).square()}

    def program(compile):
        loss = Recurrent()
        loss.net = kind(3, 4, batch_first=batch_first)
        update = updater(loss, compile)
        for step in range(3):
            update(data(step))
            yield update

    assert graph_calls(both(program)) == 2


def test_a_patched_function_of_torchs_is_followed(monkeypatch):
    def program(compile):
        loss = Fit()
        loss.net[1] = nn.SiLU()
        update = updater(loss, compile)
        for step in range(5):
            update(data(step))
            if step == 2:
                monkeypatch.setattr(nn.functional, "silu", nn.functional.mish)
            yield update
        monkeypatch.undo()

    assert graph_calls(both(program)) == 3


def test_text_in_the_batch_is_followed_if_it_is_read():
    class ByTask(Fit):
        def terms(self, ctx):
            return {"loss_fit": super().terms(ctx)["loss_fit"] * (2 if ctx.batch["task"] == "hard" else 1)}

    def program(compile):
        update = updater(ByTask(), compile)
        for step in range(8):
            update(data(step).update({"task": "hard" if step > 3 else "easy", "note": f"step {step}"}))
            yield update

    assert graph_calls(both(program)) == 6


def test_an_encoder_applied_before_the_update_learns():
    def program(compile):
        loss = Fit()
        loss.encoder = nn.Linear(3, 3)
        update = rlloss.Update(loss, optim.Adam([*loss.net.parameters(), *loss.encoder.parameters()]), compile=compile)
        for step in range(4):
            update(data(step).apply(loss.encoder))
            yield update

    with pytest.warns(UserWarning, match="carries a graph"):
        assert both(program).loss.encoder.weight.grad.any()


def test_gradients_that_the_update_does_not_serve_add_up_and_kept_ones_stay():
    def kept(compile):
        torch.manual_seed(0)
        outside = torch.ones((), requires_grad=True)
        loss, gradients = Fit(lambda: outside), []
        update = rlloss.Update(loss, optim.Adam(loss.net[2].parameters()), max_grad_norm=0.1, compile=compile)
        for step in range(9):
            update(data(step))
            gradient = loss.net[2].weight.grad
            gradients += [[gradient], [gradient.detach()], []][step % 3]
            gradients += [loss.net[0].bias.grad.clone(), outside.grad.clone()]
            del gradient
            loss.zero_grad() if step == 4 else None
        return gradients

    assert_close(kept("replay"), kept(False))


def test_an_assignment_to_data_is_repeated():
    def program(compile):
        loss = Fit()
        loss.net[0].register_forward_pre_hook(lambda layer, _: setattr(layer.bias, "data", layer.bias.data * 0.9))
        update = updater(loss, compile)
        for step in range(4):
            update(data(step))
            yield update

    assert graph_calls(both(program)) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_traced_update_trains_on_its_own(duplicate):
    update = updater(Fit(float), "replay")
    update(data(0)), update(data(1))
    twin = duplicate(update)
    for step in range(2, 5):
        assert_close(twin(data(step)).to_dict(), update(data(step)).to_dict())
    assert graph_calls(twin) == 2


def test_the_compiled_policy_follows_python_state(monkeypatch):
    monkeypatch.setattr(inductor, "attempt", lambda *_: False)
    read, write = nested()
    policy = CompiledPolicy(TensorDictModule(lambda x: x * read(), ["observation"], ["action"]))
    for step, beta in enumerate([1.0, 1.0, 1.0, 0.5, 0.5, 1.0]):
        write(beta)
        assert_close(policy(data(step))["action"], beta * data(step)["observation"])
    assert sum(graph.calls for graph in policy._traced.graphs) == 4


def test_recurrent_layers_are_recorded_without_cudnn_and_a_storage_is_refused():
    enabled = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            enabled.extend([torch.backends.cudnn.enabled] if func is torch.gru else [])
            return func(*args, **(kwargs or {}))

    gru = nn.GRU(1, 1)
    with Spy(), warnings.catch_warnings(action="ignore"):
        record(lambda: {"y": gru(torch.ones(2, 1))[0]}, [])
    assert enabled == [False] and torch.backends.cudnn.enabled
    with pytest.raises(rlloss.TraceError, match="other memory"):
        record(lambda: {"y": torch.empty(0).set_(gru.weight_ih_l0.untyped_storage())}, [])


@pytest.mark.slow
def test_inductor_tunes_no_kernel_on_made_up_inputs(monkeypatch):
    from torch._inductor import config, graph

    seen, codegen = [], graph.GraphLowering.codegen
    monkeypatch.setattr(
        graph.GraphLowering,
        "codegen",
        lambda self: seen.append(config.triton.autotune_at_compile_time) or codegen(self),
    )
    with config.patch(force_disable_caches=True):
        inductor.compile_graph(
            torch.fx.symbolic_trace(lambda x: [torch.ops.aten.sin.default(x)]), [((3,), (1,), torch.float32, "cpu")]
        )
    assert seen == [False]


def test_a_context_manager_that_decorates_a_function_is_no_iterator():
    def program(compile):
        settings = types.SimpleNamespace(beta=1.0)

        @contextlib.contextmanager
        def section():
            yield

        update = updater(Fit(section()(lambda: settings.beta)), compile)
        for step in range(6):
            settings.beta = 1.0 + step // 3
            update(data(step))
            yield update

    assert graph_calls(both(program)) == 4
