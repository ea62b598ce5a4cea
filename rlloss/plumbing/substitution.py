"""Three ways to run a module with other tensors in place of its own."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictParams, TensorDictSequential
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torchrl.modules import MLP, ValueOperator

from rlloss._torch import unobserved

StandIns: TypeAlias = dict[Tensor, Tensor]

#: In an autograd node's metadata: the positions of the edges that carry no gradient.
CUT_EDGES = "rlloss_cut_edges"
_TORCHRL_LAYERS = (MLP, ValueOperator, TensorDictModule, TensorDictSequential, NormalParamExtractor)


def _reads_only_its_slots(kind: type) -> bool:
    known = kind.__module__.startswith(("torch.nn.modules.", "rlloss.")) or kind in _TORCHRL_LAYERS
    return known and not issubclass(kind, nn.RNNBase)


def can_twin(modules: list[nn.Module]) -> bool:
    """Whether all these modules are known to reach their tensors through their own attributes alone."""
    return all(_reads_only_its_slots(type(module)) and unobserved(module) for module in modules)


def original(module: nn.Module) -> nn.Module:
    """The module that ``module`` is a twin of, or itself."""
    return vars(module).get("_twin_of", module)


def twin(modules: list[nn.Module], stand_ins: StandIns, **attributes: Any) -> Any:
    """A shallow copy of the first module that holds the stand-ins. It costs nothing for each operator."""
    twins = {module: object.__new__(type(module)) for module in modules}
    for module, copy in twins.items():
        state = vars(copy)
        state.update(vars(module), _twin_of=original(module), **attributes)
        for slots, others in (("_parameters", stand_ins), ("_buffers", stand_ins), ("_modules", twins)):
            if state[slots]:
                state[slots] = {name: others.get(x, x) for name, x in state[slots].items()}
    return twins[modules[0]]


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


class Substitution(TorchFunctionMode):
    """Passes the stand-ins to each of this thread's operators, however a module finds its tensors."""

    def __init__(self, modules: list[nn.Module], stand_ins: StandIns) -> None:
        super().__init__()
        self.stand_ins, self.results = stand_ins, list[Any]()
        self._buffers = [(module._buffers, dict(module._buffers)) for module in modules if module._buffers]
        self._hooks, self._first_node = _saving_hooks(), torch._C._autograd._get_sequence_nr()
        self._keeps_results = torch.is_grad_enabled()
        self._made: set[int] = set()

    def _replace(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)([self._replace(item) for item in x])
        if not isinstance(x, Tensor):
            return x
        if torch.compiler.is_compiling():
            return self.stand_ins.get(x, x)
        if _functorch.is_batchedtensor(x):
            inner = _functorch.get_unwrapped(x)
            if (other := self._replace(inner)) is inner:
                return x
            return _functorch._add_batch_dim(other, _functorch.maybe_get_bdim(x), _functorch.maybe_get_level(x))
        other = self.stand_ins.get(x, x)
        if other is not x and x.requires_grad and _saving_hooks() != self._hooks:
            # Activation checkpointing repeats this call outside the block, and wants the same tensors saved.
            other = other.detach().requires_grad_()
            vars(other)[CUT_EDGES] = True
        return other

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced = self._replace(tuple(args))
        out = func(*replaced, **{name: self._replace(x) for name, x in (kwargs or {}).items()})
        if isinstance(out, Tensor) and not torch.compiler.is_compiling():
            self._made.add(id(out))
            if self._keeps_results:
                self.results.append(out)
        return out

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        for slots, before in self._buffers:  # A module may assign a new statistic instead of changing it in place.
            slots.update({name: x for name, x in before.items() if id(slots.get(name)) in self._made - {id(x)}})
        with torch._C.DisableTorchFunction():
            self._cut_edges()
        self.results.clear()

    def _cut_edges(self) -> None:
        """A custom autograd function gets its arguments unseen, so its node still leads to the originals."""
        pending = [x.grad_fn for x in self.results if x.grad_fn is not None]
        seen = set(pending)
        while pending:
            node, cut = pending.pop(), set()
            if node._sequence_nr() < self._first_node:
                continue
            if node.name() == "CheckpointFunctionBackward":  # It runs its function again in the backward pass.
                node.run_function = partial(_run_substituted, node.run_function, self.stand_ins)
            for position, (following, _) in enumerate(node.next_functions):
                if getattr(following, "variable", None) in self.stand_ins:
                    cut.add(position)
                elif following is not None and following not in seen:
                    seen.add(following)
                    pending.append(following)
            if cut:
                node.metadata[CUT_EDGES] = cut | node.metadata.get(CUT_EDGES, set())
                node.register_hook(
                    lambda grads, _, cut=cut: tuple(None if i in cut else g for i, g in enumerate(grads))
                )


