"""Whole runs on MuJoCo beside SBX (JAX) and Stable-Baselines3, at equal settings and on one core.

Each contender runs in a process of its own. They start one after the other, and then take turns. The environment takes
the time, so all are measured alike. A peer is left out unless it is installed: pip install sbx-rl stable-baselines3.
RLLOSS_ROWS picks rows by a part of their name, and RLLOSS_CONTENDERS contenders by their names, with commas between.
"""

import importlib.util
import itertools
import math
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from subprocess import PIPE, Popen

from tests.benchmarks.harness import speedup

WARMUP, TURNS = 200, 9
# The settings, the frame at which timing starts, the frames of a turn, and the multiple of SBX's speed to reach.
RUNS = {
    "SAC 64": ({"size": 64, "steps": 20}, 800, 400, 1.6),
    "SAC 256": ({"size": 256, "steps": 20}, 400, 100, 1.2),
    "PPO": ({"envs": 16, "steps": 128, "epochs": 10, "batch_size": 256}, 10240, 2048, 1.5),
}
ROWS = {f"{run} on {env}": (env, *each) for run, each in RUNS.items() for env in ("HalfCheetah-v5", "Hopper-v5")}
PEERS = {"SBX": "sbx", "Stable-Baselines3": "stable_baselines3"}
OURS = {
    "rlloss": {},
    "rlloss --no-compile": {"compile": False},
    "rlloss --cudagraphs": {"compile": True, "cudagraphs": True},
}


def register_timed_environment(name, first, frames):
    import gymnasium

    began, count = [time.perf_counter()], itertools.count(-first)

    class Timed(gymnasium.Wrapper):
        def step(self, action):
            if (frame := next(count)) >= 0 and frame % frames == 0:
                print("seconds", time.perf_counter() - began[0], flush=True)
                if not sys.stdin.readline():
                    os._exit(0)
                began[0] = time.perf_counter()
            return super().step(action)

    gymnasium.register("Timed-v0", lambda **_: Timed(gymnasium.make(name)), disable_env_checker=True)


def ours(settings, flags, device):
    from rlloss.recipes import ppo, sac

    common = {"env": "Timed-v0", "frames": 1_000_000, "device": device, "progress": False, "lr": 3e-4, **flags}
    # The peers write no checkpoints, and a contender's clock runs on while it waits for its turn.
    common |= {"out": os.path.join(os.environ["RUNS"], str(os.getpid())), "checkpoint_seconds": math.inf}
    if "epochs" in settings:
        ppo.train(ppo.Config(**common, **settings))
    size = settings["size"]
    sac.train(sac.Config(**common, hidden=(size, size), batch_size=size, steps=settings["steps"], warmup_frames=WARMUP))


def theirs(library, settings, device):
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv

    peer, steps = importlib.import_module(library), settings["steps"]
    env = DummyVecEnv([lambda: gymnasium.make("Timed-v0")] * settings.get("envs", 1))
    if "epochs" in settings:
        options = {"n_steps": steps, "n_epochs": settings["epochs"], "batch_size": settings["batch_size"]}
        model = peer.PPO("MlpPolicy", env, policy_kwargs={"net_arch": [64, 64]}, device=device, **options)
    else:
        options = {
            "train_freq": steps,
            "gradient_steps": steps,
            "batch_size": settings["size"],
            "learning_starts": WARMUP,
        }
        model = peer.SAC("MlpPolicy", env, policy_kwargs={"net_arch": [settings["size"]] * 2}, device=device, **options)
    model.learn(1_000_000)


def seconds_of(process):
    """How long the process took to reach its next pause."""
    return next(float(line.split()[1]) for line in process.stdout if line.startswith("seconds "))


def measure(row, names, device):
    """The seconds of each contender's turns."""
    processes, times = {}, {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as exits:
        env = os.environ | {"RUNS": folder, "OMP_NUM_THREADS": "1"}
        for name in names:
            command = [sys.executable, "-m", __name__, row, name, device]
            processes[name] = exits.enter_context(Popen(command, env=env, stdin=PIPE, stdout=PIPE, text=True))
            seconds_of(processes[name])
        for _, (name, process) in itertools.product(range(TURNS), processes.items()):
            print(file=process.stdin, flush=True)
            times[name].append(seconds_of(process))
    return times


def run(device):
    names = [name for name, package in PEERS.items() if importlib.util.find_spec(package)]
    names += [name for name in OURS if "cudagraphs" not in name or device != "cpu"]
    names = [name for name in names if name in os.environ.get("RLLOSS_CONTENDERS", ",".join(names)).split(",")]
    if not importlib.util.find_spec("mujoco"):
        return print("MuJoCo is not installed.")
    for row in (row for row in ROWS if os.environ.get("RLLOSS_ROWS", "") in row):
        (*_, frames, target), times = ROWS[row], measure(row, names, device)
        print(f"\n{row}: frames per second, and as a multiple of {names[0]}'s")
        for name in names:
            median, low, high = speedup(times, name, names[0])
            line = f"  {name:<22}{TURNS * frames / sum(times[name]):>8.0f} {median:>6.2f}x [{low:.2f}, {high:.2f}]"
            if (name, names[0]) == ("rlloss", "SBX"):
                line += f"  target {target:g}x {'met' if median >= target else 'MISSED'}"
            print(line, flush=True)


if __name__ == "__main__":
    row, name, device = sys.argv[1:]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    env, settings, first, frames, _ = ROWS[row]
    register_timed_environment(env, first, frames)
    if name in OURS:
        ours(settings, OURS[name], device)
    theirs(PEERS[name], settings, device)
