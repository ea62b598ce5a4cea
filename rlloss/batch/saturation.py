"""The old log-probability of an action that TorchRL's ``TanhNormal`` has saturated.

That class takes the log-probability of its sample before the tanh, which the stored action no longer tells. A ratio of
1 for an unchanged policy needs both log-probabilities from the stored action, so the old one is computed again from the
stored ``loc`` and ``scale``.
"""

from typing import Any

import torch
from torch import Tensor
from torchrl.modules import TanhNormal

from rlloss.batch.rows import Rows
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import select
from rlloss.networks.policies import build_distribution, head_of
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.faults import can_read
from rlloss.plumbing.keys import Key

# In half-ranges from the bound: where float32 starts to blur the sample, and where it has lost it.
BLURRED, LOST = 5e-3, 2e-6


def rescored(rows: Rows, actor: object, dist: Any, key: Key, stored: Tensor) -> Tensor:
    """``stored``, the old log-probability of the action at ``key``, computed again on its saturated rows."""
    if not hasattr(dist, "low"):
        return stored
    head = head_of(actor)
    is_torchrls = isinstance(dist, TanhNormal) or getattr(head, "distribution_class", None) is TanhNormal
    if not (is_torchrls and hasattr(head, "dist_keys") and isinstance(rows.get(key), Tensor) and stored.numel()):
        return stored
    action = widen(rows[key].detach()).reshape(*stored.shape, -1)
    low, high = dist.low, dist.high
    room = (torch.minimum(action - low, high - action) * 2 / (high - low)).amin(-1)
    blurred = room < BLURRED
    if can_read(blurred) and not blurred.any():
        return stored
    trusted = torch.zeros((), dtype=torch.bool, device=action.device)
    if all(rows.get(name) is not None for name in head.in_keys):
        with torch.no_grad():
            old: Any = build_distribution(head, scratch(rows.batch))
            again = old.log_prob(rows[key].reshape(old.loc.shape)).reshape(stored.shape).to(stored.dtype)
        # A later pass of the actor may have overwritten its parameters, and the other rows then show it.
        clear = select(~blurred, rows.mask_for(blurred), False)
        trusted = 2 * (clear & ((again - stored).abs() > 1e-3)).sum() <= clear.sum()
        stored = torch.where(blurred & trusted, again, stored)
    # Its own samples stop short of the bound, so one exactly there got its log-probability in some other way.
    rows.refuse(
        (room < LOST) & (room > 0) & ~trusted,
        f"{key!r} is saturated, so TanhNormal's stored log-probability cannot be compared with a new one. Keep "
        f"{list(head.in_keys)} in the batch as they were collected, or use rlloss.modules.TanhGaussianActor.",
    )
    return stored
