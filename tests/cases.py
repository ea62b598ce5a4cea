"""The contract's cases, thinned out for tests that are too slow to run on every variant."""

from tests.contract.registry import cases_of, example


def one_case_each(kind):
    """The first case of each class that derives from ``kind``."""
    return list({type(example(case)[0]): case for case in reversed(cases_of(kind))}.values())[::-1]
