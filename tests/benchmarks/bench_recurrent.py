"""A compiled recurrent PPO update beside TorchRL's eager one, with the same modules, weights and batch.

The actor and the value each have a recurrent layer and an MLP with one hidden layer. RLLOSS_ROWS picks rows by a part
of their name.
"""

import os

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, GRUModule, IndependentNormal, LSTMModule, ProbabilisticActor, ValueOperator

import rlloss
from tests.benchmarks import updates
from tests.benchmarks.harness import race, report
from tests.benchmarks.updates import ACT, OBS
from tests.peers import stock_ppo

SEQUENCES, STEPS, WIDTH = 16, 32, 64
ROWS = {
    f"PPO with {name}, {layout}, width {WIDTH}": (kind, flat)
    for layout, flat in [(f"{SEQUENCES} x {STEPS} steps", False), (f"{SEQUENCES} slices of {STEPS} in a line", True)]
    for name, kind in [("a GRU", GRUModule), ("an LSTM", LSTMModule)]
}
COMPILED = "rlloss, compiled"


def core(kind, name):
    states = [f"{name}_{part}" for part in ("hc" if kind is LSTMModule else "h")]
    return kind(OBS, WIDTH, in_keys=["observation", *states], out_keys=[name, *(("next", key) for key in states)])


@torch.no_grad()
def collect(actor, value, cores):
    """Windows as a collector leaves them, with each step's states. One step in a hundred ends its episode."""
    steps, states = [], {key: torch.randn(SEQUENCES, 1, WIDTH).tanh() for x in cores for key in x.in_keys[1:-1]}
    observation, is_init = torch.randn(SEQUENCES, OBS), torch.zeros(SEQUENCES, 1, dtype=torch.bool)
    for _ in range(STEPS):
        step = updates.transitions(SEQUENCES).update({"observation": observation, "is_init": is_init, **states})
        steps.append(value(actor(step)).exclude("loc", "scale", *(x.out_keys[0] for x in cores)))
        is_init = step["next", "done"]
        observation = torch.where(is_init, torch.randn(SEQUENCES, OBS), step["next", "observation"])
        states = {key: step["next", key] * ~is_init[..., None] for key in states}
    batch = torch.stack(steps, 1).contiguous()
    batch["advantage"], batch["value_target"] = torch.randn(2, SEQUENCES, STEPS, 1)
    return batch


def build(kind, flat, compile=True):
    torch.manual_seed(0)
    cores = core(kind, "actor"), core(kind, "value")
    head = nn.Sequential(MLP(WIDTH, 2 * ACT, num_cells=[WIDTH]), NormalParamExtractor("exp"))
    body = TensorDictSequential(cores[0], TensorDictModule(head, ["actor"], ["loc", "scale"]))
    actor = ProbabilisticActor(body, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True)
    value = TensorDictSequential(cores[1], ValueOperator(MLP(WIDTH, 1, num_cells=[WIDTH]), ["value"]))
    batch = collect(actor, value, cores)
    if flat:  # As a SliceSampler marks its slices.
        batch["is_init"][:, 0] = True
        batch = batch.reshape(-1)
    return {
        "TorchRL": updates.theirs(stock_ppo(actor, value), batch.copy(), targets=False),
        "rlloss": updates.ours(rlloss.PPOLoss(actor, value), batch, False, targets=False),
        COMPILED: updates.ours(rlloss.PPOLoss(actor, value), batch, compile, targets=False),
    }


def check_same_objective(contenders):
    """The graph's own result, after the call that records it, against TorchRL's with the weights of that moment."""
    (objective, their_update), (_, update) = contenders["TorchRL"], contenders[COMPILED]
    updates.check_same_objective(contenders)
    their_update(), update()
    torch.testing.assert_close(rlloss.total(update()), objective().detach(), rtol=1e-4, atol=1e-4)
    assert [graph.calls for graph in update.func._traced.traced.graphs] == [1]


def run(device):
    for title, row in ROWS.items():
        if os.environ.get("RLLOSS_ROWS", "") not in title:
            continue
        with torch.device(device):
            contenders = build(*row)
        check_same_objective(contenders)
        times = race({name: update for name, (_, update) in contenders.items()}, device, rounds=21, warmup=10)
        report(title, times, "TorchRL", targets={COMPILED: 3})
