"""Run users' keyed modules without TensorDict's dispatch, which costs more than a small network does.

Only TensorDict's own forward methods are short-cut, and only where no hook or option could tell the difference.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import DistributionalQValueActor, GRUModule, LSTMModule, QValueActor, set_recurrent_mode

from rlloss._torch import own_modules, tracing, unobserved, version_of
from rlloss.plumbing.entries import fetch, put, scratch
from rlloss.plumbing.freezing import Frozen, keeping_statistics, while_frozen
from rlloss.plumbing.keys import Key, MissingKeyError, missing_key, under_next
from rlloss.plumbing.mlps import run_perceptrons
from rlloss.plumbing.protocols import KeyedModule
from rlloss.plumbing.substitution import original
from rlloss.plumbing.torchrl_internals import declared_in_keys, is_plain_module, is_plain_sequence, networks_of

# The networks that have run, with their inputs and outputs: a trunk that two heads share runs once.
Memo: TypeAlias = list[tuple[nn.Module, list[Any], Any]]
#: In a batch of next observations, the rows that came before them.
EARLIER = "rlloss_earlier"

# The networks that changed no input in place, each with the training modes in which that was seen.
_harmless: WeakKeyDictionary[nn.Module, set[bool]] = WeakKeyDictionary()


def split_actor(actor: Any) -> tuple[list[Any], Any] | None:
    """The networks of an ordinary ``ProbabilisticActor`` and its last module, or ``None`` for any other actor."""
    kind, usual = type(actor), ProbabilisticTensorDictSequential
    if not (
        isinstance(actor, usual)
        and kind.get_dist is usual.get_dist
        and kind.get_dist_params is usual.get_dist_params
        and kind.build_dist_from_params is usual.build_dist_from_params
        and not actor.return_composite
        and is_plain_sequence(actor)
    ):
        return None
    *networks, head = actor._module_iter()
    return networks, head


def without_choice(network: Any) -> Any:
    """The submodule of a plain ``QValueActor`` that gives its values or logits, or any other network as it is."""
    is_actor = type(network) in (QValueActor, DistributionalQValueActor)
    if not (is_actor and unobserved(network) and is_plain_sequence(network)):
        return network
    values, *_, choice = network._module_iter()
    # The distributional choice waits for the device. Its mask is followed by the estimator, under the usual name.
    unread = (None,) if type(network) is QValueActor else (None, "action_mask")
    return values if unobserved(choice) and choice.action_mask_key in unread else network


def _can_watch(network: Any) -> bool:
    return isinstance(network, nn.Module) and not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled())


def _copies_inputs(network: Any) -> bool:
    # A recording must not depend on what earlier calls have shown, and a compiler drops needless copies.
    return not _can_watch(network) or tracing() or network.training not in _harmless.get(original(network), ())


def _note_changes(network: Any, copies: Iterable[Any]) -> None:
    if _can_watch(network) and not any(map(version_of, copies)):
        _harmless.setdefault(original(network), set()).add(network.training)


def run_network(network: Any, inputs: list[Tensor], keys: Sequence[Key] = ()) -> Any:
    """``network(*inputs)``, on copies unless it has been seen to leave its inputs alone."""
    if not _copies_inputs(network):
        return _explaining_dtypes(network, inputs, keys)
    copies = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
    outputs = _explaining_dtypes(network, copies, keys)
    _note_changes(network, [x for x in copies if isinstance(x, Tensor)])
    return outputs


def _explaining_dtypes(network: Any, inputs: list[Tensor], keys: Sequence[Key]) -> Any:
    if torch.compiler.is_compiling():
        return network(*inputs)
    try:
        return network(*inputs)
    except RuntimeError as error:
        _check_dtypes(network, dict(zip(keys, inputs, strict=False)), error)
        raise


def _check_dtypes(network: nn.Module, inputs: Mapping[Key, Any], error: Exception) -> None:
    dtype = next((p.dtype for p in network.parameters()), None) if isinstance(network, nn.Module) else None
    for key, x in inputs.items() if "type" in str(error) else ():
        if isinstance(x, Tensor) and x.is_floating_point() and dtype not in (None, x.dtype):
            raise TypeError(
                f"{key!r} holds {x.dtype}, and the network that reads it has {dtype} weights. Cast the entry, for "
                "example with TorchRL's DoubleToFloat transform, or cast the network."
            ) from error


def _recall(module: Any, inputs: list[Tensor], memo: Memo | None) -> Any:
    for seen, seen_inputs, outputs in memo or ():
        if seen is module and all(a is b for a, b in zip(inputs, seen_inputs, strict=True)):
            return outputs
    return None


def _run(module: Any, inputs: list[Tensor], memo: Memo | None) -> Any:
    if (outputs := _recall(module, inputs, memo)) is not None:
        return outputs
    outputs = run_network(module.module, inputs, module.in_keys)
    if memo is not None:
        memo.append((module, inputs, outputs))
    return outputs


def memory_keys(network: Any) -> list[Key]:
    """The entries that a recurrent network carries from one step to the next."""
    written = getattr(network, "out_keys", ())
    return [key for key in getattr(network, "in_keys", ()) if under_next(key) in written]


def recurrent(module: nn.Module) -> list[nn.Module]:
    """The innermost networks below ``module`` that read ``is_init``."""
    children = [*own_modules(module).values(), *networks_of(module)]
    below = [x for child in children if child is not None for x in recurrent(child)]
    return below or ([module] if "is_init" in declared_in_keys(module) else [])


def resume_memory(network: Any, td: TensorDictBase) -> None:
    """Give a recurrent network the state after each row's ``EARLIER`` one, where ``td`` has none stored."""
    if (earlier := fetch(td, EARLIER)) is None:
        return
    if missing := [key for key in memory_keys(network) if fetch(td, key) is None]:
        with set_recurrent_mode(False), keeping_statistics(network):
            result = call(network, scratch(earlier))
        for key in missing:
            put(td, key, fetch(result, under_next(key)))


