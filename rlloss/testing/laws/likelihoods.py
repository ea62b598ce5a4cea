"""What holds for log-probabilities and entropies, wherever a call computes one."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.plumbing.keys import Key
from rlloss.testing.entries import differs, filled, pattern
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.laws.targets import check_targets_are_constant
from rlloss.testing.probe import failure
from rlloss.testing.report import need
from rlloss.testing.trace import VIEWS, Op, Trace, Value

MASKING = VIEWS | {"where", "masked_fill", "pad", "cat"}
TOTALS = MASKING | {"sum", "mul"}


def _sign(op: Op) -> int:
    """1 if ``op`` picks a log-probability out of logits, -1 for minus that, and otherwise 0."""
    if op.name == "cross_entropy":
        return -int(not op.inputs[1].data.is_floating_point() and op.out.data.ndim > 0)
    if op.name == "gather" and (op.dims() or [-1])[0] == op.inputs[0].data.ndim - 1:
        return int(op.inputs[0].made_by({"log_softmax"}, MASKING) is not None)
    if op.name == "log":
        picked = op.inputs[0].made_by({"gather"}, VIEWS | {"add", "clamp"})
        return int(picked is not None and picked.inputs[0].made_by({"softmax"}) is not None)
    if op.name == "sub" and len(op.inputs) == 2:
        return int(all(x.made_by({name}) for x, name in zip(op.inputs, ("gather", "logsumexp"), strict=True)))
    return 0


def likelihoods(trace: Trace) -> dict[Op, int]:
    """The operations whose results are the log-probabilities of actions or tokens, with their signs."""
    picked = {op: sign for op in trace.ops.values() if op.method is None and (sign := _sign(op))}
    return picked | dict.fromkeys(trace.returned_by("log_prob"), 1)


def likelihood_in(value: Value, known: dict[Op, int], through: set[str]) -> int:
    """The sign of the log-probability that ``value`` is made from by these operations, or 0."""
    return next((known[x.op] for x in value.ancestors(through) if x.op in known), 0)


class Incentives(NamedTuple):
    """The entries that tell a policy what was good, and a batch in which each row's own decides that."""

    keys: list[Key]
    batch: TensorDictBase
    size: float

    def of(self, signs: Tensor | float) -> TensorDictBase:
        return filled(self.batch, self.keys, self.size * signs)


def incentives(e: Experiment) -> Incentives:
    keys = [*e.roles.advantages, *e.roles.rewards]
    need(keys, "the batch has no advantage or reward")
    return Incentives(keys, e.roles.ending(e.batch, True), 1.0 if e.roles.advantages else 100.0)


@watching
def check_improvement(e: Experiment) -> None:
    scored = {op: sign for op, sign in likelihoods(e.base).items() if op.out.edge is not None}
    need(scored, "it trains no log-probability")
    given, rows = incentives(e), e.batch.shape.numel()
    need(rows > 2, "the batch has fewer than three rows")
    # The others keep some spread, since a loss may standardise them.
    others = 0.2 * pattern(torch.empty(e.batch.shape, dtype=torch.float64))
    is_first = (torch.arange(rows) == 0).reshape(e.batch.shape)
    worse, better = (e.trace(given.of(others.masked_fill(is_first, x))) for x in (-1.0, 1.0))
    applies = False
    for op, sign in scored.items():
        a, b = worse.ops.get(op.place), better.ops.get(op.place)
        if a is None or b is None or differs(a.out.data, b.out.data).any():
            continue
        change = (sign * (better.gradient(b.out) - worse.gradient(a.out))).flatten()
        if change.abs().max() > 1e-9:
            applies = True
            # Only the changed row is sure to move, and if it is clipped, the others move against it.
            if change.max() > 1.5 * -change.min() and (change[0] > 0):
                raise failure(
                    f"{better.term_of(b.out)} makes an action less likely, at {op.line}, the better it turned out.",
                    "a flipped sign in the objective or the advantage, or a likelihood ratio upside down.",
                )
    need(applies, "no log-probability is weighed by the advantage or the reward")


def _check_weights_are_constant(e: Experiment) -> None:
    known, applies = likelihoods(e.base), False
    for op in (op for op in e.base.named("mul") if len(op.inputs) == 2 and op.method is None):
        through = MASKING | {"sum", "neg", "sub", "exp", "clamp", "mul"}
        for scored, weight in (op.inputs, op.inputs[::-1]):
            if scored.edge is None or weight.data.numel() < 2 or not likelihood_in(scored, known, through):
                continue
            applies = True
            probable = any(x.op in known or (x.op and "softmax" in x.op.name) for x in weight.ancestors())
            if weight.edge is not None and not probable and e.base.gradient(op.out).any():
                raise failure(
                    f"In {e.base.term_of(op.out)}, the weight of a log-probability carries a gradient, at {op.line}.",
                    "an advantage or a weight that is not detached, so that the critic learns to please the actor.",
                )
    need(applies, "no target depends on the reward, and no log-probability has a weight")


check_constants = watching(either(_check_weights_are_constant, check_targets_are_constant))


def is_exp_of(probs: Tensor, logs: Tensor) -> bool:
    """Beside a probability of zero, a mask may have put anything in place of the logarithm."""
    if probs.shape != logs.shape or probs.ndim < 2:
        return False
    wrong = differs(probs, logs.exp(), 1e-5)
    if not wrong.any():
        return True
    is_distribution = not differs(probs.sum(-1), torch.ones_like(probs[..., 0]), 1e-5).any()
    return is_distribution and bool((probs % 1).any()) and not probs[wrong].any()  # A one-hot mask is none.


def entropies(trace: Trace) -> dict[Op, int]:
    """The operations that give an entropy in closed form, or its summands, with their signs."""
    signs = dict.fromkeys(trace.returned_by("entropy"), 1)
    for op in (op for op in trace.named("mul") if len(op.inputs) == 2 and op.method is None):
        for a, b in (op.inputs, op.inputs[::-1]):
            for sign in (sign for sign in (1, -1) if is_exp_of(sign * a.data, b.data)):
                signs[op] = -sign
    return signs


def check_entropies(e: Experiment) -> None:
    signs = entropies(e.base)
    gradients = {op: sign * e.base.gradient(op.out) for op, sign in signs.items()}
    need(any(x.any() for x in gradients.values()), "it trains no entropy")
    for op in (op for op, x in gradients.items() if x.any() and (x >= 0).all()):
        raise failure(
            f"{e.base.term_of(op.out)} rises with the entropy at {op.line}, so it makes the policy less random.",
            "an entropy bonus that is added to the loss instead of subtracted.",
        )


def check_normalization(e: Experiment) -> None:
    users = e.base.named("softmax", "log_softmax", "logsumexp", "cross_entropy", "kl_div", "nll_loss")
    need(users, "it takes no Gaussian sample's log-probability, and no softmax")
    for op in users:
        source = op.inputs[0].made_by({"softmax"})
        if source is not None and source.method is None and (terms := e.terms_moved_by(op, e.base)):
            raise failure(
                f"{terms[0]} passes the probabilities from {source.line} where {op.line} expects logits or their "
                "logarithm.",
                "a network that ends in a softmax, before Categorical(logits=...), cross_entropy or kl_div.",
            )
