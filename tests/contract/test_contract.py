"""Every exported loss and estimator passes the kit. ``RLLOSS_SEEDS=20`` repeats each case on that many seeds."""

import importlib
import inspect
import os
import pkgutil

import pytest
import torch

import rlloss
from rlloss.testing import CONVENTIONS, LAWS, check_estimator, check_loss
from rlloss.testing.catalog import GRADIENT_LAWS
from tests.cases import slow_unless
from tests.contract.registry import all_cases, build, cases_of, example, exemptions

SEEDS = range(int(os.environ.get("RLLOSS_SEEDS", 1)))
QUICK = ("core.sac", "core.ppo", "core.gae", "value_based.cql", "control.mpo", "language.grpo")


def check(case, seed, names):
    module, batch = build(case, seed)
    run = check_loss if isinstance(module, rlloss.Loss) else check_estimator
    return run(module, batch, only=[name for name in names if name not in exemptions(case)], seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", [slow_unless(not case.startswith("real_networks"), case) for case in all_cases()])
def test_contract(case, seed):
    assert "finite" in check(case, seed, [*GRADIENT_LAWS, *CONVENTIONS]).held


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", [slow_unless(case in QUICK, case) for case in all_cases()])
def test_laws(case, seed):
    assert check(case, seed, [name for name in LAWS if name not in GRADIENT_LAWS]).held


def test_every_exported_loss_and_estimator_has_a_case():
    names = [found.name for found in pkgutil.iter_modules(rlloss.__path__, "rlloss.") if found.ispkg]
    packages = [rlloss, *map(importlib.import_module, names)]
    exports = [getattr(package, name) for package in packages for name in getattr(package, "__all__", ())]
    bases = (rlloss.Loss, rlloss.Estimator)
    exported = {x for x in exports if inspect.isclass(x) and issubclass(x, bases) and x not in bases}

    missing = exported - {type(example(case)[0]) for case in all_cases()}

    assert rlloss.SACLoss in exported
    assert not missing, f"Add a case to tests/contract/cases for {sorted(kind.__name__ for kind in missing)}."


@pytest.mark.parametrize("case", cases_of(rlloss.Loss))
def test_diagnostics_are_detached_scalars_and_change_nothing(case):
    loss, batch = build(case)
    state = {name: x.clone() for name, x in loss.state_dict().items() if torch.is_tensor(x)}
    keys, random = set(batch.keys(True, True)), torch.get_rng_state()

    metrics = loss.diagnostics(batch)

    assert set(loss.trains()) <= set(metrics.keys())
    assert all(x.ndim == 0 and not x.requires_grad for x in metrics.values())
    assert set(batch.keys(True, True)) == keys
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close({k: x for k, x in loss.state_dict().items() if k in state}, state, rtol=0, atol=0)
