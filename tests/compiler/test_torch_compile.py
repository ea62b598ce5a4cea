import copy

import pytest
import torch
from torch.testing import assert_close

import rlloss
from tests.cases import change_every_coefficient, covering_cases
from tests.contract.registry import build
from tests.support import gradients, seeded


def results(call, module, batch):
    out = seeded(call, batch.clone())
    if isinstance(module, rlloss.Estimator):
        return out.select(*module.out_keys).to_dict()
    return out.to_dict(), gradients(rlloss.total(out), module.trained_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("case", [*covering_cases(rlloss.Loss), *covering_cases(rlloss.Estimator)])
def test_one_graph_gives_eagers_numbers_and_follows_the_coefficients(case):
    torch.compiler.reset()
    module, batch = build(case)
    eager, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True, backend="aot_eager")
    close = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}
    assert_close(results(compiled, module, batch), results(eager, eager, batch), **close)
    for each in (module, eager):
        change_every_coefficient(each)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(results(compiled, module, batch), results(eager, eager, batch), **close)
