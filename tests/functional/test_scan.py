import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlloss.functional import discounted_scan
from rlloss.functional.kernels import cpu, portable
from rlloss.functional.scan import scan


def loop(x, discount, forwards=False):
    if forwards:
        return loop(x.flip(1), discount.flip(1)).flip(1)
    ys = [x[:, -1]]
    for t in reversed(range(x.shape[1] - 1)):
        ys.append(x[:, t] + torch.where(discount[:, t] == 0, 0, discount[:, t] * ys[-1]))
    return torch.stack(ys[::-1], 1)


def inputs(*shape, dtype=torch.float64, spoiled=False):
    x = torch.randn(shape, dtype=dtype)
    if spoiled:
        x = torch.where(torch.rand(shape) < 0.03, torch.nan, x)
    return x, torch.rand(shape, dtype=dtype) * (torch.rand(shape) > 0.2)


@given(st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 3)), st.booleans(), st.booleans())
def test_the_operator_and_the_log_depth_form_agree_with_a_loop(shape, forwards, spoiled):
    x, discount = inputs(*shape, spoiled=spoiled)
    for backend in (scan, portable.scan):
        assert_close(backend(x, discount, forwards), loop(x, discount, forwards), equal_nan=True)


def check_triton(**options):
    from rlloss.functional.kernels import cuda

    for shape in [(1, 1, 1), (3, 5, 2), (2, 75, 1)]:
        for dtype, forwards in [(torch.float32, False), (torch.float64, True)]:
            x, discount = inputs(*shape, dtype=dtype, spoiled=True)
            assert_close(cuda.scan(x, discount, forwards, **options), loop(x, discount, forwards), equal_nan=True)


def test_the_triton_kernel_agrees_with_a_loop_in_the_interpreter():
    pytest.importorskip("triton")
    # Triton reads the switch when it is imported. A small tile makes 75 steps cross two block boundaries.
    code = "import torch, tests.functional.test_scan as t; torch.manual_seed(0); t.check_triton(tile=32)"
    subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


@pytest.mark.parametrize(("dtype", "forwards", "lanes", "block"), [("fp32", False, 1, 1024), ("fp64", True, 64, 16)])
def test_the_triton_kernel_compiles_for_sm_90(dtype, forwards, lanes, block):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from rlloss.functional.kernels.cuda import scan_kernel

    constants = {"FORWARDS": forwards, "LANES": lanes, "BLOCK": block}
    signature = dict.fromkeys(["x_ptr", "discount_ptr", "out_ptr"], f"*{dtype}")
    signature |= dict.fromkeys(["lanes", "steps", "columns"], "i32") | dict.fromkeys(constants, "constexpr")
    compiled = triton.compile(triton.compiler.ASTSource(scan_kernel, signature, constants), GPUTarget("cuda", 90, 32))
    assert "sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.cuda
def test_the_triton_kernel_agrees_with_a_loop_on_a_gpu():
    with torch.device("cuda"):
        check_triton()
        x, discount = inputs(2, 100_003, 1)
        assert_close(scan(x, discount, False).cpu(), scan(x.cpu(), discount.cpu(), False))


@pytest.mark.parametrize("forwards", [False, True])
def test_the_operator_passes_opcheck(forwards):
    x, discount = (tensor.requires_grad_() for tensor in inputs(2, 5, 3))
    assert set(torch.library.opcheck(scan, (x, discount, forwards)).values()) == {"SUCCESS"}


def test_first_and_second_derivatives_match_finite_differences_also_at_a_zero_discount():
    arguments = [tensor.requires_grad_() for tensor in inputs(2, 6, 2)]
    assert (arguments[1] == 0).any()
    assert torch.autograd.gradcheck(partial(discounted_scan, time_dim=1), arguments, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(partial(discounted_scan, time_dim=1), arguments)


def test_nan_crosses_a_zero_discount_in_neither_direction():
    x = torch.tensor([1.0, 2.0, torch.nan, 4.0], requires_grad=True)
    discount = torch.tensor([0.5, 0.0, 0.5, 0.5], requires_grad=True)
    y = discounted_scan(x, discount, time_dim=0)
    assert_close(y[:2], torch.tensor([2.0, 2.0]))
    assert torch.autograd.grad(y[0], discount, retain_graph=True)[0][:2].tolist() == [2.0, 0.0]
    assert torch.autograd.grad(y, x, torch.tensor([torch.nan, 1.0, 1.0, 1.0]))[0][2:].tolist() == [1.0, 1.5]


def test_vmap_gives_the_batched_result():
    x, discount = inputs(3, 7, 2)
    assert_close(torch.vmap(partial(discounted_scan, time_dim=0))(x, discount), loop(x, discount))


@pytest.mark.parametrize("threads", [1, 2])
def test_large_inputs_use_as_many_threads_as_torch_does(threads, monkeypatch):
    x, discount = (tensor.cpu() for tensor in inputs(5, 9, 1))
    shares, kernel = [], cpu._scan
    monkeypatch.setattr(cpu, "ELEMENTS_PER_THREAD", 10)
    monkeypatch.setattr(cpu, "_scan", lambda *args: (shares.append(len(args[0])), kernel(*args)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_close(scan(x, discount, False), loop(x, discount))
    assert len(shares) == threads


def test_a_discount_that_would_enlarge_the_result_is_refused():
    with pytest.raises(ValueError, match=r"discount has shape \[4\]"):
        discounted_scan(torch.ones(4, 1), torch.ones(4), time_dim=0)
    with pytest.raises(IndexError, match="time_dim=2"):
        discounted_scan(torch.ones(4, 1), 0.5, time_dim=2)
