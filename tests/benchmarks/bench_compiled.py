"""Compiled SAC and PPO beside compiled TorchRL. Each compiles in a new process, with none of its graphs cached."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from tests.benchmarks import updates
from tests.benchmarks.harness import race, report

ALGORITHMS, NAMES, SIZE = ("sac", "ppo"), ("TorchRL", "rlloss"), 64


def build(algorithm, device, compiled):
    # Eager's generator inside the compiled code, so that the contenders' numbers can be compared.
    wrap = partial(torch.compile, fullgraph=True, options={"fallback_random": True}) if compiled else lambda loss: loss
    torch.manual_seed(0)
    with torch.device(device):
        return getattr(updates, algorithm)(SIZE, SIZE, wrap=wrap)


def compile_seconds(name, device):
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))  # The compiler's own start-up is nobody's cost.
    seconds = {}
    for algorithm in ALGORITHMS:
        update, start = build(algorithm, device, True)[name][1], time.perf_counter()
        for _ in range(3):
            update()
        seconds[algorithm] = time.perf_counter() - start
    return seconds


def run(device):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        seconds = {}
        for name in NAMES:
            command = [sys.executable, "-m", __name__, name, device]
            seconds[name] = json.loads(
                subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
            )
        for algorithm in ALGORITHMS:
            eager, compiled = build(algorithm, device, False), build(algorithm, device, True)
            contenders = {"TorchRL": eager["TorchRL"]} | {f"{name}, compiled": compiled[name] for name in NAMES}
            updates.check_same_objective(contenders)
            times = race({name: update for name, (_, update) in contenders.items()}, device, rounds=15)
            report(
                f"{algorithm.upper()}, width and batch {SIZE}",
                times,
                "TorchRL, compiled",
                targets={"rlloss, compiled": 1},
            )
            print("  seconds to compile: " + ", ".join(f"{name} {seconds[name][algorithm]:.0f}" for name in NAMES))
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(compile_seconds(*sys.argv[1:])))
