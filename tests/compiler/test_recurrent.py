"""TorchRL's own recurrent modules are the reference throughout."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torchrl.modules import GRUModule, LSTMModule, ValueOperator, set_recurrent_mode

import rlloss
from rlloss.compiler import cells
from rlloss.compiler.graph import Options
from rlloss.compiler.policy import CompiledPolicy
from rlloss.compiler.recurrent import fixed_shapes
from rlloss.compiler.traced import Traced
from rlloss.functional.kernels import cells_cpu, cells_portable
from rlloss.modules import DeterministicActor
from tests.contract.cases.core import with_starts
from tests.contract.test_traced import assert_as_eager
from tests.support import ACT, OBS, action_spec, make_batch, seeded

# Numba takes seconds to compile the kernels for each dtype.
slow = pytest.mark.slow
KINDS = pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
WIDTH = 10


def core(kind, **options):
    return kind(OBS, WIDTH, in_key="observation", out_key="hidden", **options)


def layers_of(module):
    return next(module.children())


def sequences(module, shape=(5, 7), restarts=0.25, stored=True):
    layers = layers_of(module)
    batch = TensorDict(observation=torch.randn(*shape, OBS), is_init=torch.rand(*shape, 1) < restarts, batch_size=shape)
    for key, width in zip(module.in_keys[1:-1] if stored else (), (layers.proj_size or WIDTH, WIDTH), strict=False):
        batch[key] = torch.randn(*shape, layers.num_layers * (1 + layers.bidirectional), width)
    dtype = next(module.parameters()).dtype
    return batch.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)


def entries_and_gradients(module, batch):
    batch = batch.apply(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    sources = dict(module.named_parameters()) | {key: x for key, x in batch.items() if x.requires_grad}
    with set_recurrent_mode(True):
        out = module(batch)
    gradients = torch.autograd.grad(sum((out[key] + 1).sin().sum() for key in module.out_keys), list(sources.values()))
    return {"entries": dict(out.detach().items(True, True)), "gradients": dict(zip(sources, gradients, strict=True))}


def assert_as_torchrl(module, batch=None, tolerance=2e-5, compile=False, **options):
    """The graph is recorded on other values and restarts than it then runs on."""
    function = partial(entries_and_gradients, module)
    traced = Traced(function, function, lambda: [module], Options("a test", compile))
    traced(sequences(module, **options))
    batch = sequences(module, **options) if batch is None else batch
    assert_close(seeded(traced, batch), seeded(function, batch), atol=tolerance, rtol=tolerance, equal_nan=True)
    assert [graph.calls for graph in traced.graphs] == [1]
    return traced


OPTIONS = {
    "plain": {},
    "three layers": {"num_layers": 3},
    "no bias": {"bias": False},
    "dropout": {"num_layers": 3, "dropout": 0.4},
    "both directions": {"num_layers": 2, "bidirectional": True, "dropout": 0.4},
    "python": {"num_layers": 2, "python_based": True},
    "auto": {"recurrent_backend": "auto"},
    "scan": {"num_layers": 2, "recurrent_backend": "scan", "recurrent_recompute": "full"},
}


@slow
@KINDS
@pytest.mark.parametrize("restarts", [0.0, 0.25])
@pytest.mark.parametrize("options", OPTIONS)
def test_each_option(kind, options, restarts):
    assert_as_torchrl(core(kind, **OPTIONS[options]), restarts=restarts)


@slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", ["plain", "no bias", "both directions"])
def test_a_projection(options):
    assert_as_torchrl(core(LSTMModule, proj_size=3, **OPTIONS[options]))


BATCHES = {
    "flat": {"shape": (300,), "restarts": 0.1},
    "one sequence": {"shape": (9,), "restarts": 0.0},
    "three dimensions": {"shape": (2, 3, 6)},
    "one step": {"shape": (6, 1)},
    "a restart at each step": {"restarts": 1.0},
    "no stored state": {"stored": False},
}


@slow
@KINDS
@pytest.mark.parametrize("batch", BATCHES)
def test_each_form_of_batch(kind, batch):
    assert_as_torchrl(core(kind, num_layers=2), tolerance=1e-4, **BATCHES[batch])


@slow
@KINDS
def test_float64_keeps_its_precision(kind):
    assert_as_torchrl(core(kind).double(), tolerance=1e-12)


@slow
@KINDS
def test_a_parametrised_weight_and_dropout_in_evaluation_mode(kind):
    module = core(kind, num_layers=2, dropout=0.5).eval()
    weight_norm(layers_of(module), "weight_hh_l0")
    assert_as_torchrl(module)


@slow
@KINDS
def test_saturated_gates_and_nan_stay_in_their_sequences(kind):
    batch = sequences(module := core(kind))
    batch["observation"][0] *= 1e4
    batch["observation"][1, 2, 0] = torch.nan
    batch["is_init"][1, 3:5, 0] = torch.tensor([False, True])
    for key in module.in_keys[1:-1]:
        batch[key][:, 1:][~batch["is_init"][:, 1:, 0]] = torch.nan
    traced = assert_as_torchrl(module, batch, tolerance=1e-3)
    assert traced(batch)["entries"]["hidden"][1, :, 0].isnan().tolist() == [False] * 2 + [True] * 2 + [False] * 3


@slow
@KINDS
def test_the_loop_for_other_devices(kind, monkeypatch):
    monkeypatch.setattr(cells, "_kernels", lambda x: cells_portable)
    assert_as_torchrl(core(kind, num_layers=2))


@slow
@KINDS
def test_several_threads(kind, monkeypatch):
    monkeypatch.setattr(cells_cpu, "PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_as_torchrl(core(kind), shape=(9, 7))


@slow
def test_a_graph_does_not_grow_with_the_sequences():
    module = core(GRUModule)
    short, long = (assert_as_torchrl(module, tolerance=1e-4, shape=(2, steps)).graphs[0] for steps in (3, 60))
    assert len(short.recording.operations) == len(long.recording.operations)


class Holder(TensorDictModuleBase):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.in_keys, self.out_keys = inner, inner.in_keys, inner.out_keys

    def forward(self, td):
        return self.inner(td)


class Doubled(GRUModule):
    def forward(self, td):
        return super().forward(td).set("hidden", td["hidden"].mul(2))


def train(module, compile, **options):
    torch.manual_seed(0)
    value = TensorDictSequential(module(), ValueOperator(nn.Linear(WIDTH, 1), ["hidden"]))
    loss = rlloss.FittedValueLoss(value, rlloss.LambdaReturn(rlloss.Target(value)))
    update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), 0.3, compile=compile, **options)
    results = [update(with_starts(make_batch(4, 6)).roll(step, 1)).to_dict() for step in range(3)]
    assert not compile or [graph.calls for graph in update._traced.traced.graphs] == [2]
    return results, [x.detach() for x in loss.parameters()]


def hooked():
    module = core(LSTMModule)
    module.register_forward_hook(lambda _, inputs, td: td.set("hidden", -td["hidden"]))
    return module


MODULES = {"held": lambda: Holder(core(LSTMModule)), "subclass": lambda: core(Doubled), "hooked": hooked}


@slow
@pytest.mark.parametrize("module", MODULES)
def test_a_module_is_found_wherever_it_is_called_and_so_is_its_target(module):
    assert_close(train(MODULES[module], "replay"), train(MODULES[module], False))


@slow
@pytest.mark.parametrize(
    ("options", "tolerance"), [({"micro_batches": 2}, 1e-5), ({"autocast": torch.bfloat16}, 0.05)], ids=str
)
def test_the_options_of_an_update(options, tolerance):
    found, expected = (train(partial(core, GRUModule), compile, **options) for compile in ("replay", False))
    assert_close(found, expected, atol=tolerance, rtol=tolerance)


@slow
@pytest.mark.parametrize("case", ["core.sac_lstm", "real_networks.ppo_gru"])
def test_a_traced_update_with_masks_equals_the_eager_one(case):
    assert_as_eager(case, "replay")


@slow
def test_inductor_compiles_around_the_operator():
    assert assert_as_torchrl(core(GRUModule), compile=True).graphs[0].captured


@KINDS
@pytest.mark.parametrize("shape", [(), (3,)])
def test_an_acting_policy_carries_its_state(kind, shape, monkeypatch):
    monkeypatch.setattr("rlloss.compiler.inductor.compile_graph", lambda graph, layouts: lambda *x: graph(*x))
    monkeypatch.setattr("rlloss.compiler.inductor.can_compile", lambda device: True)
    module = core(kind, num_layers=2)
    policy = TensorDictSequential(module, DeterministicActor(nn.Linear(WIDTH, ACT), action_spec(), in_keys=["hidden"]))
    compiled = CompiledPolicy(policy)
    for step in sequences(module, (4, *shape), restarts=0.5):
        with torch.no_grad():
            assert_close(compiled(step.clone()).to_dict(), policy(step.clone()).to_dict())
    assert [graph.calls for graph in compiled._traced.graphs] == [3]


class OwnLayers(nn.GRU):
    pass


class OwnMethod(GRUModule):
    def _gru(self, *args, **kwargs):
        return super()._gru(*args, **kwargs)


def with_inner_hook():
    module = core(LSTMModule)
    module.lstm.register_forward_pre_hook(lambda *_: None)
    return module


REFUSED = {
    "class OwnLayers": lambda: GRUModule(
        gru=OwnLayers(OBS, WIDTH, batch_first=True), in_key="observation", out_key="hidden"
    ),
    "_gru of its own": lambda: core(OwnMethod),
    "hook on its .lstm": with_inner_hook,
    "dropout and python_based": lambda: core(GRUModule, num_layers=2, dropout=0.1, python_based=True),
    "'triton'": lambda: core(GRUModule, recurrent_backend="triton"),
}


def record_only(function, module):
    Traced(lambda _: {}, function, lambda: [module], Options("a test", compile=False))(sequences(module))


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_differ_is_refused_by_name_and_torchrl_is_left_as_it_was(cause):
    if "triton" in cause:
        pytest.importorskip("triton")
    before, module = [dict(vars(kind)) for kind in (GRUModule, LSTMModule)], REFUSED[cause]()
    with pytest.raises(rlloss.TraceError, match=f"Module with .*{cause}"):
        record_only(partial(entries_and_gradients, module), module)
    assert [vars(kind)["forward"] for kind in (GRUModule, LSTMModule)] == [each["forward"] for each in before]


def test_vmap_is_refused():
    module = core(GRUModule, python_based=True)
    with pytest.raises(rlloss.TraceError, match=r"GRUModule under torch\.vmap"), set_recurrent_mode(True):
        record_only(torch.vmap(module), module)


@slow
@set_recurrent_mode(True)
def test_a_second_derivative_is_refused():
    module = core(GRUModule)
    with pytest.raises(rlloss.TraceError, match="second derivative"):
        record_only(
            lambda td: torch.autograd.grad(module(td)["hidden"].sum(), module.gru.weight_hh_l0, create_graph=True),
            module,
        )


def test_blocks_may_overlap_and_a_thread_that_does_not_record_gets_torchrls_code():
    original, module, calls = GRUModule.forward, core(GRUModule), []
    module.gru.register_forward_pre_hook(lambda *_: calls.append(True))
    first, second = fixed_shapes(), fixed_shapes()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    is_patched = GRUModule.forward is not original
    entries_and_gradients(module, sequences(module))
    second.__exit__(None, None, None)
    assert is_patched and len(calls) == 1 and GRUModule.forward is original
