"""Build a graph's C++ kernels as one library for each core. Inductor makes one of each kernel, at a second apiece."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ENTRY = re.compile(r'extern "C"[^(;]*?\bvoid\s+kernel\(')
_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)
# With more, starting the compiler would again take most of the time.
MOST_LIBRARIES = 4


class Kernel:
    """Stands in for a kernel, which is built when the block ends."""

    entry: Callable[[int, tuple[Any, ...]], None]
    number: int

    def __init__(self, types: list[str], source: str) -> None:
        self.types, self.source = types, source

    def __call__(self, *args: Any) -> None:
        self.entry(self.number, args)


def _start(kernels: list[Kernel]) -> Callable[[], Any]:
    """Begin to build a library whose one function takes a kernel's number and the tuple of its arguments."""
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    includes, bodies, cases = [], [], []
    for number, kernel in enumerate(kernels):
        kernel.number, body = number, _ENTRY.sub("void kernel(", _INCLUDE.sub("", kernel.source))
        arguments = (f"parse_arg<{kind.replace('const ', '')}>(args, {i})" for i, kind in enumerate(kernel.types))
        includes += _INCLUDE.findall(kernel.source)
        bodies.append(f"namespace kernel{number} {{\n{body}\n}}\n")
        cases.append(f"if (number == {number}) return kernel{number}::kernel({', '.join(arguments)});")

    class Library(CppPythonBindingsCodeCache):
        # Both are templates for str.format.
        extra_parse_arg = "static void run(int64_t number, PyObject* args) {{\n" + "\n".join(cases) + "\n}}"
        call_entry_function = "run(parse_arg<int64_t>(args, 0), PyTuple_GET_ITEM(args, 1)); Py_RETURN_NONE;"

    source = "".join([*dict.fromkeys(includes), *bodies])
    # Without a pool, a submitted build would run at once, and wait for the lock that its caller holds.
    submit = AsyncCompile.submit if get_compile_threads() > 1 else None
    return Library.load_pybinding_async(["int64_t", "uintptr_t"], source, submit_fn=submit)


def _build(kernels: list[Kernel]) -> None:
    from torch._inductor.async_compile import get_compile_threads

    shares: list[list[Kernel]] = [[] for _ in range(min(MOST_LIBRARIES, get_compile_threads(), len(kernels)))]
    for kernel in sorted(kernels, key=lambda each: -len(each.source)):
        min(shares, key=lambda share: sum(len(each.source) for each in share)).append(kernel)
    for share, finish in [(share, _start(share)) for share in shares]:
        entry = finish()
        for kernel in share:
            kernel.entry, kernel.source = entry, ""


@contextmanager
def joint_libraries() -> Iterator[None]:
    """A block in which the code that Inductor loads only lists its C++ kernels."""
    from torch._inductor.async_compile import AsyncCompile

    usual, kernels = AsyncCompile.cpp_pybinding, list[Kernel]()

    def listed(self: Any, argtypes: list[str], source_code: str) -> Any:
        if threading.get_ident() != thread or len(_ENTRY.findall(source_code)) != 1:
            return usual(self, argtypes, source_code)
        kernels.append(Kernel(argtypes, source_code))
        return kernels[-1]

    thread = threading.get_ident()
    AsyncCompile.cpp_pybinding = listed  # type: ignore[method-assign]
    try:
        yield
    finally:
        AsyncCompile.cpp_pybinding = usual  # type: ignore[method-assign]
        _build(kernels)
