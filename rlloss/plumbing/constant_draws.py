"""Random draws that do not depend on a batch's shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

NORMAL, UNIFORM = 0.3, 0.1


def _stand_ins(normal: float, uniform: float) -> dict[str, Callable[..., Any]]:
    """What replaces the result of each random operation, given that result and the operation's arguments."""

    def gaussian(out: Tensor, mean: Any = 0.0, std: Any = 1.0, *_: Any) -> Any:
        return out.fill_(normal).mul_(std).add_(mean)

    def between(out: Tensor, low: float = 0.0, high: float = 1.0) -> Any:
        return out.fill_(low + uniform * (high - low))

    def bernoulli(out: Tensor, x: Tensor, p: Any = None) -> Any:
        return out.copy_(torch.as_tensor(x if p is None else p) > UNIFORM)

    return {
        "randn": lambda out, *_: gaussian(out),
        "randn_like": lambda out, *_: gaussian(out),
        "normal": gaussian,
        "normal_": lambda out, _, *moments: gaussian(out, *moments),
        "rand": lambda out, *_: between(out),
        "rand_like": lambda out, *_: between(out),
        "uniform_": lambda out, _, *limits: between(out, *limits),
        "exponential_": lambda out, *_: out.fill_(1.0),
        "bernoulli": bernoulli,
        "bernoulli_": lambda out, x, *p: bernoulli(out, x, *(p or [0.5])),
        "native_dropout": lambda out, x, p, *_: (x / (1 - p), out[1].fill_(True)),
        "multinomial": lambda out, weights, *_: out.copy_(weights.argmax(-1, keepdim=True)),
        "randint": lambda out, *limits: out.fill_(limits[0] if len(limits) == 3 else 0),
        "_standard_gamma": lambda out, shape, *_: out.copy_(shape),
        "_sample_dirichlet": lambda out, shape, *_: out.copy_(shape / shape.sum(-1, keepdim=True)),
        "randperm": lambda out, *_: out.sort().values,
        "poisson": lambda out, rate, *_: out.copy_(rate.ceil()),
    }


class ConstantDraws(TorchDispatchMode):
    """Every element of a random draw is the same number, so that batches of two shapes get the same draws.

    Attributes:
        complete: Whether the call drew nothing that has no such stand-in, as a binomial count has not.
    """

    complete = True

    def __init__(self, normal: float = NORMAL, uniform: float = UNIFORM) -> None:
        super().__init__()
        self._stand_ins = _stand_ins(normal, uniform)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = _random_state()
        out = func(*args, **(kwargs or {}))
        if stand_in := self._stand_ins.get(func.overloadpacket.__name__):
            return stand_in(out, *args)
        # Attention and recurrent kernels are tagged as random even without dropout.
        self.complete &= torch.equal(before, _random_state())
        return out


def _random_state() -> Tensor:
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())])
