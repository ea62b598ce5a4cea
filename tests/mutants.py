"""How many mechanical mistakes in the built-in terms and estimators does the test kit catch?

    python -m tests.mutants [MODULE ...]

Each mutant changes one place. The kit's checks then run on the contract's cases that reach that line, and
``check_learning`` on the learners that do. One that survives both then meets ``check_equivalent`` with each
independent reference that reaches the line, and is counted apart. A mutant that changes no objective, target or
gradient, or that makes the plain call raise, says nothing about the kit and is not counted.
"""

import ast
import copy
import importlib
import pkgutil
import sys
import types
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from rlloss.batch import episodes
from rlloss.batch.chaining import trusting_order
from rlloss.testing import Problem, check_equivalent, check_learning
from rlloss.testing.catalog import ESTIMATOR_CHECKS, LOSS_CHECKS
from rlloss.testing.probe import Probe, Result, difference, isolated
from rlloss.testing.problems import TASKS, World
from rlloss.testing.report import NotApplicable
from rlloss.testing.token_problems import token_batch
from tests.contract.registry import all_cases, build, exemptions
from tests.learners import LEARNERS
from tests.testing.references import REFERENCES, reference_for

TARGET, MOST_CASES, MOST_LEARNERS = 0.95, 3, 3
OPPOSITES = {"amin": "amax", "amax": "amin", "argmax": "argmin", "min": "max", "max": "min", "minimum": "maximum"}
OPPOSITES |= {"maximum": "minimum", "clamp_min": "clamp_max"}
# Checks of plumbing, which these mutations cannot break, and which take most of the time.
SLOW = {"copies", "device", "renaming", "keys", "float64", "reduction", "batch", "parameters", "backward", "metrics"}
SLOW |= {"micro_batches"}
OTHER_TERMS = [f"language.{x}" for x in ("surrogates", "divergences", "preferences", "supervised", "value")]
OTHER_TERMS += [f"algorithms.{x}" for x in ("mpo", "qmix", "fql", "tdmpc2.terms", "pqn")]
#: Mutants that are as right as the original, and differ from it only for a given seed.
EQUIVALENT = {
    # The noise is a zero-mean Gaussian that is clamped symmetrically, so minus it has the same distribution.
    "action - (noise * (self.high - self.low) / 2).to(action.dtype)",
}
ALONE, COMPARED, SURVIVED = "caught by the laws and problems", "caught by a reference", "survived"


def mutations(node):
    """The kind and the new source of each mutation of one expression."""
    text, new = ast.unparse, copy.deepcopy(node)
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            new.op = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
            yield "sign", text(new)
        case ast.UnaryOp(op=ast.USub(), operand=operand) if not isinstance(operand, ast.Constant):
            yield "sign", text(operand)
        case ast.Attribute(attr=name) if name in OPPOSITES:
            new.attr = OPPOSITES[name]
            yield "min and max", text(new)
        case ast.Call(func=ast.Attribute(attr="clamp"), keywords=[keyword]):
            new.keywords[0].arg = OPPOSITES[keyword.arg]
            yield "min and max", text(new)
        case ast.Call(func=ast.Name(id="stop_gradient" | "frozen" as name), args=[argument]):
            yield name, text(argument)
        case ast.Call(func=ast.Attribute(value=owner, attr="transition" | "cuts" as name), args=[rows, like]):
            arguments = f"({text(rows)}, {text(owner)}.tensor_keys, {text(like)})"
            swapped = f"(lambda x: (x[0], EPISODES.read_done{arguments}, x[2]))({text(node)})"
            yield "done and terminated", swapped if name == "transition" else f"EPISODES.read_terminated{arguments}"


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def functions_of(module):
    owners = [module, *(x for x in vars(module).values() if isinstance(x, type))]
    members = [getattr(x, "fget", x) for owner in owners for x in vars(owner).values()]
    functions = [getattr(x, "__wrapped__", x) for x in members]
    return [x for x in functions if isinstance(x, types.FunctionType) and x.__code__.co_filename == module.__file__]


@contextmanager
def mutated(module, node, replacement):
    class Swap(ast.NodeTransformer):
        def visit(self, other):
            if ast.dump(other, include_attributes=True) == ast.dump(node, include_attributes=True):
                return ast.parse(replacement, mode="eval").body
            return self.generic_visit(other) if getattr(other, "end_lineno", node.lineno) >= node.lineno else other

    tree = Swap().visit(ast.parse(Path(module.__file__).read_text()))
    codes = {x.co_qualname: x for x in code_objects(compile(ast.fix_missing_locations(tree), module.__file__, "exec"))}
    before = {function: function.__code__ for function in functions_of(module)}
    vars(module)["EPISODES"] = episodes
    for function, code in before.items():
        function.__code__ = codes[code.co_qualname]
    try:
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


