"""Kernels that are built together."""

import pytest
import torch
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile

from rlloss.compiler.libraries import joint_libraries

SOURCE = """#include <cstdint>
extern "C"  void  kernel(float* x, const int64_t size) {{ for (int64_t i = 0; i < size; i++) x[i] {}; }}
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_each_keeps_its_own_code_however_many_threads_compile(threads):
    with config.patch(compile_threads=threads), joint_libraries():
        add, double, negate = (
            AsyncCompile().cpp_pybinding(["float*", "int64_t"], SOURCE.format(step))
            for step in ("+= 1", "*= 2", "*= -1")
        )
    x = torch.tensor([1.0, 2.0, 3.0])
    add(x, 3), double(x, 2), negate(x, 1)
    assert x.tolist() == [-4, 6, 4]
