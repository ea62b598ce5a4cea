"""Add what is new to the stored signatures, losses and runs: python -m tests.compatibility.record"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch

import rlloss
from rlloss.recipes.cli import main
from tests.cases import one_case_each
from tests.compatibility.runs import STORED, TINY_RUNS, act, tiny_run
from tests.compatibility.surface import breaks, surface
from tests.contract.registry import build
from tests.support import seeded


def record_signatures():
    path = STORED / "signatures.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    stored |= {name: words for name, words in surface().items() if not breaks(stored.get(name, words), words)}
    lines = [f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(stored.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_losses():
    for case in one_case_each((rlloss.Loss, rlloss.Estimator)):
        if not (path := STORED / "losses" / f"{case}.pt").exists():
            module, batch = build(case)
            module(batch.clone())  # Moves the running statistics away from their initial values.
            state = {name: x.clone() for name, x in module.state_dict().items()}
            output = seeded(module, batch.clone()).select(*module.out_keys).detach().to_dict()
            torch.save({"state": state, "batch": batch.to_dict(), "output": output}, path)


def record_runs():
    for recipe in TINY_RUNS:
        if not (path := STORED / "runs" / f"{recipe}.zip").exists():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                assert main(tiny_run(recipe, Path("run"))) == 0
                for picture in Path("run").glob("*.png"):
                    picture.unlink()
                torch.save(act(Path("run")), "action.pt")
                shutil.make_archive(str(path.with_suffix("")), "zip")


if __name__ == "__main__":
    for name in ("losses", "runs"):
        (STORED / name).mkdir(parents=True, exist_ok=True)
    record_signatures()
    record_losses()
    record_runs()
