"""What a checkpoint holds of each kind of component.

``torchrl.checkpoint`` replaces a checkpoint by two renames, between which a kill leaves none under its name, and
stores a buffer's whole capacity. These states go into one file instead, and hold only the rows that are filled.
"""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import ReplayBuffer

_HOW_IT_RUNS = ("fused", "foreach", "capturable")


def state_of(component: Any) -> Any:
    if isinstance(component, dict):
        return component
    if not isinstance(component, ReplayBuffer):
        return component.state_dict()
    if len(component) == 0:
        return None
    rows = component.storage[:].exclude("index")
    # Oldest first, so that a restored buffer overwrites the same rows next.
    rows = rows[torch.arange(len(rows), device=rows.device).roll(-(component.writer._cursor % len(rows)))].cpu()
    return {"rows": rows.to_dict(), "batch_size": list(rows.batch_size)}


def restore(component: Any, state: Any) -> None:
    if isinstance(component, dict):
        component.update(state)
    elif isinstance(component, ReplayBuffer):
        if state is not None:
            rows = TensorDict(state["rows"], state["batch_size"])
            component.empty()
            component.extend(rows.transpose(0, component.dim_extend) if component.dim_extend else rows)
    elif isinstance(component, torch.optim.Optimizer):
        # The run may go on with another device, or with CUDA graphs.
        for stored, group in zip(state["param_groups"], component.param_groups, strict=True):
            stored.update({name: group[name] for name in _HOW_IT_RUNS if name in group})
            if "lr" in group:
                rate = float(stored["lr"])
                stored["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate
        component.load_state_dict(state)
    else:
        component.load_state_dict(state)
