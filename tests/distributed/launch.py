"""Run a function as two gloo ranks on this machine."""

import datetime
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

RANKS = 2


def _rank(rank, fn, args, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS, timeout=timeout)
    try:
        torch.manual_seed(0)
        torch.save(fn(rank, *args), f"{folder}/{rank}.pt")
    finally:
        dist.destroy_process_group()


def on_two_ranks(fn, *args):
    """Each rank's ``fn(rank, *args)``, for a module-level ``fn``. Starting them takes seconds: do much in one call."""
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_rank, (fn, args, folder), nprocs=RANKS)
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(RANKS)]
