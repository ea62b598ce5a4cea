"""Every algorithm reaches the known answers. ``RLLOSS_SEEDS=20`` repeats each on that many seeds."""

import pytest

from rlloss.testing import check_learning
from tests.cases import slow_unless
from tests.contract.test_contract import SEEDS
from tests.learners import LEARNERS

QUICK = ("dqn", "c51", "sac", "td3", "iql", "ppo", "impala", "mpo_discrete", "grpo", "td0")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [slow_unless(name in QUICK, name) for name in LEARNERS])
def test_it_learns(name, seed):
    build, actions, options = LEARNERS[name]
    report = check_learning(build, actions, seed=seed, **options)
    assert not [reason for reason in report.not_applied.values() if "stays near" in reason]
