"""What lets a loss run inside ``DistributedDataParallel``, which waits for a gradient for each parameter."""

import torch
from torch import Tensor, nn

from rlloss._torch import active_ddp
from rlloss.core.reduction import objectives


def learning_parameters(loss: nn.Module) -> list[nn.Parameter]:
    """Those that the loss trains, or all that may learn if it does not say."""
    try:
        return loss.trained_parameters()  # type: ignore[operator]
    except NotImplementedError:
        return [p for p in loss.parameters() if p.requires_grad]


def touch_parameters(loss: nn.Module, output: dict[str, Tensor]) -> None:
    """A term may use only some layers of a network that it trains."""
    if active_ddp() is not None and torch.is_grad_enabled():
        first = objectives(output)[0]
        output[first] = output[first] + sum(p.flatten()[:0].sum() for p in learning_parameters(loss))


def ignored_parameters(loss: nn.Module) -> list[str]:
    """The weights of networks that are only read, such as a behaviour policy."""
    awaited = set(learning_parameters(loss))
    return [name for name, p in loss.named_parameters(remove_duplicate=False) if p.requires_grad and p not in awaited]