def _write(module: Any, td: TensorDictBase, outputs: Any) -> TensorDictBase:
    keys = module.out_keys
    if isinstance(outputs, dict | TensorDictBase) and all(key in outputs for key in keys):
        outputs = tuple(outputs[key] for key in keys)
    elif not isinstance(outputs, tuple):
        outputs = () if outputs is None else (outputs,)
    if len(outputs) != len(keys):
        raise ValueError(f"A network returned {len(outputs)} results for its out_keys {keys}.")
    for key, output in zip(keys, outputs, strict=True):
        if key != "_":
            put(td, key, output)
    return td


def _call_frozen(view: Frozen, td: TensorDictBase) -> TensorDictBase:
    network: Any = view.module
    members = network._side_by_side() if hasattr(type(network), "_side_by_side") else [network]
    if view.parameters_too and (x := run_perceptrons(members, td, frozen=True)) is not None:
        return _write(network, td, x)
    return while_frozen(view, lambda module: call(module, td))


def _call_recurrent(module: Any, td: TensorDictBase, memo: Memo) -> TensorDictBase:
    inputs = [fetch(td, key) for key in module.in_keys]
    if (outputs := _recall(module, inputs, memo)) is None:
        result = explaining_missing_keys(module, module, scratch(td))
        memo.append((module, inputs, outputs := tuple(fetch(result, key) for key in module.out_keys)))
    return _write(module, td, outputs)


def call(module: Any, td: TensorDictBase, memo: Memo | None = None) -> TensorDictBase:
    """``module(td)``, which may write into ``td``."""
    if isinstance(module, Frozen):
        return _call_frozen(module, td)
    if isinstance(td, TensorDictBase):
        resume_memory(module, td)
    if isinstance(module, TensorDictModule) and isinstance(td, TensorDictBase) and unobserved(module):
        if is_plain_module(module):
            inputs = [fetch(td, key) for key in module.in_keys]
            if all(isinstance(x, Tensor) for x in inputs):
                return _write(module, td, _run(module, inputs, memo))
        elif type(module).forward is TensorDictSequential.forward and is_plain_sequence(module):
            for step in module._module_iter():
                td = call(step, td, memo)
            return td
    if memo is not None and type(module) in (LSTMModule, GRUModule) and unobserved(module):
        return _call_recurrent(module, td, memo)
    return explaining_missing_keys(module, module, td)


def explaining_missing_keys(fn: Callable[[TensorDictBase], Any], module: Any, td: TensorDictBase) -> Any:
    """``fn(td)``, with the care of :func:`run_network`. Some ``in_keys`` are optional, so only a failure names one."""
    keys = list(getattr(module, "in_keys", ())) if isinstance(td, TensorDictBase) else []
    originals = {key: x for key in keys if isinstance(x := fetch(td, key), Tensor)} if _copies_inputs(module) else {}
    copies = {key: x.clone() for key, x in originals.items()}
    for key, x in copies.items():
        put(td, key, x)
    result = fn(td) if torch.compiler.is_compiling() else _explained(fn, module, td, keys)
    if copies:
        _note_changes(module, copies.values())
    for key, x in copies.items():
        if fetch(td, key) is x:
            put(td, key, originals[key])
    return result


def _explained(fn: Callable[[TensorDictBase], Any], module: Any, td: TensorDictBase, keys: list[Key]) -> Any:
    try:
        return fn(td)
    except MissingKeyError:
        raise
    except Exception as error:
        for key in keys:
            if fetch(td, key) is None and key not in memory_keys(module):
                raise missing_input(key, td, module) from error
        if isinstance(error, RuntimeError):
            _check_dtypes(module, {key: fetch(td, key) for key in keys}, error)
        raise


def read_inputs(module: Any, td: TensorDictBase, keys: Sequence[Key]) -> list[Tensor]:
    """The entries at ``keys``, which ``module`` needs."""
    inputs = [fetch(td, key) for key in keys]
    for key, x in zip(keys, inputs, strict=True):
        if x is None:
            raise missing_input(key, td, module)
    return inputs


def missing_input(key: Key, td: TensorDictBase, module: Any) -> MissingKeyError:
    advice = f"{type(module).__name__} reads it: change that network's in_keys (set_keys renames only a loss's keys)."
    return missing_key(key, td, advice)


def check_keyed(name: str, module: Any) -> KeyedModule:
    """Refuse a bare network where one that reads a TensorDict is needed."""
    if not isinstance(module, nn.Module) or not (hasattr(module, "in_keys") or hasattr(module, "get_dist")):
        raise TypeError(
            f"{name} must be a module that reads a TensorDict, not a {type(module).__name__}. "
            "Wrap a network in TensorDictModule or ValueOperator, and join several critics with rlloss.Ensemble."
        )
    return cast(KeyedModule, module)


def output(module: Any, td: TensorDictBase, key: Key, role: str) -> Tensor:
    """What ``module`` wrote at ``key``. An entry that it did not write is stale data, so it is refused."""
    out_keys: Any = (module.module if isinstance(module, Frozen) else module).out_keys
    if key not in out_keys:
        raise MissingKeyError(
            f"The network writes {list(out_keys)}, not {key!r}. Name its output with set_keys({role}=...)."
        )
    return fetch(td, key)
