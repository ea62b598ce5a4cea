"""Run users' keyed modules without TensorDict's dispatch, which costs more than a small network does.

Only the stock forward methods are short-cut, and only where no hook or option could tell the difference.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictModule, TensorDictSequential
from tensordict.utils import is_non_tensor
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rlloss.modules.freezing import Frozen
from rlloss.modules.keys import Key, MissingKeyError, missing_key, under_next

# The networks that have run, with their inputs and outputs: a trunk that two heads share runs once.
Memo: TypeAlias = list[tuple[nn.Module, list[Any], Any]]


def map_leaves(
    fn: Callable[[Key, Tensor], Tensor] | None, td: TensorDictBase, path: tuple[str, ...] = ()
) -> TensorDict:
    """A plain, unlocked TensorDict with ``fn(key, tensor)`` for each tensor of ``td``, or with the same tensors."""
    entries = dict(td._tensordict) if type(td) is TensorDict else dict(td.items())
    for name, entry in list(entries.items()):
        if isinstance(entry, Tensor):
            if fn is not None:
                entries[name] = fn((*path, name) if path else name, entry)
        elif type(entry) is TensorDict or (is_tensor_collection(entry) and not is_non_tensor(entry)):
            entries[name] = map_leaves(fn, entry, (*path, name))
    return TensorDict._new_unsafe(entries, td.batch_size, td.device, names=td._maybe_names(), nested=False)


def scratch(td: TensorDictBase, entries: Mapping[Key, Any] | None = None) -> TensorDict:
    """A copy of ``td`` that shares its tensors and may be written to, with ``entries`` set."""
    copy = map_leaves(None, td)
    for key, value in (entries or {}).items():
        put(copy, key, value)
    return copy


def put(td: TensorDictBase, key: Key, value: Any) -> None:
    if type(td) is TensorDict and isinstance(key, str) and isinstance(value, Tensor) and not td._is_locked:
        td._tensordict[key] = value
    else:
        td.set(key, value)


def fetch(td: TensorDictBase, key: Key) -> Any:
    """The entry at ``key``, or ``None``."""
    entry = td
    for name in (key,) if isinstance(key, str) else key:
        if type(entry) is not TensorDict or not isinstance(name, str):
            return None if entry is None or isinstance(entry, Tensor) else td.get(key, None)
        entry = entry._tensordict.get(name)
    return entry


def unobserved(module: nn.Module) -> bool:
    """Whether calling ``module`` does nothing but run its class's ``forward``."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def _is_plain_module(module: Any) -> bool:
    kind = type(module)
    return (
        kind.forward is TensorDictModule.forward
        and kind._call_module is TensorDictModule._call_module
        and module.inplace is True
        and module._kwargs is None
        and module.method is None
        and not (module.method_kwargs or module._get_kwargs)
    )


def is_plain_sequence(module: Any) -> bool:
    return not (module.partial_tolerant or module._select_before_return) and module.inplace in (None, True)


def _run(module: Any, inputs: list[Tensor], memo: Memo | None) -> Any:
    for seen, seen_inputs, outputs in memo or ():
        if seen is module and all(a is b for a, b in zip(inputs, seen_inputs, strict=True)):
            return outputs
    outputs = module.module(*inputs)
    if memo is not None:
        memo.append((module, inputs, outputs))
    return outputs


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


def call(module: Any, td: TensorDictBase, memo: Memo | None = None) -> TensorDictBase:
    """``module(td)``, which may write into ``td``."""
    if isinstance(module, Frozen):
        with module:
            return call(module.module, td)
    if isinstance(module, TensorDictModule) and isinstance(td, TensorDictBase) and unobserved(module):
        if _is_plain_module(module):
            inputs = [fetch(td, key) for key in module.in_keys]
            if all(isinstance(x, Tensor) for x in inputs):
                return _write(module, td, _run(module, inputs, memo))
        elif type(module).forward is TensorDictSequential.forward and is_plain_sequence(module):
            for step in module._module_iter():
                td = call(step, td, memo)
            return td
    return explaining_missing_keys(module, module, td)


def explaining_missing_keys(fn: Callable[[TensorDictBase], Any], module: Any, td: TensorDictBase) -> Any:
    """``fn(td)``. Some ``in_keys`` are optional, such as a recurrent state, so only a failure proves one missing."""
    if torch.compiler.is_compiling():
        return fn(td)
    try:
        return fn(td)
    except MissingKeyError:
        raise
    except Exception as error:
        for key in getattr(module, "in_keys", ()) if isinstance(td, TensorDictBase) else ():
            if fetch(td, key) is None and under_next(key) not in getattr(module, "out_keys", ()):
                raise missing_input(key, td, module) from error
        raise


def missing_input(key: Key, td: TensorDictBase, module: Any) -> MissingKeyError:
    advice = f"{type(module).__name__} reads it: change that network's in_keys (set_keys renames only a loss's keys)."
    return missing_key(key, td, advice)


def check_keyed(name: str, module: Any) -> None:
    """Refuse a bare network where one that reads a TensorDict is needed."""
    if not isinstance(module, nn.Module) or not (hasattr(module, "in_keys") or hasattr(module, "get_dist")):
        raise TypeError(
            f"{name} must be a module that reads a TensorDict, not a {type(module).__name__}. "
            "Wrap a network in TensorDictModule or ValueOperator, and join several critics with rlloss.Ensemble."
        )


def output(module: Any, td: TensorDictBase, key: Key, role: str) -> Tensor:
    """What ``module`` wrote at ``key``. An entry that it did not write is stale data, so it is refused."""
    out_keys: Any = (module.module if isinstance(module, Frozen) else module).out_keys
    if key not in out_keys:
        raise MissingKeyError(
            f"The network writes {list(out_keys)}, not {key!r}. Name its output with set_keys({role}=...)."
        )
    return fetch(td, key)
