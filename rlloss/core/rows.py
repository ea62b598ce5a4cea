"""One call's view of a batch. The rules for masks, shapes and dtypes live here, for every estimator and loss."""

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from rlloss.functional.shapes import as_dtype, as_flag, pad_right, widen
from rlloss.functional.statistics import both
from rlloss.networks.scoring import map_tensors
from rlloss.plumbing.calls import Memo, call, output
from rlloss.plumbing.devices import accelerator_of, capturing
from rlloss.plumbing.entries import MASK_KEYS, dim_names, fetch, map_leaves, mask_keys_for, put, scratch
from rlloss.plumbing.freezing import Frozen, frozen_now
from rlloss.plumbing.keys import Key, MissingKeyError, as_path, missing_key

T = TypeVar("T")

_ITSELF = object()


def shape_error(key: Key, found: Any, expected: str) -> ValueError:
    return ValueError(
        f"{key!r} has shape {list(found)}, and {expected} was expected. "
        "Reshape it, correct the batch's batch_size, or name another entry with set_keys."
    )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple):
        return isinstance(b, tuple) and len(a) == len(b) and all(_same(x, y) for x, y in zip(a, b, strict=True))
    if isinstance(a, MethodType):
        return isinstance(b, MethodType) and a.__self__ is b.__self__ and a.__func__ is b.__func__
    if isinstance(a, Frozen):
        return isinstance(b, Frozen) and a.module is b.module
    return type(a) is type(b) and a == b if isinstance(a, (str, int, float)) else a is b


