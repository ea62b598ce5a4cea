import pytest
import torch
from torch.testing import assert_close

from rlloss.functional.rms_norm import rms_norm


@pytest.mark.parametrize("shape", [(5,), (3, 2, 5)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_values_and_gradients_equal_pytorchs(shape, create_graph):
    x, weight, direction = (
        (torch.randn(shape) + 2).requires_grad_(),
        torch.randn(5).requires_grad_(),
        torch.randn(shape),
    )
    ours, theirs = rms_norm(x, weight, 0.1), torch.nn.functional.rms_norm(x, (5,), weight, 0.1)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y, [x, weight], direction, create_graph=create_graph) for y in (ours, theirs)))


def test_it_differentiates_twice():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3,))]
    assert torch.autograd.gradgradcheck(lambda x, weight: rms_norm(x, weight, 0.1), inputs)
