"""Repeat the runs of docs/scores.md, by the commands in its tables: python -m tests.scores [WORDS OF A COMMAND]

They go to runs/scores, where finished ones are kept. All of them take many hours of one core.
"""

import re
import subprocess
import sys
from pathlib import Path

from rlloss.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "scores.md"
OUT = Path("runs/scores")


def rows():
    """What follows `rlloss train` in each command on the page, and how many seeds it has."""
    found = re.findall(r"^\| `rlloss train (.+?)` \| (.+?) \|", PAGE.read_text(), re.MULTILINE)
    return {command: seeds.count(", ") + 1 for command, seeds in found}


def logs():
    """The page's commands that make a log, by the path that each ends with."""
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    commands = [block.replace("\\\n", "").split() for block in blocks]
    return {words[-1]: " ".join(words) for words in commands}


def train(flags, folder):
    resume = ["--resume"] if (folder / "config.json").exists() else []
    if not (folder / "summary.json").exists() and main(["train", *flags, "--out", str(folder), *resume]):
        sys.exit(1)


def make_log(command):
    match command.split():
        case ["rlloss", "train", *flags, "--out", folder]:
            train(flags, Path(folder))
        case [_python, *arguments]:
            subprocess.run([sys.executable, *arguments], check=True)


if __name__ == "__main__":
    chosen = {command: seeds for command, seeds in rows().items() if "".join(sys.argv[1:2]) in command}
    (OUT / "runs").mkdir(parents=True, exist_ok=True)
    for path, command in logs().items():
        if any(path in row for row in chosen):
            make_log(command)
    for command, seeds in chosen.items():
        for seed in range(seeds):
            train([*command.split(), "--seed", str(seed)], OUT / "runs" / re.sub(r"\W+", "-", command) / f"seed{seed}")
    sys.exit(main(["compare", str(OUT / "runs"), "--picture", str(OUT / "curves.png")]))