def from_learner(name):
    builder, actions, _ = LEARNERS[name]
    torch.manual_seed(0)
    learner, world = builder(Problem(actions != "continuous")), World(list(TASKS)[:7], actions == "discrete")
    with torch.no_grad():
        batch = token_batch(learner) if actions == "tokens" else world.rollout(16, 4, world.act_randomly)
    if learner.prepare is not None:
        learner.prepare(batch)
    return learner.loss, batch


def meaning(make):
    """The objectives or targets of a new module, and their gradients."""
    probe = Probe(*make())
    outputs, gradients, _ = probe.baseline
    return Result(outputs if probe.is_estimator else probe.objectives(outputs), gradients, {})


def lines_and_meaning(make, files):
    lines = set()

    def trace(frame, event, _):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename in files else None

    sys.settrace(trace)
    try:
        return lines, meaning(make)
    finally:
        sys.settrace(None)


def catches(name):
    try:
        if name in LEARNERS:
            check_learning(LEARNERS[name].build, LEARNERS[name].actions, **LEARNERS[name].options)
        else:
            probe = Probe(*build(name))
            # Not through check_loss, which would go on after the first failure, and then shrink the batch.
            with isolated(), trusting_order():
                for law, check in (ESTIMATOR_CHECKS if probe.is_estimator else LOSS_CHECKS).items():
                    with suppress(NotApplicable):
                        if law not in SLOW and law not in exemptions(name):
                            check(probe)
    except AssertionError:
        return True
    return False


def differs_from_reference(name):
    try:
        check_equivalent(*reference_for(name))
    except AssertionError:
        return True
    return False


def verdict(subjects, reaching, references):
    """Of the mutant in force. Estimators' cases come first, then small losses, learners and references."""
    changed = {False: [], True: []}
    for name in reaching:
        make, _, expected = subjects[name]
        if len(tried := changed[name in LEARNERS]) < (MOST_LEARNERS if name in LEARNERS else MOST_CASES):
            try:
                if not difference(expected, meaning(make)):
                    continue
            except Exception:
                return "raises"
            tried.append(name)
            if catches(name):
                return ALONE
    if any(differs_from_reference(name) for name in references):
        return COMPARED
    return SURVIVED if any(changed.values()) else "changes nothing"


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    packages = [importlib.import_module(f"rlloss.{name}") for name in ("terms", "estimators")]
    modules = [
        importlib.import_module(x.name) for p in packages for x in pkgutil.iter_modules(p.__path__, f"{p.__name__}.")
    ]
    modules += [importlib.import_module(f"rlloss.{name}") for name in OTHER_TERMS]
    modules = [x for x in modules if not sys.argv[1:] or x.__name__.removeprefix("rlloss.") in sys.argv[1:]]
    makers = {case: partial(build, case) for case in all_cases() if not case.startswith("real_networks")}
    makers |= {name: partial(from_learner, name) for name in LEARNERS}
    files = {module.__file__ for module in modules}
    subjects = {name: (make, *lines_and_meaning(make, files)) for name, make in makers.items()}
    order = sorted(
        subjects, key=lambda x: (x in LEARNERS, "value_estimate" not in subjects[x][2].outputs, len(subjects[x][1]))
    )
    compared = {name: lines_and_meaning(lambda name=name: reference_for(name)[::2], files)[0] for name in REFERENCES}
    for name in REFERENCES:  # One that differs already would catch every mutant.
        check_equivalent(*reference_for(name))
    counts = Counter()
    for module in modules:
        for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
            for kind, replacement in mutations(node):
                line, result = (module.__file__, node.lineno), "equivalent"
                if replacement not in EQUIVALENT:
                    reaching = [name for name in order if line in subjects[name][1]]
                    with mutated(module, node, replacement):
                        result = verdict(subjects, reaching, [name for name in compared if line in compared[name]])
                counts[result] += 1
                if result in (COMPARED, SURVIVED, "equivalent"):
                    print(f"{module.__name__}:{node.lineno} {result} ({kind}): {replacement}", flush=True)
        print(f"After {module.__name__}: {dict(counts)}", flush=True)
    alone, caught = counts[ALONE], counts[ALONE] + counts[COMPARED]
    total = caught + counts[SURVIVED]
    print(f"Of {total} mutants, the laws and problems alone catch {alone} ({alone / total:.0%}).")
    print(f"With the references, the kit catches {caught} ({caught / total:.0%}); the target is {TARGET:.0%}.")
    return caught / total < TARGET


if __name__ == "__main__":
    sys.exit(main())
