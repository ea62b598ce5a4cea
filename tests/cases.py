"""The contract's cases, thinned out for tests that are too slow to run on every variant."""

import zlib

import pytest

from rlloss.plumbing.coefficients import Tunable
from tests.contract.registry import cases_of, example


def one_case_each(kind):
    """The first case of each class that derives from ``kind``."""
    return list({type(example(case)[0]): case for case in reversed(cases_of(kind))}.values())[::-1]


def covering_cases(kind):
    """Few cases among which every class that derives from ``kind`` occurs, as the whole or as a part."""
    kinds = {case: {type(m) for m in example(case)[0].modules() if isinstance(m, kind)} for case in cases_of(kind)}
    chosen, missing = [], set().union(*kinds.values())
    while missing:
        chosen.append(max(kinds, key=lambda case: len(kinds[case] & missing)))
        missing -= kinds[chosen[-1]]
    return chosen


def slow_unless(quick, case):
    return case if quick else pytest.param(case, marks=pytest.mark.slow)


def one_quick_per_family(cases, rule):
    """All ``cases``, of which one in each family is not slow. Which one differs from rule to rule."""
    families = {}
    for case in cases:
        families.setdefault(case.partition(".")[0], []).append(case)
    quick = {family[zlib.crc32(rule.encode()) % len(family)] for family in families.values()}
    return [slow_unless(case in quick, case) for case in cases]


def change_every_coefficient(module):
    for owner in module.modules():
        for name in owner._ranges if isinstance(owner, Tunable) else ():
            owner._assign(name, 0.75 * owner._buffers[name].item())
