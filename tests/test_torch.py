"""Private parts of torch, tensordict and TorchRL are read in few places, and each read still means what it did."""

import ast
import warnings
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.objectives import DDPGLoss

import rlloss
from rlloss import _torch as internals
from rlloss.plumbing import calls, entries, torchrl_internals
from tests.support import critic, deterministic_actor, gaussian_actor, make_batch

PACKAGE = Path(rlloss.__file__).parent
EXEMPT = {"_torch.py", "plumbing", "compiler", "testing", "kernels"}


def foreign_reads(sources):
    """The private names that ``sources`` read or import and never define."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom) and "rlloss" not in node.module):
        used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return {name for name in used - own if name.startswith("_") and not name.endswith("__")}


def test_only_the_lowest_layers_read_private_parts():
    sources = [path.read_text() for path in PACKAGE.rglob("*.py") if not EXEMPT & set(path.relative_to(PACKAGE).parts)]
    plumbing = "".join(path.read_text() for path in (*PACKAGE.glob("plumbing/*.py"), *PACKAGE.glob("compiler/*.py")))
    found = foreign_reads(sources)
    assert {name for name in found if f"def {name}(" not in plumbing and f"self.{name}:" not in plumbing} == set()
    assert foreign_reads(["from torch._C import x\nlayer._buffers"]) == {"_C", "_buffers"}


def test_transforms_and_modes_are_noticed():
    assert not internals.under_transform() and not internals.under_dispatch_mode()
    assert torch.vmap(lambda x: x + internals.under_transform())(torch.zeros(1)) == 1
    with forward_ad.dual_level():
        assert internals.under_transform()
    with FlopCounterMode(display=False):
        assert internals.under_dispatch_mode()


def test_a_version_counts_changes_in_place():
    before = internals.version_of(x := torch.zeros(1))
    assert internals.version_of(x.add_(1)) == before + 1


def test_only_vmap_hides_a_tensors_values():
    seen = []
    for transform in (torch.vmap, torch.func.grad):
        transform(lambda x: seen.append(internals.under_vmap()) or x.sum())(torch.ones(2))
    assert seen == [True, False] and not internals.under_vmap()


def test_a_modules_dictionaries_are_the_live_ones():
    norm = nn.BatchNorm1d(1)
    internals.own_parameters(norm)["weight"], internals.own_buffers(norm)["running_var"] = None, None
    internals.own_modules(norm)["child"] = nn.Tanh()
    assert norm.weight is None and norm.running_var is None and isinstance(norm.child, nn.Tanh)


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("hook", [*HOOKS, "module_forward_hook", "module_forward_pre_hook"])
def test_every_hook_is_noticed(hook):
    layer = nn.Linear(1, 1)
    with getattr(layer if hook in HOOKS else nn.modules.module, f"register_{hook}")(print):
        assert not internals.unobserved(layer)
    assert internals.unobserved(layer)
    layer.compile(backend="eager")
    assert not internals.unobserved(layer)


def test_the_padding_of_a_convolution():
    assert internals.padding_of(nn.Conv2d(1, 1, (3, 4), padding="same")) == [1, 2, 1, 1]


def test_an_unchecked_distribution_has_its_shapes():
    dist = internals.UncheckedDistribution(torch.Size([2]), torch.Size([3]))
    assert (dist.batch_shape, dist.event_shape) == ((2,), (3,))


def test_entries_are_those_that_tensordict_sees():
    td = entries.new_batch({"a": torch.ones(2)}, torch.Size([2]))
    entries.put(td, "b", torch.zeros(2))
    entries.discard(td, "a")
    assert list(td.keys()) == ["b"] and entries.fetch(td, "b") is td["b"]
    assert entries.dim_names(td) == [] and entries.dim_names(entries.scratch(td.refine_names("time"))) == ["time"]
    with pytest.raises(RuntimeError, match="lock"):
        entries.put(td.lock_(), "c", torch.zeros(2))


class Signed(nn.Module):
    def forward(self, x, sign=1):
        return sign * x

    def double(self, x):
        return 2 * x


KEYED = {
    "plain": lambda: TensorDictModule(Signed(), ["x"], ["y"]),
    "keywords": lambda: TensorDictModule(Signed(), {"sign": "x", "x": "s"}, ["y"], out_to_in_map=True),
    "method": lambda: TensorDictModule(Signed(), ["x"], ["y"], method="double"),
    "method_kwargs": lambda: TensorDictModule(Signed(), ["x"], ["y"], method_kwargs={"sign": -1}),
    "get_kwargs": lambda: TensorDictModule(Signed(), ["x"], ["y"], get_kwargs={"as_list": False}),
    "not in place": lambda: TensorDictModule(Signed(), ["x"], ["y"], inplace=False),
    "sequence": lambda: TensorDictSequential(KEYED["plain"](), TensorDictModule(Signed(), ["y"], ["z"])),
    "selecting": lambda: TensorDictSequential(*KEYED["sequence"](), selected_out_keys=["z"]),
}


@pytest.mark.parametrize("kind", KEYED)
def test_the_short_cut_gives_what_a_call_gives(kind):
    module, td = KEYED[kind](), TensorDict(x=torch.tensor(3.0), s=torch.tensor(-2.0))
    assert_close(calls.call(module, td.clone()).to_dict(), module(td.clone()).to_dict())


def test_an_actor_splits_into_its_networks_and_its_head():
    actor = gaussian_actor()
    assert calls.split_actor(actor) == ([actor[0]], actor[1])


def test_the_targets_of_torchrls_loss_are_found_and_its_reminder_is_silenced():
    loss = DDPGLoss(deterministic_actor(), critic())
    assert torchrl_internals.is_loss_module(loss) and not torchrl_internals.is_loss_module(critic())
    pairs = torchrl_internals.target_pairs(loss)
    assert {source for _, source in pairs} >= set(loss.value_network_params.values(True, True))
    torchrl_internals.silence_target_reminder(loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss(make_batch())
    assert not any("updater" in str(warning.message) for warning in caught)


def test_the_write_position_wraps():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    for _ in range(2):
        buffer.extend(TensorDict(x=torch.zeros(3), batch_size=[3]))
    assert torchrl_internals.write_position(buffer) == 2