class Rows:
    """A batch with time as its last dimension, a valid row in place of each masked one, and shared results.

    Attributes:
        batch: A plain copy of the batch, in which every masked row repeats a valid one.
        mask: Which rows count, ``[*batch]``, or ``None`` if all do.
        agent_mask: Which agents count in each row, ``[*batch, *agents]``, if the batch's mask says so.
    """

    #: The entries that the recurrent networks which read this batch carry from step to step.
    memory: Sequence[Key] = ()

    def __init__(self, td: TensorDictBase, *, mask: Tensor | None = None, mask_key: Key | None = "auto") -> None:
        if not is_tensor_collection(td):
            raise TypeError(f"The batch must be a TensorDict, not a {type(td).__name__}.")
        self.batch = scratch(td)
        self.shape = self.batch.batch_size
        self._accelerator = accelerator_of(self.batch)
        derived = mask is not None
        if mask is not None:
            mask = self._flags("mask", mask)
        for key in mask_keys_for(mask_key):
            if (stored := self.get(key) if mask_key == "auto" else self[key]) is not None:
                mask = both(mask, self._flags(key, stored))
        agent_mask = None
        if mask is not None and mask.ndim > len(self.shape):
            agent_mask, mask = mask, mask.flatten(len(self.shape)).any(-1)
            self.batch = _mend_agents(self.batch, agent_mask)
        if mask is not None and mask.numel():
            self.batch = _fill_masked(self.batch, mask, MASK_KEYS if mask_key in ("auto", None) else (mask_key,))

        names = dim_names(self.batch)
        self._time_dim = names.index("time") if "time" in names[:-1] else None
        if self._time_dim is not None:  # Recurrent modules take the last dimension for time, whatever its name.
            order = [dim for dim in range(len(self.shape)) if dim != self._time_dim] + [self._time_dim]
            self.batch = self.batch.permute(order)
            self.shape = self.batch.batch_size
            mask = None if mask is None else mask.permute(order)
            agent_mask = None if agent_mask is None else agent_mask.movedim(self._time_dim, len(order) - 1)
        self.mask, self.agent_mask = mask, agent_mask
        if (is_init := self.get("is_init")) is not None:
            # TorchRL's recurrent modules misread integers, and must not carry the padding into the rows that count.
            restarts = None if derived or mask is None or not self.shape else _resumptions(mask)
            is_init = as_flag(is_init)
            put(self.batch, "is_init", is_init if restarts is None else is_init | pad_right(restarts, is_init.ndim))
        self._grad_enabled = torch.is_grad_enabled()
        self._results: list[tuple[Any, Any, Any]] = []
        self._memo: Memo = []
        self.written: dict[Key, Tensor] = {}

    def _flags(self, key: Key, x: Tensor) -> Tensor:
        """A mask as ``[*batch]`` or ``[*batch, *agents]``."""
        if x.shape[: len(self.shape)] == self.shape:
            if x.numel() == self.shape.numel():
                return as_flag(x).reshape(self.shape)
            flags = as_flag(x.squeeze(-1))
            entries = [entry for entry in self.batch.values(True, True) if isinstance(entry, Tensor) and entry is not x]
            if any(entry.shape[: flags.ndim] == flags.shape and entry.ndim > flags.ndim for entry in entries):
                return flags
        raise shape_error(key, x.shape, f"one flag per row, {list(self.shape)}, or per agent")

    def mask_for(self, x: Tensor) -> Tensor | None:
        """The mask that fits ``x``: the agents' if ``x`` has agents, and otherwise the rows'."""
        agents = self.agent_mask
        return agents if agents is not None and x.shape[: agents.ndim] == agents.shape else self.mask

    def restore(self, x: Tensor) -> Tensor:
        """Put the time dimension of ``x`` back where the caller's batch has it."""
        return x if self._time_dim is None else x.movedim(len(self.shape) - 1, self._time_dim)

    def get(self, key: Key | None) -> Any:
        """The entry at ``key``, or ``None``."""
        entry = None if key is None else fetch(self.batch, key)
        if self._accelerator is None or not isinstance(entry, Tensor) or not entry.is_cpu:
            return entry
        # Collectors and buffers leave their marks on the CPU, and only those that are read need to follow the data.
        put(self.batch, key, entry := _moved(key, entry, self._accelerator))  # type: ignore[arg-type]
        return entry

    def __getitem__(self, key: Key) -> Any:
        entry = self.get(key)
        if entry is None:
            raise missing_key(key, self.batch)
        return entry

    def as_column(self, key: Key, x: Tensor, like: Tensor | None = None) -> Tensor:
        """``x``, which has one number per row or agent, as ``[*batch, *agents, 1]``.

        Given such a tensor ``like``, the result has its shape: a team's number is shared by the agents, and any other
        difference is an error.
        """
        if like is not None and x.shape == like.shape:
            return x
        ndim, found = len(self.shape), x.shape
        if found[:ndim] != self.shape:
            raise shape_error(key, found, f"a shape that starts with the batch's, {list(self.shape)},")
        if x.ndim == ndim or found[-1] != 1:
            x = x.unsqueeze(-1)
        if like is None or x.shape == like.shape:
            return x
        if x.shape[:-1] == like.shape[:-1] and like.ndim > ndim + 1:  # One number for all K entries of a target.
            return x.expand_as(like)
        if any(size != 1 for size in x.shape[ndim:]):
            raise shape_error(key, found, f"{list(like.shape)}, with or without the trailing 1,")
        return pad_right(x.reshape(self.shape), like.ndim).expand_as(like)

    def column(self, key: Key, like: Tensor | None = None) -> Tensor:
        """A stored number per row or agent, such as a reward, as ``[*batch, *agents, 1]``.

        Given such a tensor ``like``, the result has its shape and dtype, and a team's number is shared by the agents.
        """
        x = self.as_column(key, self[key], like)
        return widen(x) if like is None else as_dtype(x, widen(like).dtype)

    def columns_of(self, module: Any, result: TensorDictBase, key: Key, role: str) -> Tensor:
        """What a critic wrote into ``result``, as ``[*batch, *agents, N]`` in at least float32."""
        x, shape = output(module, result, key, role), result.batch_size
        if x.shape[: len(shape)] != shape:
            raise shape_error(key, x.shape, f"a shape that starts with the batch's, {list(shape)},")
        return widen(pad_right(x, len(shape) + 1))

    def value_of(self, module: Any, result: TensorDictBase, key: Key, vector: Tensor | None = None) -> Tensor:
        """What a value network wrote into ``result``, as ``[*batch, *agents, 1]`` in at least float32.

        It may instead have the shape of ``vector``, such as a reward with several entries.
        """
        x = self.columns_of(module, result, key, "value")
        if x.shape[-1] != 1 and (vector is None or vector.shape != x.shape):
            raise shape_error(key, x.shape, f"one value per row or agent, such as {[*x.shape[:-1], 1]},")
        return x

    def once(self, fn: Callable[..., T], *args: Any) -> T:
        """``fn(*args)``, computed on the first request and shared for the rest of this call.

        Tensors and modules among ``args`` are compared by identity. Who asks first does not matter: a request under
        ``no_grad`` gets a detached view of a result that keeps its graph, and one inside a ``with frozen(...)``
        block gets a result of its own.
        """
        function = fn.__func__ if isinstance(fn, MethodType) else fn
        # Without a reference to itself, this object and the graphs that it holds are freed as soon as the call ends.
        inputs = (fn.__self__ if isinstance(fn, MethodType) else None, *args)
        request = (tuple([_ITSELF if x is self else x for x in inputs]), frozen_now())
        for seen_function, seen, known in self._results:
            if seen_function is function and _same(seen, request):
                result = known
                break
        else:
            with torch.set_grad_enabled(self._grad_enabled):
                result = fn(*args)
            self._results.append((function, request, result))
        if self._grad_enabled and not torch.is_grad_enabled():
            return map_tensors(Tensor.detach, result)
        return result

    def write(self, key: Key, x: Tensor) -> None:
        """Have the call put ``x``, ``[*batch, ...]``, into the caller's batch, as it does ``td_error``."""
        self.written[key] = self.restore(x.detach() if x.requires_grad else x)

    def forget(self) -> None:
        # A closure that was passed to `once` may refer to this object.
        self._results, self._memo = [], []

    def _trunks(self) -> Memo | None:
        return None if frozen_now() else self._memo

    def _run(self, module: Any) -> TensorDictBase:
        return call(module, scratch(self.batch), self._trunks())

    def run(self, module: Any, entries: Mapping[Key, Any] | None = None) -> TensorDictBase:
        """A copy of the batch with the outputs of ``module``, which runs once for all parts of a loss.

        With ``entries`` it runs on those in place of the stored ones. They may have further dimensions in front,
        which the result then has too: ``ctx.run(critics, {"action": actions})`` takes ten actions for each row as
        ``[10, *batch, size]``.
        """
        if entries is None:
            return self.once(self._run, module)
        stored = [(x, self.get(key)) for key, x in entries.items() if isinstance(x, Tensor)]
        front = max((x.shape[: x.ndim - old.ndim] for x, old in stored if old is not None), key=len, default=())
        reads = [as_path(key) for key in module.in_keys]
        for key in entries:
            if not any(
                as_path(key)[: len(read)] == read or read[: len(as_path(key))] == as_path(key) for read in reads
            ):
                raise MissingKeyError(
                    f"The network reads {list(module.in_keys)}, not {key!r}. Name its key with set_keys."
                )
        return call(module, scratch(self.batch.expand(*front, *self.shape) if front else self.batch, entries))


