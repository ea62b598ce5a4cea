import itertools

import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close

from rlloss.compiler import matmul

MODES = pytest.mark.parametrize("compile", [False, "replay"])


@pytest.mark.slow
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (7, 5, 3), (13, 130, 70), (6, 257, 16), (20, 17, 47)])
@pytest.mark.parametrize("members", [(), (3,)])
def test_our_products_equal_pytorchs_in_every_layout(members, m, k, n):
    if not matmul.needs_own_products():
        pytest.skip("this processor uses PyTorch's products")
    own, a, b = matmul.Products(None), torch.randn(*members, m, k), torch.randn(*members, k, n)

    def layouts(x):
        return x, x.mT.contiguous().mT, x.repeat_interleave(2, -1)[..., ::2], x[..., :1, :].expand_as(x)

    for x, y in itertools.product(layouts(a), layouts(b)):
        for bias in (None, torch.randn(n), torch.randn(*members, m, n), torch.randn(m, 1)):
            wide = torch.zeros(*members, m, n + 1)
            own.mm(x, y, out=wide[..., :n]) if bias is None else own.addmm(bias, x, y, out=wide[..., :n])
            assert_close(wide[..., :n], x @ y + (0 if bias is None else bias), atol=1e-4, rtol=1e-4)
            assert not wide[..., n].any()
