"""Stop a model just before its output layer, and find out what it does to the logits afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.language.models import sharded_modules
from rlloss.plumbing.freezing import walk

_WAY_OUT = "Pass chunk_size=None to TokenPolicy, which takes the model's own logits, and their memory."
# A tiny number shows the scale, a huge one the cap, and the rest whether that is all.
_PROBES = (2.0**-20, 2.0**40, -90.0, -7.0, 0.5, 25.0)


def _linear_layers(model: Any) -> list[nn.Linear]:
    """The output layer, or those that an adapter has put in its place."""
    head: Any = getattr(model, "get_output_embeddings", lambda: None)()
    return [x for x in walk(head) if isinstance(x, nn.Linear) and type(x).forward is nn.Linear.forward]


@contextmanager
def _hooked(model: nn.Module, register: Callable[[nn.Linear], Any], calls: list[Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in _linear_layers(model):
            hooks.enter_context(register(layer))
        yield
    if len(calls) != 1:
        raise TypeError(
            f"The logits of {type(model).__name__} do not come from one nn.Linear that get_output_embeddings() names, "
            f"so they cannot be computed in chunks. {_WAY_OUT}"
        )


def scale_and_cap(model: nn.Module, call: Callable[[], Tensor]) -> tuple[float, float | None]:
    """What ``call`` does after the output layer, measured by putting known numbers in the place of its result."""
    given: list[Tensor] = []
    calls: list[None] = []
    with _hooked(model, lambda layer: layer.register_forward_hook(lambda *_: calls.append(None)), calls):
        call()  # Several layers are refused here, before one is fed another's numbers.

    def replace(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        like: Any = {"device": output.device, "dtype": torch.float32 if output.is_mps else torch.float64}
        given.append(torch.tensor(_PROBES, **like).view(1, -1, 1) * torch.linspace(1, 2, output.shape[-1], **like))
        return given[-1].clone()

    with _hooked(model, lambda layer: layer.register_forward_hook(replace, prepend=True), given):
        found = call()
    (x,) = given
    if found.shape == x.shape:
        scale, largest = float(found[0, 0, 0]) / _PROBES[0], float(found[0, 1, 0])
        cap = largest if 0 < largest < scale * _PROBES[1] / 2 else None
        if torch.allclose(found.to(x.dtype), scale * x if cap is None else cap * (scale * x / cap).tanh(), 1e-5, 1e-9):
            return scale, cap
    raise TypeError(
        f"{type(model).__name__} does more to its logits than scale and cap them, which chunks would skip. {_WAY_OUT}"
    )


def before_logits(model: nn.Module, call: Callable[[], Any]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input, the weight and the bias of the output layer, which ``call`` runs on only the last position."""
    found: list[Any] = []
    is_sharded = bool(sharded_modules(model))

    def intercept(layer: Any, args: Any) -> Tensor:
        # FSDP frees the gathered weights, and gathers them again only once the backward pass has reached the model.
        weights = [x.clone() if is_sharded and x is not None else x for x in (layer.weight, layer.bias)]
        found.append((args[0].clone() if is_sharded else args[0], *weights))
        return args[0][:, -1:].detach()

    with _hooked(model, lambda layer: layer.register_forward_pre_hook(intercept), found), ExitStack() as hooks:
        if is_sharded:  # It learns of the backward pass from the outputs that it has seen.
            hooks.enter_context(model.register_forward_hook(lambda *_: tuple(found), prepend=True))
        call()
    hidden, weight, bias = found[0]
    device, dtype = hidden.device.type, weight.dtype
    if dtype != torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    return hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
