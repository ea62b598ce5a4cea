"""Several critics as one."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from rlloss._torch import tracing, unobserved
from rlloss.functional.shapes import pad_right
from rlloss.plumbing.calls import Memo, call, check_keyed
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.entries import fetch, put, scratch
from rlloss.plumbing.keys import Key, unique
from rlloss.plumbing.mlps import run_perceptrons


def _check_distinct(members: list[Any]) -> None:
    """One network twice gives one value twice, unless it draws its own dropout."""
    seen: dict[Any, int] = {}
    for position, member in enumerate(members):
        network = member.module if isinstance(member, TensorDictModule) else member
        learns = next(member.parameters(), None) is not None
        draws = any("Dropout" in type(x).__name__ or "Noisy" in type(x).__name__ for x in member.modules())
        first = seen.setdefault((id(network), *member.in_keys, None, *member.out_keys), position)
        if first != position and learns and not draws:
            raise ValueError(
                f"Members {first} and {position} are the same network, so they could never disagree. Build each anew, "
                "as in [make() for _ in range(2)]."
            )


class Ensemble(TensorDictModuleBase):
    """Join any critics into one that writes ``[*batch, *agents, N]``, one column per member.

    The members are held as they are, and may differ in architecture. They must write the same key: ``out_key``, by
    default ``"state_action_value"`` if they write that and otherwise their last output. Four or more MLPs of
    one shape run as one batched matrix multiplication per layer.

    >>> from tensordict import TensorDict
    >>> from torchrl.modules import MLP, ValueOperator
    >>> critics = Ensemble(ValueOperator(MLP(4, 1), ["observation", "action"]) for _ in range(2))
    >>> batch = TensorDict(observation=torch.zeros(5, 3), action=torch.zeros(5, 1), batch_size=[5])
    >>> critics(batch)["state_action_value"].shape
    torch.Size([5, 2])
    """

    def __init__(self, members: Iterable[nn.Module], *, out_key: Key | None = None) -> None:
        super().__init__()
        listed: list = list(members)
        if not listed:
            raise ValueError("An Ensemble needs at least one member.")
        for member in listed:
            check_keyed("A member of an Ensemble", member)
        _check_distinct(listed)
        written = listed[0].out_keys
        self.members = nn.ModuleList(listed)
        self.in_keys = unique(key for member in listed for key in member.in_keys)
        self.out_keys = [out_key or ("state_action_value" if "state_action_value" in written else written[-1])]
        for position, member in enumerate(listed):
            if self.out_keys[0] not in member.out_keys:
                raise ValueError(f"Member {position} writes {member.out_keys}, not {self.out_keys[0]!r}.")

    def _side_by_side(self) -> list[nn.Module]:
        """The members, if a call does nothing but join their outputs."""
        return list(self.members) if type(self) is Ensemble and unobserved(self) else []

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        key = self.out_keys[0]
        if (columns := run_perceptrons(list(self.members), td)) is not None:
            put(td, key, columns)
            return td
        memo: Memo = []
        outputs = [pad_right(fetch(call(member, scratch(td), memo), key), td.ndim + 1) for member in self.members]
        put(td, key, torch.cat(outputs, -1))
        return td


class EnsembleLinear(nn.Module):
    """``members`` linear layers on ``[members, rows, in_features]``, each initialised as ``nn.Linear`` is."""

    def __init__(self, in_features: int, out_features: int, members: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(members, 1, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1])
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        if (
            self.weight.shape[-1] == 1 and x.is_cpu and not tracing()
        ):  # BLAS is several times slower at so thin a matrix multiplication.
            return (x * self.weight.mT).sum(-1, keepdim=True) + self.bias
        return torch.baddbmm(self.bias, x, self.weight)


class Backbone(nn.Module):
    """``members`` independent networks in one. Every parameter has them as its first dimension."""

    def __init__(self, in_features: int, out_features: int | None, members: int) -> None:
        super().__init__()
        check_count("members", members)
        self.in_features, self.out_features, self.members = in_features, out_features, members

    def compute(self, x: Tensor) -> Tensor:
        """From ``[members, rows, in_features]`` to ``[members, rows, outputs]``."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0]
        if x.shape[-1] != self.in_features:
            raise ValueError(f"{type(self).__name__} expects {self.in_features} input features, and got {x.shape[-1]}.")
        y = self.compute(x.reshape(-1, self.in_features).expand(self.members, -1, -1))
        features = () if self.out_features is None else (self.out_features,)
        return y.transpose(0, 1).reshape(*x.shape[:-1], self.members, *features)


class EnsembleMLP(Backbone):
    """``members`` independent MLPs, computed in one batched matrix multiplication per layer.

    The inputs are concatenated along their last dimension. The result is ``[*batch, members]``, which is what a
    critic writes, or ``[*batch, members, out_features]`` if ``out_features`` is given.

    >>> from torchrl.modules import ValueOperator
    >>> critics = ValueOperator(EnsembleMLP(3 + 1, members=2), ["observation", "action"])
    >>> critics(torch.zeros(5, 3), torch.zeros(5, 1)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        members: int = 2,
        hidden: Sequence[int] = (256, 256),
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(in_features, out_features, members)
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise([in_features, *hidden, out_features or 1]):
            layers += [
                EnsembleLinear(before, after, members),
                nn.ReLU(inplace=True) if activation is nn.ReLU else activation(),
            ]
        self.layers = nn.Sequential(*layers[:-1])

    def compute(self, x: Tensor) -> Tensor:
        return self.layers(x)


def first_member(critics: nn.Module) -> nn.Module:
    """The cheapest module that still gives the first column of ``critics``."""
    return critics.members[0] if type(critics) is Ensemble and unobserved(critics) else critics
