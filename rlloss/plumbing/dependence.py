"""Which tensors depend on some marked ones, and calls that repeat an earlier one's random draws."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rlloss._torch import tracer
from rlloss.plumbing.draws import is_draw, set_state, state_of
from rlloss.plumbing.freezing import tensors_in


class Dependence(TorchDispatchMode):
    """A block in which whatever is computed from a marked tensor is marked too, with all views of its memory."""

    def __init__(self) -> None:
        super().__init__()
        self._marked: set[StorageWeakRef] = set()
        self._has_leaked = False

    def __contains__(self, x: Tensor) -> bool:
        return self._has_leaked or StorageWeakRef(x.untyped_storage()) in self._marked

    def mark(self, x: Tensor) -> Tensor:
        self._marked.add(StorageWeakRef(x.untyped_storage()))
        return x

    def reaches(self, tree: Any) -> bool:
        return bool(self._marked) and any(x in self for x in tensors_in(tree) if x.layout is torch.strided)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if self.reaches((args, kwargs)):
            self._has_leaked |= torch.Tag.data_dependent_output in func.tags  # Python may put it anywhere.
            for x in tensors_in((out, args[:1] if func._schema.is_mutable else ())):
                if x.layout is torch.strided:
                    self.mark(x)
        return out


class _Replay(TorchDispatchMode):
    def __init__(self, drawn: list[Any], provisional: Dependence) -> None:
        super().__init__()
        self._drawn, self._provisional, self._position = drawn, provisional, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        # Noise that fills a tensor, or takes its shape, does not read it.
        fills = func._schema.is_mutable or func._opname.endswith("_like")
        if self._provisional.reaches((args[1:] if fills else args, kwargs)):
            raise tracer.recorder.refusal("draws from a distribution that depends on a mean over all micro-batches")
        self._position += 1
        if self._position > len(self._drawn):
            self._drawn.append(tree_map_only(Tensor, Tensor.clone, out := func(*args, **kwargs)))
            return out
        earlier = self._drawn[self._position - 1]
        return args[0].copy_(earlier) if func._schema.is_mutable else tree_map_only(Tensor, Tensor.clone, earlier)


class SameDraws:
    """Opens blocks that all get the draws of the first. A graph cannot rewind a generator, so it keeps the numbers."""

    def __init__(self, gpus: list[torch.device]) -> None:
        self._devices, self._drawn = [torch.device("cpu"), *gpus], list[Any]()
        self._start: dict[torch.device, Tensor] = {}

    @contextmanager
    def block(self, provisional: Dependence) -> Iterator[None]:
        if tracer.recorder is not None:
            with _Replay(self._drawn, provisional):
                yield
            return
        self._start = self._start or {device: state_of(device) for device in self._devices}
        for device, state in self._start.items():
            set_state(device, state)
        yield
