"""Whole runs on HalfCheetah-v5 beside SBX (JAX) and Stable-Baselines3, at equal settings and on one core.

Each contender runs in a process of its own, with an empty compiler cache. They start one after the other, and then take
turns. The environment takes the time, so all are measured alike.
SBX is left out unless it is installed: pip install sbx-rl.
RLLOSS_ROWS picks rows by a part of their name.
"""

import importlib.util
import itertools
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from subprocess import PIPE, Popen

WARMUP, TURNS = 200, 7
# For each row: the settings, the frame at which timing starts, and the frames of a turn.
ROWS = {
    "SAC 64": ({"size": 64, "steps": 20}, 800, 400),
    "SAC 64, an update after every step": ({"size": 64, "steps": 1}, 800, 200),
    "SAC 256": ({"size": 256, "steps": 20}, 400, 100),
    "PPO": ({"envs": 16, "steps": 128, "epochs": 10, "batch_size": 256}, 8192, 2048),
}
NAMES = ["SBX", "Stable-Baselines3", "rlloss", "rlloss --compile", "rlloss --compile, warm cache"]


def register_timed_environment(first, frames):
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

    gymnasium.register("Timed-v0", lambda **_: Timed(gymnasium.make("HalfCheetah-v5")), disable_env_checker=True)


def ours(settings, compile, device):
    from rlloss.recipes import ppo, sac

    common = {"env": "Timed-v0", "frames": 1_000_000, "compile": compile, "device": device, "progress": False}
    common |= {"out": os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"run{os.getpid()}"), "lr": 3e-4}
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
    """Each contender's seconds until timing starts, and those of its turns."""
    processes, starts, times = {}, {}, {name: [] for name in names}
    with tempfile.TemporaryDirectory() as cache, ExitStack() as exits:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
        for name in names:
            command = [sys.executable, "-m", __name__, row, name, device]
            processes[name] = exits.enter_context(Popen(command, env=env, stdin=PIPE, stdout=PIPE, text=True))
            starts[name] = seconds_of(processes[name])
        for _, (name, process) in itertools.product(range(TURNS), processes.items()):
            print(file=process.stdin, flush=True)
            times[name].append(seconds_of(process))
    return starts, times


def run(device):
    from tests.benchmarks.harness import speedup  # It imports torch, which would count in a contender's start.

    names = NAMES if importlib.util.find_spec("sbx") else NAMES[1:]
    for row in (row for row in ROWS if os.environ.get("RLLOSS_ROWS", "") in row):
        (_, first, frames), (starts, times) = ROWS[row], measure(row, names, device)
        cost = {name: sum(times[name]) / (TURNS * frames) for name in names}
        starts = {name: starts[name] - (first - WARMUP) * cost[name] for name in names}
        print(f"\n{row}: frames per second, as a multiple of {names[0]}'s, and seconds to start")
        for name in names:
            line = f"  {name:<30}{1 / cost[name]:>8.0f} " + "{:>6.2f}x [{:.2f}, {:.2f}]".format(
                *speedup(times, name, names[0])
            )
            line += f" {starts[name]:>6.0f} s"
            if "compile" in name:
                line += f"  pays after {(starts[name] - starts['rlloss']) / (cost['rlloss'] - cost[name]):,.0f} frames"
            print(line, flush=True)


if __name__ == "__main__":
    row, name, device = sys.argv[1:]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    settings, first, frames = ROWS[row]
    register_timed_environment(first, frames)
    if name.startswith("rlloss"):
        ours(settings, "compile" in name, device)
    theirs("sbx" if name == "SBX" else "stable_baselines3", settings, device)
