"""The modes in which a loss runs its networks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode


def exploring(kind: ExplorationType) -> Any:
    """``set_exploration_type`` for this thread alone."""
    return set_exploration_type(kind, thread_local=not torch.compiler.is_compiling())


class _Thread(threading.local):
    in_loss = False


_thread = _Thread()


def is_in_loss() -> bool:
    return _thread.in_loss


@contextmanager
def training_modes(exploration: ExplorationType = ExplorationType.DETERMINISTIC) -> Iterator[None]:
    """The modes that TorchRL sets inside a loss."""
    outer, _thread.in_loss = _thread.in_loss, True
    try:
        with exploring(exploration), set_recurrent_mode(True):
            yield
    finally:
        _thread.in_loss = outer


def using(params: TensorDictBase | None, network: nn.Module) -> Any:
    """A block in which ``network`` has the weights that a functional TorchRL loss passed, if it passed any."""
    return nullcontext() if params is None else params.to_module(network, preserve_module_state=False)
