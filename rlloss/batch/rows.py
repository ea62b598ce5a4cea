"""One call's view of a batch. The rules for masks, shapes and dtypes live here, for every estimator and loss."""

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor, nn

from rlloss.batch.padding import after_padding, fill_masked, mend_agents, sequence_reader
from rlloss.functional.shapes import as_dtype, as_flag, pad_right, widen
from rlloss.functional.statistics import both, select
from rlloss.networks.scoring import map_tensors
from rlloss.plumbing.calls import Memo, call, output
from rlloss.plumbing.devices import accelerator_of, moved
from rlloss.plumbing.entries import MASK_KEYS, dim_names, fetch, mask_keys_for, put, scratch
from rlloss.plumbing.faults import refuse_if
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
    """A batch with time as its last dimension, masked rows that any network can take, and shared results.

    Attributes:
        batch: A plain copy of the batch, with its masked rows mended.
        source: The batch as it was given.
        mask: Which rows count, ``[*batch]``, or ``None`` if all do.
        agent_mask: Which agents count in each row, ``[*batch, *agents]``, if the batch's mask says so.
        unknown: The rows that were left out of ``mask`` because their successor is unknown, or ``None``.
    """

    #: The entries that the recurrent networks which read this batch carry from step to step.
    memory: Sequence[Key] = ()
    #: Whether one of those networks is a transformer, whose memory is in no entry.
    has_transformer = False
    unknown: Tensor | None = None
    #: Another view of the same rows, which leaves out what this one does.
    _same_as: "Rows | None" = None

    def __init__(
        self,
        td: TensorDictBase,
        *,
        mask: Tensor | None = None,
        mask_key: Key | None = "auto",
        owner: nn.Module | None = None,
    ) -> None:
        if not is_tensor_collection(td):
            raise TypeError(f"The batch must be a TensorDict, not a {type(td).__name__}.")
        self.source, self.batch, self.owner = td, scratch(td), owner
        self.shape = self.batch.batch_size
        self._accelerator = accelerator_of(self.batch)
        derived = mask is not None
        if mask is not None:
            mask = self._flags("mask", mask)
        for key in mask_keys_for(mask_key):
            if (stored := self.get(key) if mask_key == "auto" else self[key]) is not None:
                mask = both(mask, self._flags(key, stored))

        names = dim_names(self.batch)
        self._time_dim = names.index("time") if "time" in names[:-1] else None
        if self._time_dim is not None:  # Recurrent modules take the last dimension for time, whatever its name.
            order = [dim for dim in range(len(self.shape)) if dim != self._time_dim] + [self._time_dim]
            self.batch = self.batch.permute(order)
            self.shape = self.batch.batch_size
            mask = None if mask is None else mask.movedim(self._time_dim, len(order) - 1)

        self.mask, self.agent_mask = mask, None
        if mask is not None and mask.ndim > len(self.shape):
            self.mask, self.agent_mask = mask.flatten(len(self.shape)).any(-1), mask
            self.batch = mend_agents(self.batch, mask)
        self._mend(mask_key, restart=not derived)
        self._grad_enabled = torch.is_grad_enabled()
        self._results: list[tuple[Any, Any, Any]] = []
        self._memo: Memo = []
        self.written: dict[Key, Tensor] = {}

    def _mend(self, mask_key: Key | None, *, restart: bool) -> None:
        mask, restarts = self.mask, None
        if mask is not None and mask.numel():
            if restart and self.shape and self.get("is_init") is not None:
                restarts = after_padding(self.batch, mask, is_padding=mask_key == "auto" or mask_key in MASK_KEYS)
            reader = None if self.owner is None else sequence_reader(self.owner)
            self.batch = fill_masked(self.batch, mask, MASK_KEYS if mask_key in ("auto", None) else (mask_key,), reader)
        if (is_init := self.get("is_init")) is not None:
            # TorchRL's recurrent modules misread integers, and must not carry the padding into the rows that count.
            is_init = as_flag(is_init)
            put(self.batch, "is_init", is_init if restarts is None else is_init | pad_right(restarts, is_init.ndim))

    def leave_out(self, unknown: Tensor) -> None:
        """From now on, do not count the rows ``unknown``, ``[*batch]``."""
        self.unknown = unknown if self.unknown is None else self.unknown | unknown
        self.mask = both(self.mask, ~unknown)
        self.agent_mask = None if self.agent_mask is None else both(self.agent_mask, ~unknown)
        if self._same_as is not None:
            self._same_as.leave_out(unknown)

    def refuse(self, bad: Tensor, cause: str) -> None:
        """Refuse the batch with a :class:`~rlloss.BatchError` if ``bad``, ``[*batch, ...]``, holds on a valid row.

        It works on any device and inside a graph, and never waits. ``cause`` should also name the way out.
        """
        if bad.shape[: len(self.shape)] != self.shape or not bad.numel():
            return refuse_if(bad.any(), cause)
        bad = select(bad, self.mask_for(bad), False).reshape(*self.shape, -1).any(-1)
        return refuse_if(self.restore(bad), cause)

    def result(self, x: Tensor) -> Tensor:
        """``x`` as an estimator gives it: in the caller's layout, with zero on the rows that the caller masked."""
        mask = self.mask_for(x)
        if mask is not None and self.unknown is not None:
            mask = mask | pad_right(self.unknown, mask.ndim)
        return self.restore(select(x, mask))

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

    def arrange(self, x: Tensor) -> Tensor:
        return x if self._time_dim is None else x.movedim(self._time_dim, len(self.shape) - 1)

    def get(self, key: Key | None) -> Any:
        """The entry at ``key``, or ``None``."""
        entry = None if key is None else fetch(self.batch, key)
        if self._accelerator is None or not isinstance(entry, Tensor) or not entry.is_cpu:
            return entry
        # Collectors and buffers leave their marks on the CPU, and only those that are read need to follow the data.
        put(self.batch, key, entry := moved(key, entry, self._accelerator))  # type: ignore[arg-type]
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
        x = x.detach() if x.requires_grad else x
        if not x.is_cpu and x.is_floating_point():
            x = x.nan_to_num(0.0, 0.0, 0.0)  # The error comes later here, and a buffer would keep NaN for good.
        self.written[key] = self.restore(x)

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
        front = torch.Size()
        for shape in [x.shape[: x.ndim - old.ndim] for x, old in stored if old is not None]:
            front = shape if len(shape) > len(front) else front  # Dynamo 2.11 has no max with a key.
        reads = [as_path(key) for key in module.in_keys]
        for key in entries:
            if not any(
                as_path(key)[: len(read)] == read or read[: len(as_path(key))] == as_path(key) for read in reads
            ):
                raise MissingKeyError(
                    f"The network reads {list(module.in_keys)}, not {key!r}. Name its key with set_keys."
                )
        return call(module, scratch(self.batch.expand(*front, *self.shape) if front else self.batch, entries))
