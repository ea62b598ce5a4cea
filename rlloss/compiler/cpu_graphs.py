"""What a CUDA graph is to a GPU: a compiled function's kernel calls, bound to fixed memory and made again.

On small networks, the tensors that compiled code allocates and views at each call cost more than its kernels. On larger
ones, the system maps their memory again at each call, page by page.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rlloss._torch import version_of
from rlloss.compiler.arena import address, pack
from rlloss.compiler.libraries import Kernel
from rlloss.compiler.nests import find

# While a capture is made, it holds all its intermediate results at once, and several copies of its inputs.
MOST_BYTES, MOST_INPUT_BYTES = 256 << 20, 32 << 20
_DRAWS = {"randn": Tensor.normal_, "randn_like": Tensor.normal_, "rand": Tensor.uniform_, "rand_like": Tensor.uniform_}


class _Thread(threading.local):
    listener: Any = None


_thread, _patching = _Thread(), threading.Lock()


def launch(kernel: Callable[..., Any], *args: Any) -> None:
    """Call a kernel that PyTorch does not see, so that a capture does."""
    if _thread.listener is not None:
        _thread.listener.add(partial(kernel, *args))
    kernel(*args)


class _Binding(partial[Any]):
    """Gives the call to repeat, once the tensors are where they stay."""


def bind_and_launch(bind: Callable[..., Callable[[], None]], *args: Any) -> None:
    """The same for the kernel call ``bind(*args)``, which holds addresses."""
    if _thread.listener is None:
        return bind(*args)()
    _thread.listener.add(_Binding(bind, *args))
    with _disable_current_modes():
        return bind(*args)()


def _allocate(allocator: Callable[..., Tensor], *args: Any) -> Tensor:
    x = allocator(*args)
    if _thread.listener is not None:
        _thread.listener.own([x])
    return x


@contextmanager
def _reporting() -> Iterator[None]:
    """A block in which the code that Inductor has loaded reports its allocations and kernels."""
    from torch._inductor.codecache import PyCodeCache

    with _patching:
        found = [
            (scope, name, x)
            for scope in {id(module): vars(module) for module in PyCodeCache.modules}.values()
            for name, x in scope.items()
            if name == "empty_strided_cpu" or name.startswith("cpp_")
        ]
        try:
            for scope, name, x in found:
                scope[name] = partial(launch if name.startswith("cpp_") else _allocate, x)
            yield
        finally:
            for scope, name, x in found:
                scope[name] = x


def _into(results: list[Tensor], func: Any, args: Any, kwargs: Any) -> None:
    for result, x in zip(results, find(Tensor, func(*args, **kwargs)), strict=True):
        result.copy_(x)


class _Unsuited(Exception):
    """The function is too large to capture, or reads a tensor's values."""


class _Listener(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[partial[Any]] = []
        self.scratch: dict[int, Tensor] = {}
        self.bytes = 0

    def add(self, call: "partial[Any]") -> None:
        self.calls.append(call)

    def own(self, results: list[Tensor]) -> None:
        self.scratch |= {address(x): x for x in results}
        self.bytes += sum(x.untyped_storage().nbytes() for x in results)
        if self.bytes > MOST_BYTES:
            raise _Unsuited

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise _Unsuited
        out = func(*args, **(kwargs := kwargs or {}))
        given = {address(x) for x in find(Tensor, (args, kwargs))}
        if any(address(x) not in given for x in find(Tensor, out)):
            self.own([x for x in find(Tensor, out) if address(x) not in given])
            draw = _DRAWS.get(func._opname)
            self.add(partial(draw, out) if draw else partial(_into, find(Tensor, out), func, args, kwargs))
        elif func._schema.is_mutable or out is None:
            self.add(partial(func, *args, **kwargs))
        return out


def _bound(call: "partial[Any]") -> Callable[[], Any]:
    if isinstance(call.func, Kernel):
        return partial(call.func.entry, call.func.number, call.args)
    return call() if isinstance(call, _Binding) else call


class Capture:
    """:meth:`replay` reads the tensors that were captured, and leaves its results in ``outputs``."""

    #: Those of them that each call fills.
    inputs: list[Tensor]

    def __init__(
        self, calls: list["partial[Any]"], outputs: list[Tensor], changed: list[Tensor], memory: Tensor
    ) -> None:
        self.calls, self.outputs, self.changed, self.memory = calls, outputs, changed, memory
        self._bound = [_bound(call) for call in calls]

    def reads(self, x: Tensor) -> bool:
        return address(x) in map(address, find(Tensor, [self.outputs, [(x.args, x.keywords) for x in self.calls]]))

    def replay(self) -> None:
        for call in self._bound:
            call()
        torch.autograd.graph.increment_version(self.changed)

    def replay_each(
        self, stacks: list[Tensor], kept: list[Tensor], count: int, goes_on: Callable[[], bool]
    ) -> list[Tensor]:
        """Replay for each of the ``count`` rows of ``stacks``, while ``goes_on``, and stack the outputs ``kept``."""
        results = [x.new_empty(count, *x.shape) for x in kept]
        fills = [(_array(x), _array(stack)) for x, stack in zip(self.inputs, stacks, strict=True)]
        keeps = [(_array(x), _array(stack)) for x, stack in zip(kept, results, strict=True)]
        try:
            for row in range(count):
                for x, stack in fills:
                    x[...] = stack[row]
                for call in self._bound:
                    call()
                for x, stack in keeps:
                    stack[row] = x
                if not goes_on():
                    break
        finally:
            torch.autograd.graph.increment_version(self.changed)
        return results


def _array(x: Tensor) -> np.ndarray:
    """NumPy copies a small row without PyTorch's dispatcher."""
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy(force=True)


def _bytes_of(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def capture(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Capture | None:
    """``function(*inputs)`` as a capture, if it is small and a trial repeats it exactly. It changes nothing."""
    memories, versions = [_bytes_of(x) for x in inputs], [version_of(x) for x in inputs]
    if sum(map(len, memories)) > MOST_INPUT_BYTES:
        return None
    before = [x.clone() for x in memories]

    def trial(run: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        try:
            with torch.random.fork_rng([]):
                return [x.clone() for x in (*run(), *memories, torch.get_rng_state())]
        finally:
            for memory, old in zip(memories, before, strict=True):
                if not memory.equal(old):
                    memory.copy_(old)

    listener, outputs = _Listener(), list[Tensor]()

    def listen() -> list[Tensor]:
        try:
            with _reporting(), listener:
                _thread.listener = listener
                outputs.extend(function(*inputs))
        finally:
            _thread.listener = None
        return outputs

    try:
        expected = trial(listen)
    except _Unsuited:
        return None
    changed = [x for x, version in zip(inputs, versions, strict=True) if version_of(x) != version]
    uses = [find(Tensor, (call.args, call.keywords)) for call in listener.calls]
    # The new memory holds no result, so a kernel that went unheard would show.
    captured = Capture(listener.calls, outputs, changed, pack([*uses, outputs], set(listener.scratch)))
    found = trial(lambda: captured.replay() or outputs)  # type: ignore[func-returns-value]
    return captured if all(map(_is_same, expected, found)) else None


def _is_same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
