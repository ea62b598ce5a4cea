"""Random draws that leave the global generators alone, which other threads use."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _with_generator(func: Any) -> Any:
    """The overload of ``func`` that also takes a generator, or ``None``."""
    names = {argument.name for argument in func._schema.arguments} | {"generator"}
    overloads = [func, *(getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())]
    return next((each for each in overloads if {argument.name for argument in each._schema.arguments} == names), None)


def is_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and recurrent kernels are tagged as random even without dropout."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = {each.name: each.default_value for each in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return given.get("dropout_p", given.get("dropout", 1)) != 0


class PrivateDraws(TorchDispatchMode):
    """A block whose draws are those that followed the moment at which this object was built, each time it is opened."""

    def __init__(self, gpus: list[torch.device]) -> None:
        super().__init__()
        self._start = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}
        self._start[torch.device("cpu")] = torch.get_rng_state()

    def have_begun(self) -> bool:
        """Whether anything has been drawn since that moment."""
        return not all(torch.equal(state, state_of(device)) for device, state in self._start.items())

    def __enter__(self) -> Any:
        self._states = dict(self._start)
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        if any(isinstance(x, torch.Generator) for x in given):
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((x.device for x in given if isinstance(x, Tensor)), torch.device("cpu"))
        if device not in self._states:
            return func(*args, **kwargs)
        if device.type == "cpu" and (overload := _with_generator(func)) is not None:
            generator = torch.Generator().set_state(self._states[device])
            out = overload(*args, **kwargs | {"generator": generator})
            self._states[device] = generator.get_state()
            return out
        outer = state_of(device)
        set_state(device, self._states[device])
        try:
            return func(*args, **kwargs)
        finally:
            self._states[device] = state_of(device)
            set_state(device, outer)


def state_of(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


def set_state(device: torch.device, state: Tensor) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else torch.cuda.set_rng_state(state, device)