def _moved(key: Key, x: Tensor, device: torch.device) -> Tensor:
    if capturing():
        raise RuntimeError(f"{key!r} is on the CPU, where a CUDA graph cannot read it. Pass batch.to(device) instead.")
    return x.to(device)


def _resumptions(mask: Tensor) -> Tensor:
    """The valid rows that follow a masked one."""
    return torch.cat([torch.zeros_like(mask[..., :1]), mask[..., 1:] & ~mask[..., :-1]], -1)


def _fill_masked(td: TensorDictBase, mask: Tensor, mask_keys: tuple[Any, ...]) -> TensorDictBase:
    """Overwrite the masked rows with a valid one. Zeros would not do: they are no legal one-hot or Beta action."""
    some, donor = mask.reshape(-1).max(0, keepdim=True)

    def fill(key: Key, x: Tensor) -> Tensor:
        if key in mask_keys:
            return x
        x = x if x.device == mask.device else _moved(key, x, mask.device)
        row = x.reshape(mask.numel(), *x.shape[mask.ndim :]).index_select(0, donor)[0].detach()
        # With no valid row, any finite filler does; True keeps an action mask from forbidding everything.
        row = torch.where(some[0], row, torch.full_like(row, x.dtype == torch.bool))
        return torch.where(pad_right(mask, x.ndim), x, row)

    return map_leaves(fill, td)


def _mend_agents(td: TensorDictBase, mask: Tensor) -> TensorDictBase:
    """Replace only what no network could take from a masked agent, since the others may still observe it."""

    def mend(key: Key, x: Tensor) -> Tensor:
        if x.shape[: mask.ndim] != mask.shape or x.device != mask.device:
            return x
        absent = ~pad_right(mask, x.ndim)
        if x.dtype == torch.bool:
            is_action_mask = x.ndim > mask.ndim and x.shape[-1] > 1
            return x | (absent & ~x.any(-1, keepdim=True)) if is_action_mask else x
        return torch.where(absent & (~x.isfinite() if x.is_floating_point() else x < 0), 0, x)

    return map_leaves(mend, td)
