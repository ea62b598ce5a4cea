"""Set-ups that would run without an error, and not do what they say."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rlloss._torch import own_modules
from rlloss.core.action_values import has_members
from rlloss.core.reduction import is_objective
from rlloss.core.schedule import check_every
from rlloss.networks.targets import Target
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.torchrl_internals import is_loss_module, learning_groups, networks_of


def _torchrl_losses(loss: nn.Module) -> list[nn.Module]:
    return [module for module in walk(loss) if is_loss_module(module) and not hasattr(type(module), "trains")]


def _check_copies(loss: Any) -> None:
    modules = walk(loss)
    read = {p for x in modules for p in (x.source if isinstance(x, Target) else x).parameters(isinstance(x, Target))}
    for theirs in _torchrl_losses(loss):
        copied = {p for network in networks_of(theirs) for p in network.parameters()} - set(theirs.parameters())
        trained = {p for x in modules if hasattr(type(x), "trains") for p in _declared(x)}
        if any(p.requires_grad and p in read and p not in trained for p in copied):
            raise ValueError(
                f"TorchRL's {type(theirs).__name__} trains copies of the critic that it was given, so another part "
                "would read a network that never learns. Use rlloss's loss for that algorithm, which trains the "
                "critics themselves."
            )


def _declared(loss: Any) -> list[Tensor]:
    try:
        return [p for route in loss.trains().values() for module in route for p in module.parameters()]
    except NotImplementedError:
        return []


def _check_quantiles(loss: nn.Module) -> None:
    """A single network's columns may be members or quantiles. A term that fits it as quantiles tells which."""
    terms = [module for module in walk(loss) if is_loss_module(module) and "critics" in own_modules(module)]
    fitted = [
        term.critics for term in terms if getattr(term, "fits_distribution", False) and not has_members(term.critics)
    ]
    for term in terms:
        if getattr(term, "aggregate", "mean") != "mean" and any(term.critics is critics for critics in fitted):
            raise ValueError(
                f"{type(term).__name__}(aggregate={term.aggregate!r}) would maximise one quantile of critics that "
                "another part fits as a distribution. Pass aggregate='mean'."
            )


def check_parts(loss: nn.Module) -> None:
    """Refuse parts that do not fit each other."""
    if _torchrl_losses(loss):
        _check_copies(loss)
    _check_quantiles(loss)


def check_served(loss: Any, parameters: Iterable[Tensor]) -> None:
    """Check that each objective that ``loss`` declares would train one of the optimisers' ``parameters``."""
    try:
        routes = {name: [p for module in route for p in module.parameters()] for name, route in loss.trains().items()}
    except NotImplementedError:
        return
    for name in routes:
        if not is_objective(name):
            raise ValueError(f"trains() names {name!r}, a metric. An objective's name must start with 'loss_'.")
    for theirs in _torchrl_losses(loss):
        routes |= {f"{type(theirs).__name__}.{name}": group for name, group in learning_groups(theirs).items()}
    served = set(parameters)
    idle = [name for name, route in routes.items() if any(p.requires_grad for p in route) and served.isdisjoint(route)]
    if idle:
        raise ValueError(
            f"The optimiser holds no parameter of {', '.join(idle)}, which would train nothing. Give it "
            "loss.trained_parameters(), or update a Compose of only the parts that you mean. To hold a network still, "
            "call requires_grad_(False) on it."
        )


def check_options(update: Any) -> None:
    """Check the arguments of an ``Update`` that shape its step."""
    check_every(update.loss, update.every)
    check_count("micro_batches", update.micro_batches)
    if update.autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be None, torch.bfloat16 or torch.float16, not {update.autocast!r}.")
    if update.nonfinite not in ("raise", "skip"):
        raise ValueError(f"nonfinite must be 'raise' or 'skip', not {update.nonfinite!r}.")
    for function in update.after_step:
        try:
            inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind()
        except ValueError:  # A function in C has no signature to check.
            continue
        except TypeError:
            raise TypeError(
                f"after_step takes functions of no arguments, such as unit_rows(network), not {function!r}."
            ) from None
