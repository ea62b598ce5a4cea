"""The device of this process, and the other processes that ``torchrun`` started with it."""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlloss.recipes.config import RunError


def _usable_device(name: str, local_rank: int) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", local_rank if device.index is None else device.index)
            if not torch.cuda.is_available():
                raise RuntimeError("PyTorch finds no CUDA device")
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120].rstrip(".")
        raise RunError(f"The device {name!r} is not available: {reason}. Try --device cpu.") from error
    return device


class Processes:
    """Every method is collective, and does the obvious when the process is alone."""

    def __init__(self, device: str) -> None:
        self.device = _usable_device(device, int(os.environ.get("LOCAL_RANK", 0)))
        self._started = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if self._started:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def close(self) -> None:
        if self._started:
            dist.destroy_process_group()

    def gather(self, item: Any) -> list[Any]:
        """Every process's ``item``, by rank."""
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item)
        return items

    def copy_first(self, module: nn.Module) -> None:
        """Give every process the first one's weights."""
        if self.count > 1:
            for tensor in (*module.parameters(), *module.buffers()):
                shared = tensor.detach().to(self.device).contiguous()
                dist.broadcast(shared, 0)
                tensor.detach().copy_(shared)

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        gradients = [p.grad for p in parameters if p.grad is not None] if self.count > 1 else []
        if gradients:
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients]) / self.count
            dist.all_reduce(flat)
            for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(mean.view_as(gradient))
