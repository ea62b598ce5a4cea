"""This checkout beside the last release, each in a process of its own, timed in turn on one core.

RLLOSS_ROWS picks rows by a part of their name.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.modules import ValueOperator

import rlloss
from tests.benchmarks import updates
from tests.benchmarks.harness import report
from tests.benchmarks.release import RELEASE, unpack

ROOT = Path(__file__).parents[2]


def gae(value):
    states, done = torch.randn(64, 1025, updates.OBS), torch.rand(64, 1024, 1) < 0.01
    numbers = {key: torch.randn(64, 1024, 1) for key in ("state_value", ("next", "state_value"), ("next", "reward"))}
    flags = {("next", "done"): done, ("next", "terminated"): done & (torch.rand(done.shape) < 0.5)}
    observations = {"observation": states[:, :-1].clone(), ("next", "observation"): states[:, 1:] + done}
    batch, estimator = TensorDict(numbers | flags | observations, [64, 1024]), rlloss.GAE(value)
    return lambda: estimator(batch)


ROWS = {
    "SAC, eager": lambda: updates.sac(64, 64)["rlloss"][1],
    "PPO, eager": lambda: updates.ppo(64, 64)["rlloss"][1],
    "SAC, compiled": lambda: updates.sac(64, 64, compile=True)["rlloss"][1],
    "PPO, compiled": lambda: updates.ppo(64, 64, compile=True)["rlloss"][1],
    "GAE, 64 x 1024": lambda: gae(ValueOperator(updates.mlp(updates.OBS, 1, 64))),
    "GAE, 64 x 1024, stored values": lambda: gae(None),
}


def serve(row):
    """Time a round of calls for each line of input."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    call = ROWS[row]()
    for _ in range(10):
        call()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Cores of a virtual machine differ in speed.
    while sys.stdin.readline():
        calls, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 0.1:
            calls, _ = calls + 1, call()
        print(seconds / calls, flush=True)


def run(device):
    with tempfile.TemporaryDirectory() as folder:
        packages = {RELEASE: unpack(folder, "rlloss"), "this checkout": ROOT}
        for row in (row for row in ROWS if os.environ.get("RLLOSS_ROWS", "") in row):
            code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(sys.argv[2])"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            workers = {
                name: subprocess.Popen([sys.executable, "-c", code, ROOT, row], cwd=place, **pipes)
                for name, place in packages.items()
            }
            times = {name: [] for name in workers}
            for _ in range(42):
                for name, worker in workers.items():
                    print(file=worker.stdin)
                    times[name].append(float(worker.stdout.readline()))
            for worker in workers.values():
                worker.communicate()
            report(row, {name: x[1:] for name, x in times.items()}, RELEASE, targets={"this checkout": 0.91})
