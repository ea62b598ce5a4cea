"""The peak memory and the time of an update in eight micro-batches, beside the whole batch's."""

from functools import partial

import torch
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import TanhGaussianActor
from tests.benchmarks.harness import peak_memory, race, report
from tests.support import ACT, OBS, action_spec, make_batch

ROWS, WIDTH, PIECES, TARGET = 16_384, 256, 8, 0.25


def mlp(inputs, outputs):
    layers = [x for size in (inputs, WIDTH) for x in (torch.nn.Linear(size, WIDTH), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, outputs))


def losses():
    actor, value = TanhGaussianActor(mlp(OBS, 2 * ACT), action_spec()), ValueOperator(mlp(OBS, 1))
    critics = rlloss.Ensemble([ValueOperator(Joined(), ["observation", "action"]) for _ in range(2)])
    batch = rlloss.GAE(value)(make_batch(ROWS, actor=actor))
    yield "PPO", rlloss.PPOLoss(actor, value), batch
    yield "SAC", rlloss.SACLoss(actor, critics, target_entropy=-ACT), batch
    yield "TD3+BC", rlloss.TD3BCLoss(actor, critics, action_spec=action_spec()), batch


class Joined(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(OBS + ACT, 1)

    def forward(self, observation, action):
        return self.layers(torch.cat([observation, action], -1))


def run(device):
    for name, loss, batch in losses():
        optimizer = torch.optim.Adam(loss.to(device).trained_parameters(), 1e-6)
        updates = {"whole": 1, f"{PIECES} micro-batches": PIECES}
        steps = {
            x: partial(rlloss.Update(loss, optimizer, micro_batches=n), batch.to(device)) for x, n in updates.items()
        }
        times = race(steps, device, rounds=5)
        memory = {x: peak_memory(step, device) for x, step in steps.items()}
        report(f"{name}, {ROWS} rows, width {WIDTH}", times, "whole", memory=memory)
        whole, split = memory.values()
        print(f"  {split / whole:.3f} of the memory, target {TARGET} {'met' if split <= TARGET * whole else 'MISSED'}")
