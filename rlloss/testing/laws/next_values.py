"""What holds for the networks behind a bootstrapped target."""

from torch import nn

from rlloss.networks.targets import Target as TargetNetwork
from rlloss.plumbing.freezing import walk
from rlloss.testing.adapters import BorrowedLoss
from rlloss.testing.borrowing import variables
from rlloss.testing.entries import differs, disturbed
from rlloss.testing.experiment import Experiment
from rlloss.testing.laws.targets import Target, Targets
from rlloss.testing.probe import failure
from rlloss.testing.report import need
from rlloss.testing.trace import VIEWS, Op

# What is behind one of these is a logit or a feature, and no value.
TRANSFORMS = {"linear", "matmul", "bmm", "baddbmm", "einsum", "softmax", "log_softmax", "logsumexp", "tanh", "exp"}


def _heads(e: Experiment) -> dict[Target, list[Op]]:
    """For each target, the layers whose outputs for the next state go into it as they are."""
    t, found = e.once(Targets), {}
    following = e.trace(disturbed(t.batch, e.roles.next_states))
    for target in (target for target in t.found if not target.is_distribution):
        value = target.meeting.dependent(t.base)
        ops = {x.op for x in value.ancestors() if x.op is not None}
        inner = {x.op for op in ops if op.name in TRANSFORMS for each in op.inputs for x in each.ancestors()}
        heads = [op for op in ops - inner if op.name == "linear" and op.place in following.ops]
        found[target] = [op for op in heads if differs(op.out.data, following.ops[op.place].out.data).any()]
    need(any(found.values()), "no target bootstraps from a network's last layer")
    return {target: heads for target, heads in found.items() if heads}


def check_next_values(e: Experiment) -> None:
    t = e.once(Targets)
    need(not any("cost" in str(key) for key in e.roles.rewards), "its rewards are costs")
    for target, heads in e.once(_heads).items():
        # Scaled as well, since a dueling head takes its mean away.
        higher, larger = (
            target.read(e.trace(t.batch, dict.fromkeys([op.place for op in heads], edit), only=[target.meeting.place]))
            - target.read(t.base)
            for edit in (lambda x: x + 0.1, lambda x: 2 * x)
        )
        rises = (higher > 1e-9).any() or ((higher > -1e-9).all() and (larger.abs() > 1e-9).any())
        ancestors = {x.op for x in target.meeting.dependent(t.base).ancestors() if x.op is not None}
        is_standardized = any(op.name in ("std", "var") for op in ancestors)
        if not rises and not is_standardized:
            raise failure(
                f"{target} does not rise with the next state's values, from {heads[0].line}.",
                "argmax in place of max, or a flipped sign.",
            )
        for op in (op for op in ancestors if op.name in ("min", "amin", "argmin") and len(op.inputs) == 1):
            head, scores = op.inputs[0].made_by({"linear"}, VIEWS | {"masked_fill"}), op.inputs[0].data
            stored = [e.batch[key] for key in e.roles.now("action")]
            is_choice = bool(stored) and not stored[0].is_floating_point() and scores.ndim == e.batch.ndim + 1
            picks = [x for x in t.base.named("gather") if x.inputs[0].data.shape == scores.shape]
            if head in heads and is_choice and picks and op.dims() == [scores.ndim - 1]:
                raise failure(f"{target} takes the worst next action, at {op.line}.", "min in place of max.")


def _shapes(module: nn.Module) -> list[object]:
    return [p.shape for p in nn.Module.parameters(module)]


def check_target_networks(e: Experiment) -> None:
    t, module = e.once(Targets), e.probe.module
    used = {id(x.tensor) for op in t.base.ops.values() for x in op.inputs}
    held: dict[str, nn.Module] = {name: x for name, x in module.named_modules() if isinstance(x, TargetNetwork)}
    held = {name: x for name, x in held.items() if used.isdisjoint(map(id, [*x.buffers(), *x.parameters()]))}
    trained = [x for x in walk(module) if any(p.requires_grad and id(p) in used for p in nn.Module.parameters(x))]
    if isinstance(module, BorrowedLoss):
        seen = set(walk(e.probe.original))
        named = {name: x for name, x in variables(module.adapted.function).items() if isinstance(x, nn.Module)}
        held = {
            name: x for name, x in named.items() if seen.isdisjoint(walk(x)) and _shapes(x) in map(_shapes, trained)
        }
        held = {
            name: x
            for name, x in held.items()
            if "targ" in name.lower() or not any(p.requires_grad for p in x.parameters())
        }
    for target, heads in e.once(_heads).items():
        own = {id(x.tensor) for x in target.meeting.other(t.base).ancestors()}
        for name in held if all(id(op.inputs[1].origin().tensor) in own for op in heads) else ():
            raise failure(
                f"{target} comes from the network that it trains, and {name} is never used.",
                "the online network in place of the target network.",
            )
