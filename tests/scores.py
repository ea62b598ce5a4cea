"""Repeat the runs of docs/scores.md, by the commands in its tables: python -m tests.scores [PART OF A COMMAND]

They go to runs/scores, where finished ones are kept. All of them take many hours of one core.
"""

import re
import sys
from pathlib import Path

import numpy as np

from rlloss.cli import main
from tests.mediocre_logs import record

OUT = Path("runs/scores")
HOPPER_LOG = "sac --env Hopper-v5 --frames 80000 --hidden 64 64 --batch-size 128 --warmup-frames 5000 --alpha 0.2"
SHORTHANDS = {
    "PENDULUM": f"--data {OUT}/pendulum.npz --env Pendulum-v1 --no-scale-actions",
    "HOPPER": f"--data {OUT}/hopper/experience.npz --env Hopper-v5 --eval-episodes 20",
    "ROOMS": "--env MiniGrid-MultiRoom-N4-S5-v0 --preset minigrid --frames 500000 --compile",
    "MUJOCO": "--preset mujoco",
    "CHEETAH": "--env HalfCheetah-v5 --preset mujoco --frames 100000 --compile",
    "DMC": "--preset dmc --compile --eval-episodes 20",
    "PIXELS": "--pixels --channels 8 --action-repeat 2 --frames 10000 --updates-per-frame 0.3 --compile "
    "--eval-episodes 20",
    "FELL": "--terminated tests.hopper:fell",
}
# Runs that have no row on the page yet, with their numbers of seeds.
UNMEASURED = {
    "xqc --env Hopper-v5 MUJOCO --frames 50000 --compile": 3,
    "xqc --env HalfCheetah-v5 MUJOCO --frames 50000 --compile": 3,
    "xqc --env dm_control/cheetah-run-v0 DMC --frames 50000": 1,
}


def rows():
    """Each command on the page or still to be measured, and how many seeds it has."""
    page = (Path(__file__).parents[1] / "docs" / "scores.md").read_text()
    found = re.findall(r"^\| `(.+?)` \| (.+?) \|", page, re.MULTILINE)
    return UNMEASURED | {command: seeds.count(", ") + 1 for command, seeds in found}


def arguments(command):
    return " ".join(SHORTHANDS.get(word, word) for word in command.split()).split()


def train(flags, folder):
    resume = ["--resume"] if (folder / "config.json").exists() else []
    if not (folder / "summary.json").exists() and main(["train", *flags, "--out", str(folder), *resume]):
        sys.exit(1)


if __name__ == "__main__":
    chosen = {command: seeds for command, seeds in rows().items() if "".join(sys.argv[1:2]) in command}
    (OUT / "runs").mkdir(parents=True, exist_ok=True)
    np.savez(OUT / "pendulum.npz", **record("Pendulum-v1")[0])
    if any("HOPPER" in command for command in chosen):
        train([*HOPPER_LOG.split(), "--save-log", "--compile"], OUT / "hopper")
    for command, seeds in chosen.items():
        for seed in range(seeds):
            folder = OUT / "runs" / re.sub(r"\W+", "-", command) / f"seed{seed}"
            train([*arguments(command), "--seed", str(seed)], folder)
    sys.exit(main(["compare", str(OUT / "runs"), "--picture", str(OUT / "curves.png")]))
