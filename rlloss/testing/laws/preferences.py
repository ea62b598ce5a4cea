"""What holds for pairs of a ``chosen`` and a ``rejected`` sequence."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.functional.shapes import as_flag
from rlloss.plumbing.entries import scratch
from rlloss.testing.entries import changed, differs
from rlloss.testing.experiment import Experiment, watching
from rlloss.testing.laws.tokens import sequences_in
from rlloss.testing.probe import failure
from rlloss.testing.report import need


def _gradient(e: Experiment, batch: TensorDictBase) -> Tensor:
    return e.gradient(torch.stack([*e.run(batch, steady=True).values()]).sum())


def _own_gradient(e: Experiment) -> Tensor:
    need({("chosen",), ("rejected",)} <= set(sequences_in(e.batch)), "the batch has no chosen and rejected")
    gradient = _gradient(e, e.batch)
    need((gradient.abs() > 1e-6).any(), "no pair has a gradient")
    return gradient


@watching
def check_sides(e: Experiment) -> None:
    own, chosen, rejected = e.once(_own_gradient), e.batch["chosen"], e.batch["rejected"]
    if differs(own, _gradient(e, scratch(e.batch, {"chosen": rejected, "rejected": chosen}))).any():
        return
    need(differs(own, _gradient(e, scratch(e.batch, {"rejected": chosen}))).any(), "the two sides are alike")
    raise failure(
        "With chosen and rejected swapped, the gradient is the same, so neither is preferred.",
        "a sum of the two sides' rewards, in place of their difference.",
    )


@watching
def check_last_token(e: Experiment) -> None:
    own, ids = e.once(_own_gradient), e.batch["chosen", "input_ids"]
    counted = [as_flag(x) for name, x in e.batch["chosen"].items() if name.endswith("mask")]
    need(counted and all(x.shape == ids.shape for x in counted), "it has no masks in the shape of input_ids")
    whole = [key for key, x in e.batch.items(True, True) if x.ndim > 1 and not x.is_floating_point()]
    need(all("mask" in str(key) or "_ids" in str(key) for key in whole), "its labels may be apart from input_ids")

    def notices(where: Tensor) -> bool:
        other = torch.where(where, (ids + 1) % max(int(ids.max()) + 1, 2), ids)
        return bool(differs(own, _gradient(e, changed(e.batch, [("chosen", "input_ids")], lambda _: other))).any())

    if not notices(torch.stack([x & (x.cumsum(1) == x.sum(1, keepdim=True)) for x in counted]).any(0)):
        need(notices(torch.stack(counted).any(0)), "it does not read the chosen tokens")
        raise failure(
            "The last token of a chosen sequence changes nothing, and earlier ones do.",
            "a reward that is read at the wrong position, or a length or a mask that is one too short.",
        )
