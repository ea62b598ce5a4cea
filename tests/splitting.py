"""Batches whose pieces differ in their counts and weights, and one update on them."""

import torch

import rlloss
from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.plumbing.entries import map_leaves
from tests.contract.registry import all_cases, build, example, exemptions

LOSSES = [case for case in all_cases() if isinstance(example(case)[0], rlloss.Loss)]
UNSPLITTABLE = dict.fromkeys(["core.sac_batch_norm_and_dropout", "value_based.crossq"], "BatchNorm1d")
UNSPLITTABLE |= {case: exemptions(case)["micro_batches"] for case in LOSSES if "micro_batches" in exemptions(case)}


def uneven(case):
    """In float64, with five different rows or sequences."""
    loss, batch = build(case)
    rows = torch.cat([batch, build(case, 1)[1], build(case, 2)[1]])
    rows = map_leaves(lambda _, x: x.double() if x.is_floating_point() else x, rows if batch.ndim == 1 else rows[:5])
    generator = torch.Generator().manual_seed(0)
    share = torch.linspace(1.0, 0.3, len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    rows["collector", "mask"] = torch.rand(rows.shape, generator=generator) < share
    rows["priority_weight"] = torch.rand(rows.shape, generator=generator, dtype=torch.float64) / share
    torch.manual_seed(0)
    return loss.double(), rows


def one_update(loss, batch, micro_batches):
    """With draws that do not depend on the batch's shape."""
    update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), micro_batches=micro_batches)
    with ConstantDraws():
        output = update(batch)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in loss.trained_parameters()]
    return output.to_dict(), gradients, list(loss.buffers()), batch.select("td_error", strict=False).to_dict()
