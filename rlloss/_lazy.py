"""Load a package's names when one is first asked for, so that the command's help needs no PyTorch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(package: str, source: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The ``__getattr__`` and ``__dir__`` of a ``package`` that has the public names of the module ``source``."""

    def load() -> dict[str, Any]:
        module, names = importlib.import_module(source), vars(sys.modules[package])
        names.update({name: getattr(module, name) for name in ("__all__", *module.__all__)})
        return names

    def find(name: str) -> Any:
        if name.islower() and not name.startswith("__") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        if (name.startswith("__") and name != "__all__") or name not in load():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return load()[name]

    return find, lambda: sorted(load())
