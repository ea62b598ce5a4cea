"""XQC and PQN, against plain computations."""

import copy

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss.functional import project
from tests.contract.cases.control import support, xqc
from tests.contract.cases.value_based import choices, q_net
from tests.support import gradients, seeded


def test_xqcs_critics_and_targets_normalise_the_joint_batch_and_the_rest_uses_running_statistics():
    loss, batch = xqc()
    batch, actor, critics = batch.reshape(-1), loss["actor"].actor, loss["qvalue"].critics
    slow = loss["qvalue"].estimator.critics.target.module
    for p in critics.parameters():
        p.data *= 1.3
    before, after = copy.deepcopy(slow.state_dict()), batch["next"].clone()
    plain_actor, online, target = copy.deepcopy((actor, critics, slow))

    out = seeded(loss, batch.clone())

    after["observation"] = torch.where(after["terminated"], batch["observation"], after["observation"])
    with torch.no_grad():
        action, log_prob = seeded(plain_actor.eval().get_dist(after).draw)
        both = torch.cat([batch["observation"], after["observation"]]), torch.cat([batch["action"], action])
        probs = torch.stack([member.train()(*both)[12:].softmax(-1) for member in target.networks], 1)
        lower = probs[torch.arange(12), (probs @ support()).argmin(-1)]
        atoms = after["reward"] + 0.99 * ~after["terminated"] * (support() - 0.3 * log_prob[:, None])
    wanted = project(atoms, lower, support())
    expected = sum(torch.nn.functional.cross_entropy(member(*both)[:12], wanted) for member in online.networks)
    assert_close(out["loss_qvalue"], expected)
    assert_close(gradients(out["loss_qvalue"], critics.parameters()), gradients(expected, online.parameters()))

    action, log_prob = plain_actor.train().get_dist(batch).draw()
    q = torch.stack([member.eval()(batch["observation"], action).softmax(-1) @ support() for member in online.networks])
    assert_close(out["loss_actor"], (0.3 * log_prob - q.amin(0)).mean())
    assert_close(
        [x.state_dict() for x in (actor, critics, slow)], [plain_actor.state_dict(), online.state_dict(), before]
    )


def test_pqn_fits_pengs_return_as_it_was_before_the_updates():
    q, batch = q_net(), choices(7)
    loss, after = rlloss.PQNLoss(q, gamma=0.9), batch["next"]
    best = q.module(after["observation"]).detach().masked_fill(~after["action_mask"], -torch.inf).amax(-1)
    returns = torch.zeros(7)
    for t in reversed(range(7)):
        future = best[t] if t == 6 or after["done"][t] else 0.35 * best[t] + 0.65 * returns[t + 1]
        returns[t] = after["reward"][t] + (0.0 if after["terminated"][t] else 0.9 * future)
    with pytest.raises(KeyError, match="before shuffling"):
        loss(batch.exclude("value_target"))

    rows = loss.estimator(batch)[order := torch.randperm(7)]
    for p in q.parameters():
        p.data *= 2

    values = q.module(rows["observation"])[torch.arange(7), rows["action"]]
    assert_close(loss(rows)["loss_qvalue"], (values - returns[order]).square().mean())
