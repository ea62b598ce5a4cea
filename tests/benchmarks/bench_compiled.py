"""Compiled updates beside TorchRL's eager ones, with ordinary TorchRL networks.

RLLOSS_ROWS picks rows by a part of their name.
"""

import os

import torch

from tests.benchmarks import updates
from tests.benchmarks.harness import kept_memory, peak_memory, race, report

TARGETS = {
    ("sac", 64): 12,
    ("sac", 256): 2.6,
    ("td3", 64): 8,
    ("td3", 256): 2.2,
    ("ppo", 64): 4,
    ("ppo", 256): 1.5,
    ("dqn", 64): 4,
    ("iql", 64): 4,
}
COMPILED = "rlloss, compiled"


def build(algorithm, size, device, compile):
    torch.manual_seed(0)
    with torch.device(device):
        return getattr(updates, algorithm)(size, size, compile=compile)


def has_bfloat16(device):
    if device != "cpu":
        return torch.cuda.is_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def in_bfloat16(device):
    if not has_bfloat16(device):
        return print("\nSAC in bfloat16: this processor has no instructions for it.")
    contenders = build("sac", 256, device, True)
    steps = {"TorchRL": contenders["TorchRL"][1], COMPILED: contenders["rlloss"][1]}
    steps[COMPILED].func.autocast = torch.bfloat16
    times = race(steps, device, rounds=21, warmup=10)
    report("SAC in bfloat16, width and batch 256", times, "TorchRL", targets={COMPILED: 5})


def run(device):
    chosen = os.environ.get("RLLOSS_ROWS", "")
    for (algorithm, size), target in TARGETS.items():
        if chosen not in (title := f"{algorithm.upper()}, width and batch {size}"):
            continue
        eager = build(algorithm, size, device, False)
        contenders = {name: eager[name] for name in ("TorchRL", "rlloss")}
        contenders[COMPILED] = build(algorithm, size, device, True)["rlloss"]
        updates.check_same_objective(contenders)
        steps = {name: update for name, (_, update) in contenders.items()}
        times = race(steps, device, rounds=21, warmup=10)
        memory = {name: peak_memory(step, device) for name, step in steps.items()}
        memory[COMPILED] += kept_memory(steps[COMPILED].func)
        report(title, times, "TorchRL", targets={COMPILED: target}, memory=memory)
    if chosen in "SAC in bfloat16":
        in_bfloat16(device)
