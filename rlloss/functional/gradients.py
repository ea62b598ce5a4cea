"""The one way to hold a value constant."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

_interceptors: list[Callable[[Tensor], Tensor]] = []


def stop_gradient(x: Tensor) -> Tensor:
    """Return ``x`` as a constant, on purpose.

    In training this is ``x.detach()``. The difference shows in :func:`rlloss.testing.check_gradients`, whose finite
    differences hold these results fixed and nothing else, so that a stray ``detach`` or ``no_grad`` is reported.
    End every target, discrete sample and inferred noise in it, also one computed under ``no_grad``.

    >>> import torch
    >>> stop_gradient(torch.ones(1, requires_grad=True)).requires_grad
    False
    """
    x = x.detach()
    return _interceptors[-1](x) if _interceptors else x


@contextmanager
def intercept_constants(interceptor: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass every ``stop_gradient`` result through ``interceptor``, to record or replay it."""
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.pop()
