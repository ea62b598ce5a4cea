"""Compiled updates beside TorchRL's eager ones, with ordinary TorchRL networks, and the time to build one.

RLLOSS_ROWS picks rows by a part of their name.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

from tests.benchmarks import updates
from tests.benchmarks.harness import kept_memory, peak_memory, race, report

TARGETS = {
    ("sac", 64): 8,
    ("sac", 256): 2.2,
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


def seconds_to_build(device):
    update, start = build("sac", 64, device, True)["rlloss"][1], time.perf_counter()
    for _ in range(3):
        update()
    return time.perf_counter() - start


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
    if chosen in "Building":
        with tempfile.TemporaryDirectory() as cache:
            command, env = [sys.executable, "-m", __name__, device], os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
            cold, warm = (float(subprocess.check_output(command, env=env).splitlines()[-1]) for _ in range(2))
        print(f"\nBuilding SAC's update: {cold:.0f} s with an empty cache (target 60), {warm:.0f} s after (target 15)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(seconds_to_build(sys.argv[1]))
