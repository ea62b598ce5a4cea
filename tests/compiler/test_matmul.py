import itertools

import pytest
import torch
from torch.testing import assert_close

from rlloss.compiler import matmul


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (7, 5, 3), (13, 130, 70), (6, 257, 16), (20, 17, 47), (1, 70, 9), (9, 37, 1)]
)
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


@pytest.mark.slow
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (7, 5, 3), (13, 130, 70), (1, 70, 33), (9, 37, 1)])
def test_a_product_in_bfloat16_is_the_exact_one_rounded_once(m, k, n):
    if not matmul.needs_own_products():
        pytest.skip("this processor uses PyTorch's products")
    # Sums of small integers are exact in float32, and have more digits than bfloat16 keeps, ties included.
    a, b, bias = (torch.randint(-30, 30, shape).bfloat16() for shape in [(2, m, k), (2, k, n), (n,)])
    a[1, 0, 0], b[0, 0, 0] = torch.nan, torch.inf
    for x, y in itertools.product([a, a.mT.contiguous().mT], [b, b.mT.contiguous().mT]):
        wide = torch.zeros(2, m, n + 1, dtype=torch.bfloat16)
        assert matmul.Products(None)._multiplies(bias, x, y, wide[..., :n])
        exact = (x.double() @ y.double() + bias.double()).bfloat16()
        assert_close(wide[..., :n], exact, atol=0, rtol=0, equal_nan=True)
        assert not wide[..., n].any()
