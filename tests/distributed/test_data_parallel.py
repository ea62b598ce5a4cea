"""Two ranks make the update of one process on the joined batch."""

import json
import subprocess
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import rlloss
from rlloss.training.files import read_tensors
from tests.cases import one_case_each
from tests.contract.registry import build
from tests.distributed.launch import on_two_ranks
from tests.support import discrete_actor, make_batch, seeded, value_net

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def two_updates(loss, batch, wrap=lambda loss: loss):
    """Two, because DDP reports a parameter that got no gradient only in the following call."""
    call, optimizer = wrap(loss), torch.optim.SGD(loss.trained_parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        objective = rlloss.total(seeded(call, batch.clone()))
        objective.backward()
        optimizer.step()
    return objective.detach(), loss.state_dict()


def share(case, ranks):
    """The case with only the rows of these ranks unmasked; keeping the shape keeps each row's random draws."""
    loss, batch = build(case)
    position = torch.arange(batch.numel()).reshape(batch.shape)
    first = position < (batch[0].numel() if batch.ndim > 1 else len(batch) // 3)
    masks = [first, ~first & (position < batch.numel() - 2)]
    valid = batch.get(("collector", "mask"), torch.ones_like(first)).reshape(batch.shape)
    return loss, batch.set(("collector", "mask"), valid & torch.stack([masks[rank] for rank in ranks]).any(0))


def ppo(rows):
    torch.manual_seed(0)
    actor = discrete_actor()
    return rlloss.PPOLoss(actor, value_net()), make_batch(10, actor=actor)[rows]


def on_rank(rank, cases):
    found = {"split": two_updates(*ppo(slice(3, None) if rank else slice(3)), DistributedDataParallel)}
    for case in cases:
        try:
            found[case] = two_updates(*share(case, [rank]), DistributedDataParallel)
        except RuntimeError as error:
            found[case] = error
    return found


@pytest.mark.slow
def test_every_loss_under_ddp_with_unequal_shares():
    with torch.device("cpu"):
        # Batch normalisation takes each process's own statistics.
        cases = [case for case in one_case_each(rlloss.Loss) if case not in ("value_based.crossq", "control.xqc")]
        expected = {"split": two_updates(*ppo(slice(None)))} | {
            case: two_updates(*share(case, [0, 1])) for case in cases
        }
    failures = []
    for found in on_two_ranks(on_rank, cases):
        for case in expected:
            try:
                assert not isinstance(found[case], Exception), found[case]
                assert_close(found[case], expected[case], **CLOSE)
            except AssertionError as error:
                failures.append(f"{case}: {error}")
    assert not failures, "\n".join(failures)


RANK_SCRIPT = """
import os, sys, torch
from rlloss.cli import main
from rlloss.training import Run

finish = Run.finish

def also_save_this_replica(run, policy, **results):
    torch.save(policy.state_dict(), f"{run.recipe}-{os.environ['RANK']}.pt")
    return finish(run, policy, **results)

Run.finish = also_save_this_replica
torch.distributed.init_process_group("gloo")
common = "--env Pendulum-v1 --hidden 8 --eval-episodes 1 --no-progress"
sac = f"sac --out sac {common} --warmup-frames 40 --batch-size 8 --save-log"
ppo = f"ppo --out ppo {common} --envs 2 --steps 16"
for flags in (f"{ppo} --frames 128", f"{sac} --frames 80", f"{sac} --frames 120 --resume"):
    assert main(["train", *flags.split()]) == 0
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_torchrun_gives_equal_replicas_their_own_data_and_one_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "ranks.py").write_text(RANK_SCRIPT)
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    result = subprocess.run(
        [sys.executable, *launcher.split(), "ranks.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Return:") == 3
    for recipe, frames in [("ppo", 128), ("sac", 120)]:
        assert_close(*(torch.load(tmp_path / f"{recipe}-{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
        assert json.loads((tmp_path / recipe / "summary.json").read_text())["frames"] == frames
    first, second = (
        rank["buffer"]["rows"]["observation"] for rank in read_tensors(tmp_path / "sac/checkpoint.pt")["ranks"]
    )
    assert len(first) == len(second) == 60
    assert not (first == second).any()