def _run_substituted(function: Any, stand_ins: StandIns, *args: Any) -> Any:
    with Substitution([], stand_ins):
        return function(*args)


def _holds(x: Any, tensors: set[int]) -> bool:
    if isinstance(x, list | tuple | dict | TensorDictBase):
        return any(_holds(item, tensors) for item in (x if isinstance(x, list | tuple) else x.values()))
    return id(x) in tensors


@torch.compiler.assume_constant_result
def _hidden_weights(address: int) -> str:
    """The class of a submodule that also keeps parameters outside its slots, or an empty string."""
    module = ctypes.cast(address, ctypes.py_object).value  # In torch 2.11, only constants can be passed here.
    parameters = {id(p) for p in module.parameters() if p.requires_grad}
    for owner in module.modules():
        others = [x for name, x in vars(owner).items() if name not in ("_parameters", "_slots", "_modules")]
        if not isinstance(owner, nn.RNNBase) and _holds(others, parameters):
            return "MultiAgentMLP" if isinstance(owner, TensorDictParams) else type(owner).__name__
    return ""


class Swap:
    """Writes the stand-ins into the modules, for ``torch.compile``, which only traces that, and for TorchScript."""

    def __init__(self, modules: Sequence[Any], stand_ins: StandIns) -> None:
        if torch.compiler.is_compiling() and (kind := _hidden_weights(id(modules[0]))):
            raise TypeError(
                f"torch.compile cannot freeze a network that keeps its weights as {kind} does. Use "
                "rlloss.Update(loss, optimizer, compile=True) instead."
            )
        slots = [each for module in modules for each in (module._parameters, module._buffers)]
        self._entries = [(each, name, x) for each in slots for name, x in each.items() if x in stand_ins]
        self.stand_ins = stand_ins

    def __enter__(self) -> None:
        for slots, name, x in self._entries:
            slots[name] = self.stand_ins[x]

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        for slots, name, x in self._entries:
            slots[name] = x


@contextmanager
def in_eval_mode(modules: list[nn.Module], stand_ins: StandIns) -> Iterator[Any]:
    """The first module in evaluation mode: a twin, or under ``torch.compile`` the module itself for a while."""
    if torch.compiler.is_compiling():
        modes = [module.training for module in modules]
        yield modules[0].eval()
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
    elif any("forward" in vars(module) for module in modules):
        raise TypeError(
            "A compiled or patched layer inside a network keeps its own mode. Compile the whole update instead."
        )
    else:
        yield twin(modules, stand_ins, training=False)


@contextmanager
def in_modes(modules: list[nn.Module], modes: list[bool], stand_ins: StandIns) -> Iterator[Any]:
    """The same with a mode for each module, and with the stand-ins under ``torch.compile`` too."""
    if torch.compiler.is_compiling():
        before = [module.training for module in modules]
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        with Swap(modules, stand_ins):
            yield modules[0]
        for module, mode in zip(modules, before, strict=True):
            module.training = mode
        return
    with in_eval_mode(modules, stand_ins) as root:
        twins: dict[Any, Any] = {modules[0]: root}
        for module, mode in zip(modules, modes, strict=True):  # Each comes after the one that holds it.
            vars(twins[module])["training"] = mode
            twins |= zip(module._modules.values(), twins[module]._modules.values(), strict=True)
        yield root
