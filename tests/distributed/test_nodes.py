"""The manual's commands for several machines, as two nodes on this one, and an environment that fails on one rank."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

from rlloss.recipes import RunError, ppo
from rlloss.training.files import read_json, read_tensors
from tests.distributed.launch import on_two_ranks
from tests.recipes.test_manuals_recipe import SOURCE

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text().replace("\\\n", "")
START, RESUME = re.findall(r"^torchrun (--nnodes .*)$", PAGE, re.MULTILINE)
SMALL_SAC = "--hidden 8 --warmup-frames 40 --batch-size 8 --updates-per-frame 0.25"
PATIENCE = 600


@contextmanager
def two_nodes(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = command.replace("$FIRST", "127.0.0.1").replace("29500", str(free.getsockname()[1]))
    nodes = []
    try:
        for node in "01":
            arguments = [sys.executable, "-m", "torch.distributed.run", *shlex.split(command.replace("$NODE", node))]
            with (folder / f"node{node}.txt").open("w") as printed:
                options = {"cwd": folder, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
                nodes.append(psutil.Popen(arguments, stdout=printed, stderr=subprocess.STDOUT, **options))
        yield nodes
    finally:
        for node in nodes:
            if node.poll() is None:
                kill(node)


def kill(node):
    for process in (node, *node.children(recursive=True)):
        process.kill()
    node.wait()


def adam_steps(checkpoint):
    return int(checkpoint["shared"]["optimizer"]["state"][0]["step"])


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize(
    ("recipe", "flags", "batch", "updates", "killed"),
    [("sac", SMALL_SAC, 2 * 20, 5, 1), ("own.py", "", 2 * 8 * 128, 16, 0)],
    ids=["built in", "own"],
)
def test_a_run_on_two_nodes_resumes_after_one_was_killed(recipe, flags, batch, updates, killed, tmp_path):
    (tmp_path / "own.py").write_text(SOURCE)
    start, resume = (command.replace(" sac ", f" {recipe} ") for command in (START, RESUME))
    run, deadline = tmp_path / "runs/nodes", time.monotonic() + PATIENCE

    def printed(node):
        return (tmp_path / f"node{node}.txt").read_text()

    flags += " --frames 10000000 --checkpoint-seconds 0 --eval-episodes 1 --no-progress"
    with two_nodes(f"{start} {flags}", tmp_path) as nodes:
        while not (run / "policy.pt").exists() or read_tensors(run / "policy.pt")["frames"] < 2 * batch:
            assert all(node.poll() is None for node in nodes) and time.monotonic() < deadline, printed(0) + printed(1)
            time.sleep(0.2)
        kill(nodes[killed])
        assert nodes[1 - killed].wait(PATIENCE) != 0
    assert "rlloss: Another process of the run has stopped" in printed(1 - killed), printed(1 - killed)

    before = read_tensors(run / "checkpoint.pt")
    frames = before["frames"] + 2 * batch
    with two_nodes(f"{resume} --frames {frames}", tmp_path) as nodes:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0], printed(0) + printed(1)
    after = read_tensors(run / "checkpoint.pt")
    assert read_json(run / "summary.json")["frames"] == frames
    assert adam_steps(after) == adam_steps(before) + 2 * updates
    if recipe == "sac":
        old, new = ([rank["buffer"]["rows"]["observation"] for rank in x["ranks"]] for x in (before, after))
        assert [len(rows) for rows in new] == [frames // 2] * 2 and not torch.equal(*new)
        assert_close([rows[: before["frames"] // 2] for rows in new], old, rtol=0, atol=0)


def train_until_the_second_ranks_environment_fails(rank, folder):
    options = {"env_kwargs": {"fault": "raises" if rank == 1 else None}, "envs": 2, "steps": 10, "hidden": (4,)}
    with pytest.raises(RunError) as raised:
        ppo.train(ppo.Config(env="tests.recipes.toys:Quiz-v0", frames=400, out=folder, progress=False, **options))
    return str(raised.value)


def test_an_environment_that_fails_on_one_rank_leaves_a_checkpoint(tmp_path):
    """It fails at its 35th step, so after three batches of both ranks."""
    for message in on_two_ranks(train_until_the_second_ranks_environment_fails, tmp_path):
        assert "the simulator has gone" in message and "after frame 120" in message
    assert read_tensors(tmp_path / "checkpoint.pt")["frames"] == 120
