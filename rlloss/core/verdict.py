"""From an update's checks, objective and gradients to whether it steps, is skipped or is refused."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.compiler.update import Outcome
from rlloss.core.fault_messages import NOT_FINITE
from rlloss.functional.ranks import reduce_ranks
from rlloss.plumbing.faults import BatchError, Flag, NotFinite, can_read

_PASSED = torch.zeros((), dtype=torch.int32, device="cpu")


def verdict(
    results: dict[str, Tensor], flag: Flag, sizes: list[Tensor], *, skips: bool, scale: Tensor | None
) -> Outcome:
    """``sizes`` are the objective and the gradients' norms. ``scale`` is float16's, which may be to blame."""
    objective, *norms = sizes
    if not (skips or scale is not None or flag.checks) and can_read(objective):  # All checks have raised already.
        return Outcome(results, _PASSED if math.isfinite(sum(map(Tensor.item, sizes))) else _PASSED + 1, [NOT_FINITE])
    objective = objective.detach()
    spoilt, skipped, overflowed = ~sum(norms, objective).isfinite(), None, None
    if scale is not None:
        skipped = overflowed = _on_any_rank(spoilt & objective.isfinite() & (scale > 1))
        spoilt, results["gradient_scale"] = spoilt & ~overflowed, scale.clone()
    if skips:
        for bad in (bad for bad, cause in flag.checks if isinstance(cause, NotFinite)):
            spoilt = spoilt | bad.any()
        flag.checks = [(bad, cause) for bad, cause in flag.checks if not isinstance(cause, NotFinite)]
        skipped = _on_any_rank(spoilt) if skipped is None else _on_any_rank(spoilt) | skipped
    else:
        flag.checks.append((spoilt, NOT_FINITE))
    if skipped is not None:
        results["skipped"] = skipped.float()
    return Outcome(results, flag.code(objective.device), flag.causes, skipped, overflowed)


def _on_any_rank(flag: Tensor) -> Tensor:
    return reduce_ranks(flag.int(), "max") > 0


def is_about_nan(error: Any) -> bool:
    """Whether a check, a distribution or a network has raised ``error`` for a number that is not finite."""
    if isinstance(error, BatchError):
        return isinstance(error.cause, NotFinite)
    return bool(re.search(r"\bnan\b", str(error), re.IGNORECASE))


@contextmanager
def _finite_writes(batch: TensorDictBase) -> Iterator[None]:
    given = dict(batch.items(True, True))
    yield
    for key, x in list(batch.items(True, True)):
        if x is not given.get(key) and isinstance(x, Tensor) and x.is_floating_point():
            batch.set(key, x.nan_to_num(0.0, 0.0, 0.0))


def finite_writes(batch: TensorDictBase, skips: bool) -> AbstractContextManager:
    """A block after which a step that may be skipped has left no NaN in ``batch``: a buffer would keep it for good."""
    return _finite_writes(batch) if skips and isinstance(batch, TensorDictBase) else nullcontext()
