"""What each objective's gradient does to each network."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor, nn

from rlloss.core.networks_in import learning_networks, routes_of
from rlloss.core.reduction import is_objective
from rlloss.core.rollback import trial
from rlloss.functional.ranks import alone
from rlloss.plumbing.entries import map_leaves
from rlloss.plumbing.names import suggesting
from rlloss.plumbing.tables import Block, Text
from rlloss.plumbing.torchrl_internals import is_loss_module

# Ratios above this round to a thousand, on a logarithmic scale.
DROWNED = 10**2.5
OPPOSED = -0.5


@dataclass(repr=False)
class GradientReport:
    """What :func:`gradient_report` returns. Print it, or let a notebook show it.

    Attributes:
        norms: ``norms[objective][network]`` is the norm of that gradient, with the objective's weight in it.
        cosines: ``cosines[a, b]`` is the cosine similarity of two objectives' gradients, over all the networks
            together. It is 0 if either has none.
        findings: A sentence for each objective whose gradient is missing or not finite, is about a thousand times
            smaller than another on all its networks, or has a cosine below -0.5 with another on one of them; and one
            for each network that no objective reaches.
    """

    norms: dict[str, dict[str, float]]
    cosines: dict[tuple[str, str], float]
    findings: list[str]

    def _text(self) -> Text:
        names, networks = list(self.norms), list(next(iter(self.norms.values())))
        norms = [[network, *(f"{self.norms[name][network]:.3g}" for name in names)] for network in networks]
        blocks: list[Block] = [[["Gradient norm", *names], *norms]]
        if len(names) > 1:
            blocks.append([["Cosine", *names], *([a, *(f"{self.cosines[a, b]:.2f}" for b in names)] for a in names)])
        return Text.of(*blocks, *(self.findings or ["Each objective has a gradient, and none is drowned or opposed."]))

    def __repr__(self) -> str:
        return str(self._text())

    def _repr_html_(self) -> str:
        return self._text()._repr_html_()


def _inner_products(objectives: list[Tensor], parameters: list[Tensor]) -> dict[Tensor, Tensor]:
    """For each parameter, the inner products of the objectives' gradients, ``[objectives, objectives]``."""
    gradients = [
        torch.autograd.grad(x, parameters, retain_graph=True, allow_unused=True) if x.requires_grad else None
        for x in objectives
    ]
    products = {}
    for position, p in enumerate(parameters):
        found = [None if each is None else each[position] for each in gradients]
        rows = torch.stack([(torch.zeros_like(p) if x is None else x.to_dense()).flatten() for x in found]).cpu()
        rows = rows.to(torch.complex128 if rows.is_complex() else torch.float64)
        products[p] = (rows @ rows.mH).real
    return products


def _cosine(products: Tensor, i: int, j: int) -> float:
    lengths = math.sqrt(products[i, i]) * math.sqrt(products[j, j])
    return float(products[i, j]) / lengths if lengths else 0.0


def _findings(
    norms: dict[str, dict[str, float]], products: dict[str, Tensor], declared: dict[str, list[str]], elsewhere: set[str]
) -> Iterator[str]:
    for name, row in ((name, row) for name, row in norms.items() if name not in elsewhere):
        reached = [network for network, norm in row.items() if norm]
        if spoilt := [network for network in reached if not math.isfinite(row[network])]:
            yield f"The gradient of {name} is not finite on {', '.join(spoilt)}."
        elif not reached:
            yield (
                f"{name} has no gradient. Look for a weight of 0, a detach or no_grad, a stored value in place of a "
                "fresh one, a clamp that is always active, or a mask that leaves no row."
            )
        else:
            if missed := [network for network in declared.get(name, ()) if not row[network]]:
                yield f"{name} has no gradient on {', '.join(missed)}, which its trains() names."
            rivals = [
                max((other[network] / row[network], x, network) for x, other in norms.items()) for network in reached
            ]
            ratio, rival, network = min(rivals)
            if ratio > DROWNED:
                yield (
                    f"{name} is {float(f'{ratio:.2g}'):,.0f} times smaller than {rival} on {network}, so it hardly "
                    "counts. Raise its weight, or compare their units."
                )
    for (i, a), (j, b) in itertools.combinations(enumerate(norms), 2):
        cosine, network = min((_cosine(x, i, j), network) for network, x in products.items())
        if cosine < OPPOSED:
            advice = "Unless one is meant to balance the other, check the signs, or the weights."
            yield f"{a} opposes {b} on {network}: their cosine there is {cosine:.2f}. {advice}"
    if any(norm for row in norms.values() for norm in row.values()):
        for network in (x for x in products if not any(row[x] for row in norms.values())):
            if not any(network in each for each in declared.values()):
                yield f"No objective reaches {network}, so it will not learn."


