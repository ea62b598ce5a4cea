"""TorchRL's base classes, and the private APIs of its losses, modules and buffers that rlloss reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.ranks import joint_sum, reduce_ranks

if TYPE_CHECKING:
    # A base class without annotations would let every attribute of a subclass pass.
    from rlloss.plumbing.keys import Key

    class LossBase(nn.Module):
        loss_mask_key: Key | None
        use_prioritized_weights: str | bool
        deterministic_sampling_mode: Any

    class EstimatorBase(nn.Module):
        def __init__(self, *, value_network: object) -> None: ...

else:
    from torchrl.objectives.value import ValueEstimatorBase

    LossBase, EstimatorBase = LossModule, ValueEstimatorBase


def silence_target_reminder(loss: Any) -> None:
    """TorchRL warns on each call of a loss whose targets none of its own updaters moves."""
    loss._has_update_associated = dict.fromkeys(loss._has_update_associated, True)


def drop_target_reminder(loss: Any) -> None:
    """Remove that check from a new loss that has no functional targets."""
    loss._forward_pre_hooks.clear()


def is_loss_module(module: nn.Module) -> bool:
    """``isinstance(module, LossModule)``, without the cost of an abstract class's check."""
    return "_has_update_associated" in module.__dict__


def networks_of(module: nn.Module) -> list[nn.Module]:
    """The networks that one of TorchRL's losses holds as plain attributes, beside its own copies of their weights."""
    is_theirs = is_loss_module(module) and bool(module._has_update_associated or not hasattr(type(module), "trains"))
    return [x for x in vars(module).values() if isinstance(x, nn.Module)] if is_theirs else []


def learning_groups(loss: Any) -> dict[str, list[Tensor]]:
    """The parameters of one of TorchRL's losses, for each network or number that it trains."""
    groups = {
        name: list(x.parameters()) for name, x in loss._modules.items() if name.endswith("_params") and x is not None
    }
    return groups | {name: [x] for name, x in loss._parameters.items() if x is not None}


def target_pairs(loss: Any) -> list[tuple[Tensor, Tensor]]:
    """Each target tensor of one of TorchRL's own losses or of its ``TdMpc2QEnsemble``, with its source."""
    pairs = []
    for name in loss._modules:
        if name.startswith("target_") and name.endswith("_params"):
            sources = getattr(loss, name.removeprefix("target_"))
            pairs += [(target, sources.get(key)) for key, target in getattr(loss, name).items(True, True)]
    return [pair for pair in pairs if isinstance(pair[0], Tensor)]


def ensemble_logits(
    critics: Any, latent: Tensor, action: Tensor, weights: Literal["online", "frozen", "target"] = "online"
) -> Tensor:
    """The logits of a ``TdMpc2QEnsemble``, ``[*batch, members, bins]``. Frozen weights are constants on purpose."""
    is_target = weights == "target"
    holder = critics._modules["target_q_params" if is_target else "q_params"]
    network, x = vars(critics)["_target_q_template" if is_target else "_q_template"], torch.cat([latent, action], -1)
    tensors = {**holder._parameters, **holder._buffers}
    if weights == "frozen":
        tensors = {name: stop_gradient(each) for name, each in tensors.items()}
    members = torch.vmap(lambda own: torch.func.functional_call(network, own, (x,)), randomness="different")
    return members(tensors).movedim(0, -2)


def planning(planner: Any) -> Any:
    """A block in which the networks of a ``TdMpc2Planner`` are in evaluation mode."""
    return planner._inference_components()


def plan_each(planner: Any, latent: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """A ``TdMpc2Planner``'s action and new plan for each state. Its own call reads ``is_init`` on the host."""
    rows = zip(latent.reshape(-1, latent.shape[-1]), before.reshape(-1, *before.shape[-2:]), strict=True)
    actions, plans = zip(*(planner._plan_single(*row, False) for row in rows), strict=True)
    return torch.stack(actions).reshape(*latent.shape[:-1], -1), torch.stack(plans).reshape(before.shape)


@contextmanager
def joint_means(loss: Any) -> Iterator[None]:
    """A block in which one of TorchRL's losses takes its means, with its own masks and weights, over all shares."""
    own = loss._reduce_loss

    def reduce(x: Tensor, *args: Any, reduction: str | None = None, **options: Any) -> Tensor:
        if (reduction or loss.reduction) != "mean":
            return own(x, *args, reduction=reduction, **options)
        total, count = (own(each, *args, reduction="sum", **options) for each in (x, torch.ones_like(x)))
        count = reduce_ranks(count.detach())
        return joint_sum(total) / torch.where(count == 0, 1.0, count)

    loss.__dict__["_reduce_loss"] = reduce
    try:
        yield
    finally:
        del loss.__dict__["_reduce_loss"]


def write_position(buffer: Any) -> int:
    """Where a replay buffer puts its next row."""
    return buffer.writer._cursor


def declared_in_keys(module: nn.Module) -> list[Any]:
    """The ``in_keys`` that ``module`` was given, without the cost of those that a loss computes."""
    return module.__dict__.get("_in_keys") or module.__dict__.get("in_keys") or []


def has_sparse_mask(dist: Any) -> bool:
    """Whether a ``MaskedCategorical`` lists its legal actions, so that its logits are not by action."""
    return getattr(dist, "_sparse_mask", False)


def is_plain_module(module: Any) -> bool:
    """Whether a ``TensorDictModule`` only passes its ``in_keys`` to its network, and stores the results."""
    kind = type(module)
    return (
        kind.forward is TensorDictModule.forward
        and kind._call_module is TensorDictModule._call_module
        and module.inplace is True
        and module._kwargs is None
        and module.method is None
        and not (module.method_kwargs or module._get_kwargs)
    )


def is_plain_sequence(module: Any) -> bool:
    return not (module.partial_tolerant or module._select_before_return) and module.inplace in (None, True)


def skip_moves(collector: Any) -> None:
    """A collector moves each step to its storing device, even if it is there."""
    collector.storing_device = None
