"""Whole training runs.

The recipe ``foo-bar`` is the module ``rlloss.recipes.foo_bar``, with a ``Config`` and ``train(config)``.
"""

from typing import TYPE_CHECKING

from rlloss._lazy import on_first_use

if TYPE_CHECKING:
    from rlloss.recipes._api import *  # noqa: F403
else:
    __getattr__, __dir__ = on_first_use(__name__, "rlloss.recipes._api")
