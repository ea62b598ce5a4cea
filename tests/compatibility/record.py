"""Add what is new to the stored signatures, losses and runs: python -m tests.compatibility.record

It writes new files only.
"""

import contextlib
import json
import shutil
import tempfile
from collections import ChainMap
from pathlib import Path

import torch

import rlloss
from rlloss.cli import main
from tests.cases import one_case_each
from tests.compatibility.runs import STORED, TINY_RUNS, act, has_trained, stored_runs, tiny_run
from tests.compatibility.surface import breaks, stored_signatures, surface
from tests.contract.registry import build
from tests.support import seeded


def record_signatures():
    recordings = stored_signatures()
    stored = ChainMap(*reversed(recordings))
    new = {name: words for name, words in surface().items() if stored.get(name) != words}
    new = {name: words for name, words in new.items() if not breaks(stored.get(name, words), words)}
    if new:
        lines = [f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(new.items())]
        (STORED / "signatures" / f"{len(recordings) + 1:03}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _used(case):
    module, batch = build(case)
    module(batch.clone())  # Moves the running statistics away from their initial values.
    return module, batch


def _output(module, batch):
    return seeded(module, batch.clone()).select(*module.out_keys).detach().to_dict()


def record_losses():
    for case in one_case_each((rlloss.Loss, rlloss.Estimator)):
        if not (path := STORED / "losses" / f"{case}.pt").exists():
            module, batch = _used(case)
            state = {name: x.clone() for name, x in module.state_dict().items()}
            torch.save({"state": state, "batch": batch.to_dict(), "output": _output(module, batch)}, path)


def record_pickles():
    for case in one_case_each((rlloss.Loss, rlloss.Estimator)):
        if not (path := STORED / "pickles" / f"{case}.pt").exists():
            module, batch = _used(case)
            content = {"module": module, "batch": batch.to_dict(), "shape": tuple(batch.shape)}
            twin = _used(case)[0]
            out = seeded(twin, batch.clone())
            content["output"] = out.select(*module.out_keys).detach().to_dict()
            if isinstance(module, rlloss.Loss):
                rlloss.total(out).backward()
                content["gradients"] = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
            torch.save(content, path)


def _is_stored_trained(name):
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(STORED / "runs" / name, folder)
        return has_trained(Path(folder) / "run")


def record_runs():
    for recipe in TINY_RUNS:
        names = [name for name, of in stored_runs().items() if of == recipe]
        if any(map(_is_stored_trained, names)):
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            assert main(tiny_run(recipe, Path("run"))) == 0
            assert has_trained(Path("run"))
            for picture in Path("run").glob("*.png"):
                picture.unlink()
            torch.save(act(Path("run")), "action.pt")
            shutil.make_archive(str(STORED / "runs" / (f"{recipe}.{len(names) + 1}" if names else recipe)), "zip")


if __name__ == "__main__":
    for name in ("signatures", "losses", "pickles", "runs"):
        (STORED / name).mkdir(parents=True, exist_ok=True)
    record_signatures()
    record_losses()
    record_pickles()
    record_runs()
