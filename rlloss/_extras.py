"""Import an optional dependency, or say how to install it."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module.partition('.')[0]}, which comes with rlloss's '{extra}' extra. "
            f'Install it with: pip install ".[{extra}]" in a checkout of rlloss, '
            f'or pip install "rlloss[{extra}] @ git+<the URL you installed from>".'
        ) from error
