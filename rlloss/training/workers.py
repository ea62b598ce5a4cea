"""Collect in worker processes that do not wait for the learner."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import MultiAsyncCollector
from torchrl.weight_update import SharedMemWeightSyncScheme

from rlloss.plumbing.entries import put
from rlloss.training.config import RunError
from rlloss.training.envs.gym_batch import EnvError, GymBatch
from rlloss.training.envs.vector import leave_interrupts_to_the_parent
from rlloss.training.run import Run


class _Reporting(GymBatch):
    """Also writes the return so far, since a worker's own list of returns is out of the learner's reach."""

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        step, start = super().step_and_maybe_reset(tensordict)
        returns = torch.zeros(self.batch_size)
        returns[torch.from_numpy(self.ended)] = torch.tensor(self.returns)
        self.returns.clear()
        put(step["next"], "episode_return", returns)
        return step, start


def _explained(collector: MultiAsyncCollector) -> Iterator[TensorDictBase]:
    try:
        yield from collector
    except RuntimeError as error:
        raise EnvError("A worker has stopped, for the reason that it printed above") from error


def collect_in_workers(run: Run, policy: nn.Module, *, workers: int, envs: int, steps: int) -> Iterator[TensorDictBase]:
    """As :meth:`Run.collect`, from TorchRL's ``MultiAsyncCollector``: each batch is one worker's ``[envs, steps]``.

    The workers act on the CPU, with a copy of ``policy`` that is refreshed after each turn of the loop. So a batch
    comes from older weights than the learner's, and runs with one seed differ.
    """
    config, size = run.config, envs * steps * run.processes.count
    if config.save_log:
        raise RunError("--save-log needs the steps in order, and the batches of several workers arrive mixed.")
    if config.frames < size:
        raise RunError(f"--frames {config.frames} is less than one batch of {size} frames.")
    run.watch(policy)
    acting = copy.deepcopy(policy).cpu().requires_grad_(False)
    collector = MultiAsyncCollector(
        [partial(_Reporting, run.env_settings, envs, clip_rewards=run.env_settings.is_atari)] * workers,
        acting,
        frames_per_batch=envs * steps,
        num_threads=config.threads,
        trust_policy=True,
        auto_register_policy_transforms=False,
        use_buffers=False,
        weight_sync_schemes={"policy": SharedMemWeightSyncScheme(atomic=True)},
        init_fn=leave_interrupts_to_the_parent,
    )
    run.at_exit(collector.shutdown)
    collector.set_seed(run.seed(1))
    batches = _explained(collector)
    for _ in run.steps(config.frames, size, unit="frame"):
        batch = run.next_batch(batches, size)
        for earned in batch.pop(("next", "episode_return"))[batch["next", "done"].squeeze(-1)].tolist():
            run.record({"return": earned})
        yield batch.to(run.device)
        acting.load_state_dict(policy.state_dict())
        collector.update_policy_weights_()