@suggesting
def gradient_report(
    loss: nn.Module, batch: TensorDictBase, modules: Mapping[str, nn.Module] | None = None
) -> GradientReport:
    """The norm of each objective's gradient on each network, the cosines between them, and what looks wrong.

    It leaves the weights, their ``.grad``, the running statistics, the batch and the random state as they were.

    Args:
        loss: An rlloss loss, or one of TorchRL's.
        batch: The rows to call it on.
        modules: The networks by name. By default they are all that learn, by their paths in the loss.

    >>> from tensordict import TensorDict
    >>> from torchrl.modules import ValueOperator
    >>> from rlloss import ValueLoss
    >>> loss = ValueLoss(ValueOperator(nn.Linear(1, 1, bias=False)))
    >>> _ = nn.init.zeros_(loss.value.module.weight)
    >>> batch = TensorDict(observation=torch.ones(4, 1), value_target=torch.ones(4), batch_size=[4])
    >>> gradient_report(loss, batch).norms
    {'loss_value': {'value': 2.0}}
    """
    if not is_loss_module(loss):
        raise TypeError(f"gradient_report takes an rlloss.Loss or a TorchRL loss, not a {type(loss).__name__}.")
    if not is_tensor_collection(batch):
        raise TypeError(f"The batch must be a TensorDict, not a {type(batch).__name__}.")
    if not isinstance(modules, Mapping | None):
        raise TypeError(f"modules takes a dictionary, as in {{'actor': actor}}, not a {type(modules).__name__}.")
    networks = learning_networks(loss)
    others = [p for group in networks.values() for p in group]
    if modules is not None:
        networks = {name: [p for p in x.parameters() if p.requires_grad] for name, x in modules.items()}
    parameters = list(dict.fromkeys(p for group in networks.values() for p in group))
    if not parameters:
        raise ValueError(f"No parameter of {', '.join(networks) or 'this ' + type(loss).__name__} requires a gradient.")
    with torch.inference_mode(False), torch.enable_grad(), alone(), trial(loss):
        output: Any = loss(map_leaves(None, batch))
        objectives = {name: x.mean() for name, x in output.items() if is_objective(name)}
        if not objectives:
            raise ValueError(f"There is no objective, no key named 'loss' or 'loss_*', among {list(output.keys())}.")
        each = _inner_products(list(objectives.values()), list(dict.fromkeys([*parameters, *others])))
    zero = torch.zeros_like(each[parameters[0]])
    products = {name: sum((each[p] for p in group), zero) for name, group in networks.items()}
    joint, numbered = sum((each[p] for p in parameters), zero), list(enumerate(objectives))
    norms = {name: {network: math.sqrt(x[i, i]) for network, x in products.items()} for i, name in numbered}
    cosines = {(a, b): _cosine(joint, i, j) for (i, a), (j, b) in itertools.product(numbered, repeat=2)}
    routes = {name: {p for x in route for p in x.parameters()} for name, route in routes_of(loss).items()}
    declared = {
        name: [x for x, group in networks.items() if group and route.issuperset(group)]
        for name, route in routes.items()
    }
    # An objective that trains only networks which were not asked for is in order.
    everywhere = sum(each.values(), zero)
    elsewhere = {name for i, name in numbered if everywhere[i, i] > 0 and not joint[i, i] and not declared.get(name)}
    return GradientReport(norms, cosines, list(_findings(norms, products, declared, elsewhere)))
