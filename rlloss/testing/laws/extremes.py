"""A loss stays finite where training takes it: at sharp logits, large advantages and ties."""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.testing.entries import changed, filled, pattern
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.laws.likelihoods import likelihoods
from rlloss.testing.laws.targets import check_mass
from rlloss.testing.probe import Probe, failure
from rlloss.testing.report import need
from rlloss.testing.trace import VIEWS, Op

# Nothing among these keeps a 0 from a logarithm, as an added 1e-8 or a clamp does.
UNGUARDED = VIEWS | {"gather", "sum", "mean", "mul", "div", "pow", "square", "rsub", "sub"}
SATURATING = {"softmax": 300.0, "sigmoid": 120.0, "tanh": 20.0, "exp": 200.0}


def _require_finite(e: Experiment, objectives: dict[str, Tensor], when: str, cause: str) -> None:
    for name, x in objectives.items():
        if not x.isfinite() or not e.gradient(x).isfinite().all():
            raise failure(f"{when}, {name if not x.isfinite() else f'the gradient of {name}'} is not finite.", cause)


def _sharpened(size: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x + size * pattern(x).sign()


def _is_bounded(op: Op) -> bool:
    """Whether its argument has been clamped, or has had its maximum taken away."""
    makers = {x.op.name for x in op.inputs[0].ancestors(VIEWS | {"add", "sub", "mul", "div", "neg"}) if x.op}
    return any(word in name for name in makers for word in ("clamp", "max", "min", "logsumexp", "tanh"))


def _logarithms(e: Experiment) -> list[Op]:
    """The saturating operations whose results reach a logarithm unguarded."""
    found = []
    for log in e.base.named("log"):
        summed = log.inputs[0].made_by({"sum", "mean"}) is not None
        for op in (x.op for x in log.inputs[0].ancestors(UNGUARDED) if x.op is not None and x.op.name in SATURATING):
            # The logarithm of a standard deviation is a matter for the network that gives it.
            if op.method is None and (log.method is None or op.name == "softmax") and (summed or op.name != "exp"):
                found.append(op)
    return [op for op in found if op.name == "softmax" or not _is_bounded(op)]


def _weights(e: Experiment) -> list[Op]:
    """The exponentials that weigh a log-probability or an error, and are no likelihood ratios."""
    known, found = likelihoods(e.base), []
    for product in (op for op in e.base.named("mul") if len(op.inputs) == 2 and op.out.edge is not None):
        for op in (x.made_by({"exp"}, VIEWS | {"neg"}) for x in product.inputs if x.edge is None):
            is_difference = op is not None and op.inputs[0].made_by({"sub"}, VIEWS | {"mul", "div"}) is not None
            if op is not None and is_difference and known and not any(x.op in known for x in op.out.ancestors()):
                found.append(op)
    return [op for op in found if not _is_bounded(op)]


def _incentives(e: Experiment) -> dict[str, TensorDictBase]:
    keys = [*e.roles.advantages, *e.roles.rewards]
    large, ties = changed(e.batch, keys, lambda x: 1e3 * pattern(x)), filled(e.roles.ending(e.batch, True), keys, 1.0)
    return (
        {"With advantages and rewards up to 1,000": large, "With all advantages and rewards equal": ties}
        if keys
        else {}
    )


def _check_finite(probe: Probe) -> None:
    e = Experiment(probe, double=False)
    if not all(x.isfinite() for x in e.base.objectives.values()):
        return  # The law "finite" says so.
    logarithms, weights, batches = _logarithms(e), _weights(e), _incentives(e)
    need(logarithms or weights or batches, "it takes no logarithm of a probability, and reads no advantage or reward")
    for op in dict.fromkeys(logarithms):
        _require_finite(
            e,
            e.trace(arguments={op.place: _sharpened(SATURATING[op.name])}).objectives,
            f"When the {op.name} at {op.line} saturates",
            "a logarithm of its result, in place of log_softmax, logsigmoid, logsumexp or a softplus.",
        )
    for op in dict.fromkeys(weights):
        _require_finite(
            e,
            e.trace(arguments={op.place: lambda x: torch.full_like(x, 100.0)}).objectives,
            f"When the weight at {op.line} is exp(100), as a small temperature makes it",
            "an exponential without a ceiling.",
        )
    for when, batch in batches.items():
        cause = "an exponential without a ceiling, or a division by a standard deviation without an epsilon."
        _require_finite(e, e.run(batch), when, cause)


check_extremes = either(_check_finite, watching(check_mass))
