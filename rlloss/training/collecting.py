"""The collector of a run."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector

from rlloss.plumbing.torchrl_internals import skip_moves


def make_collector(env: Any, policy: Any, size: int, *, random_frames: int, device: torch.device) -> Collector:
    on_cpu = device.type == "cpu" and env.device == device
    collector = Collector(
        env,
        policy,
        frames_per_batch=size,
        total_frames=-1,
        init_random_frames=random_frames,
        trust_policy=True,
        auto_register_policy_transforms=False,
        use_buffers=False,
        **dict.fromkeys(["policy_device", "env_device"], "cpu" if on_cpu else None),  # Or each step is copied.
        track_traj_ids=False,
        no_cuda_sync=on_cpu,
        return_same_td=on_cpu,  # Without buffers each batch is new, and needs no copy.
    )
    if on_cpu:
        skip_moves(collector)
    return collector


class EpisodeNumbers:
    """Writes ``traj_ids`` for a whole batch at once, which is much quicker than the collector's, step by step."""

    def __init__(self, envs: int, frames: int, device: torch.device) -> None:
        # No episode from before a resume at ``frames`` has so high a number.
        self._first = torch.arange(envs, device=device)[:, None] + 2 * frames
        self._ended: Any = 0

    def number(self, batch: TensorDictBase) -> TensorDictBase:
        done = batch["next", "done"].reshape(batch.shape).long()
        episodes = self._ended + done.cumsum(-1) - done
        self._ended = self._ended + done.sum(-1, keepdim=True)
        return batch.set(("collector", "traj_ids"), episodes * len(done) + self._first)
