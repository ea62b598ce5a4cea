"""Recognise plain MLPs, and run them from their weights: frozen, or many as one batched matrix multiplication."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import MLP

from rlloss._torch import own_modules, own_parameters, unobserved
from rlloss.functional.gradients import stop_gradient
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.torchrl_internals import is_plain_module

# They have no state, and act on each number alone.
ELEMENTWISE = {nn.ReLU, nn.Tanh, nn.SiLU, nn.ELU, nn.GELU, nn.LeakyReLU, nn.Mish, nn.Sigmoid, nn.Softplus, nn.Identity}
# With fewer members, copying their weights together costs more than it saves.
FEWEST_TOGETHER = 4


def _layers(member: Any) -> list[Any] | None:
    """For a keyed module that only joins its inputs and runs them through layers: each one, or its weight and bias."""
    if not (isinstance(member, TensorDictModule) and unobserved(member) and is_plain_module(member)):
        return None
    network: Any = own_modules(member).get("module")
    joins = type(network) is MLP and isinstance(network.out_features, int)
    if not (joins or (type(network) is nn.Sequential and len(member.in_keys) == 1)) or not unobserved(network):
        return None
    layers: list[Any] = []
    for layer in own_modules(network).values():
        slots = own_parameters(layer)
        is_linear = type(layer) is nn.Linear and "weight" in slots and "bias" in slots
        if not ((is_linear or (layers and type(layer) in ELEMENTWISE)) and unobserved(layer)):
            return None
        layers.append((slots["weight"], slots["bias"]) if is_linear else layer)
    return layers if layers and len(member.out_keys) == 1 else None


def _shape(layer: Any) -> Any:
    if type(layer) is tuple:
        return layer[0].shape, layer[1] is None
    return type(layer), *[getattr(layer, name) for name in getattr(layer, "__constants__", ())]


def _alone(layers: list[Any], x: Tensor, held: Callable[[Any], Any]) -> Tensor:
    for layer in layers:
        x = nn.functional.linear(x, *map(held, layer)) if type(layer) is tuple else layer.forward(x)
    return x


def _together(networks: list[Any], joined: Tensor, held: Callable[[Any], Any]) -> Tensor:
    x = joined.reshape(-1, joined.shape[-1]).T.expand(len(networks), -1, -1)
    for before, layers in itertools.pairwise([[None], *zip(*networks, strict=True)]):
        if type(layers[0]) is not tuple:
            # No backward pass needs a linear layer's result, and a new tensor of this size costs more than the ReLU.
            x = x.relu_() if type(layers[0]) is nn.ReLU and type(before[0]) is tuple else layers[0].forward(x)
            continue
        weights, biases = zip(*layers, strict=True)
        weight = held(torch.stack(weights))
        x = weight @ x if biases[0] is None else torch.baddbmm(held(torch.stack(biases))[..., None], weight, x)
    return x.flatten(0, 1).T.reshape(*joined.shape[:-1], -1)


def run_perceptrons(members: Sequence[Any], td: Any, *, frozen: bool = False) -> Tensor | None:
    """The members' outputs side by side, or ``None`` unless all are plain MLPs of the same inputs."""
    if not members or torch.compiler.is_compiling():
        return None
    networks: list[Any] = []
    for member in members:
        if (layers := _layers(member)) is None or member.in_keys != members[0].in_keys:
            return None
        networks.append(layers)
    inputs, dtypes = [fetch(td, key) for key in members[0].in_keys], {layers[0][0].dtype for layers in networks}
    if not all(isinstance(x, Tensor) and x.ndim > td.ndim and {x.dtype} == dtypes for x in inputs):
        return None

    def held(x: Tensor | None) -> Tensor | None:
        return stop_gradient(x) if frozen and x is not None and x.requires_grad else x

    joined = torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0]
    if len(networks) >= FEWEST_TOGETHER and len({tuple(map(_shape, layers)) for layers in networks}) == 1:
        return _together(networks, joined, held)
    outputs = [_alone(layers, joined, held) for layers in networks]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
