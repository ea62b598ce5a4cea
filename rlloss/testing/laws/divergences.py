"""What holds for a divergence from a reference, whether it is exact or estimated from samples."""

from rlloss.testing.entries import differs, filled
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.laws.likelihoods import MASKING, TOTALS, is_exp_of, likelihood_in, likelihoods
from rlloss.testing.probe import failure
from rlloss.testing.report import need
from rlloss.testing.trace import Op, Value

PLUS = "a plus in a log-ratio, which is a difference."


def _check_own_samples(e: Experiment) -> None:
    drawn = {id(op.method.distribution): op.out for op in e.base.returned_by("sample") if op.method}
    scored = [op for op in e.base.returned_by("log_prob") if op.method and id(op.method.distribution) in drawn]
    scored = [op for op in scored if op.out.edge and any(x in drawn.values() for x in op.out.ancestors())]
    need(scored, "it has no divergence, and no log-probability of a sample without a gradient")
    for op in scored:
        gradient = e.base.gradient(op.out)
        if len(op.out.data.unique()) > 2 and gradient.all() and not differs(gradient.min(), gradient.max(), 1e-12):
            raise failure(
                f"{e.base.term_of(op.out)} gives every sample's log-probability the same weight, at {op.line}, and "
                "no gradient passes through the sample, so its expected gradient is zero.",
                "sample() in place of rsample().",
            )


def _written_out(e: Experiment) -> dict[Op, int]:
    """The products ``p * (log p - log q)`` over all actions, with their signs."""
    signs = {}
    for op in (op for op in e.base.named("mul") if len(op.inputs) == 2 and op.method is None):
        for probs, other in (op.inputs, op.inputs[::-1]):
            pair = other.made_by({"add", "sub"})
            if pair is None or [x.made_by({"log_softmax"}, MASKING) is not None for x in pair.inputs] != [True, True]:
                continue
            sides = [is_exp_of(probs.data, x.data) for x in pair.inputs]
            if any(sides) and pair.name == "add" and e.base.gradient(op.out).any():
                raise failure(f"{e.base.term_of(op.out)} adds two policies' log-probabilities, at {pair.line}.", PLUS)
            if sum(sides) == 1:
                signs[op] = 1 if sides[0] else -1
    return signs


def _check_divergences(e: Experiment) -> None:
    signs = dict.fromkeys(e.base.returned_by("kl_divergence"), 1) | _written_out(e)
    gradients = {op: sign * e.base.gradient(op.out) for op, sign in signs.items()}
    need(any(x.any() for x in gradients.values()), "it trains no divergence")
    for op in (op for op, x in gradients.items() if x.any() and (x <= 0).all()):
        raise failure(f"{e.base.term_of(op.out)} falls as the divergence at {op.line} rises.", "a flipped sign.")


def _check_log_ratios(e: Experiment) -> None:
    known = likelihoods(e.base)
    stored = [x for key, x in e.batch.items(True, True) if "log" in str(key) and "prob" in str(key)]

    def is_reference(value: Value, through: set[str] = TOTALS) -> bool:
        first = value.origin(MASKING).data
        is_stored = any(x.shape == first.shape and x.equal(first) for x in stored)
        return value.edge is None and (is_stored or likelihood_in(value, known, through) == 1)

    for op in (op for op in e.base.named("add") if len(op.inputs) == 2 and op.method is None):
        for own, other in (op.inputs, op.inputs[::-1]):
            is_own = own.edge is not None and likelihood_in(own, known, MASKING) == 1
            if is_own and is_reference(other, MASKING) and e.base.gradient(op.out).any():
                term = e.base.term_of(op.out)
                raise failure(f"{term} adds a log-probability to a reference's, at {op.line}.", PLUS)
    # Only for tokens: the log-probabilities of an action's components do add up.
    for op in e.base.named("exp") if e.roles.now("input_ids") else ():
        pair = op.inputs[0].made_by({"add"})
        if pair is not None and [is_reference(x, MASKING) for x in pair.inputs] == [True, True]:
            for term in (name for name in e.base.objectives if e.base.reaches(op.out, name)):
                raise failure(f"An importance weight in {term} is a product of probabilities, at {pair.line}.", PLUS)

    ratios = {
        op: 1 - 2 * side
        for op in e.base.named("sub")
        for side in (0, 1)
        if len(op.inputs) == 2 and op.method is None and is_reference(op.inputs[1 - side])
        if op.inputs[side].edge is not None and likelihood_in(op.inputs[side], known, TOTALS) == 1
    }
    need(ratios, "it compares no log-probability with a reference's")
    neutral = filled(e.batch, [*e.roles.advantages, *e.roles.rewards], 0.0)
    for op, sign in ratios.items():
        traces = [e.trace(neutral, {op.place: lambda x, to=to: x - x.detach() + to}) for to in (-2.0, 0.0, 2.0)]
        low, middle, high = (sign * trace.gradient(trace.ops[op.place].out) for trace in traces)
        term = e.base.term_of(op.out)
        if middle.any() and (middle >= 0).all() and not (differs(low, middle) | differs(middle, high)).any():
            raise failure(
                f"The gradient of {term} ignores the reference in the log-ratio at {op.line}. On the policy's own "
                "samples, it is zero on average.",
                "log pi - log pi_ref as a loss. Subtract it from the reward, or use ratio - 1 - log(ratio).",
            )
        if not middle.any() and (sign * (high - low) < -1e-12).any() and (sign * (high - low) <= 0).all():
            raise failure(f"{term} pushes the policy away from the reference at {op.line}.", "a flipped sign.")


check_regularizers = watching(either(_check_own_samples, _check_divergences, _check_log_ratios))
