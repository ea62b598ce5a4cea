"""The device of this process, and the other processes that ``torchrun`` started with it."""

import gc
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rlloss.functional.ranks import average_gradients
from rlloss.training.config import RunError

# The others wait while the first process writes a checkpoint or evaluates. One that dies is noticed at once.
PATIENCE = timedelta(days=7)


def usable_device(name: str, local_rank: int) -> torch.device:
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
    """Every method that exchanges something is collective, and does the obvious when the process is alone."""

    def __init__(self, device: str) -> None:
        self.device = usable_device(device, int(os.environ.get("LOCAL_RANK", 0)))
        self._started = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if self._started:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # NCCL would pass Python objects, whole buffers among them, through the GPU's memory.
        self._side: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if self.count > 1 else None

    average_gradients = staticmethod(average_gradients)

    def close(self) -> None:
        if self.count > 1 and self.device.type == "cuda":
            # NCCL hangs in destroying a group while a CUDA graph that uses it is alive.
            gc.collect()
            torch.cuda.synchronize(self.device)
        if self._side is not None:
            dist.destroy_process_group(self._side)
        if self._started:
            dist.destroy_process_group()

    def lost_one(self, error: BaseException | None) -> bool:
        """Whether ``error`` says that another process has gone, for which gloo has no class."""
        signs = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
        is_gloos = isinstance(error, RuntimeError) and "gloo" in str(error) and any(x in str(error) for x in signs)
        return self.count > 1 and (is_gloos or isinstance(error, dist.DistNetworkError))

    def gather(self, item: Any) -> list[Any]:
        """Every process's ``item``, by rank."""
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item, self._side)
        return items

    def gather_on_first(self, item: Any) -> list[Any]:
        """The same for large items: only the first process gets them, and the others an empty list."""
        items = [item] * self.count if self.rank == 0 else []
        if self.count > 1:
            dist.gather_object(item, items or None, 0, self._side)
        return items

    def copy_first(self, module: nn.Module) -> None:
        """Give every process the first one's weights."""
        if self.count > 1:
            for tensor in (*module.parameters(), *module.buffers()):
                shared = tensor.detach().to(self.device).contiguous()
                dist.broadcast(shared, 0)
                tensor.detach().copy_(shared)
