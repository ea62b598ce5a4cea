"""The factor that keeps float16 gradients from vanishing."""

from typing import Any

import torch
from torch import Tensor

START, GROWTH_INTERVAL, LARGEST = 2.0**16, 2000, 2.0**32


class LossScale:
    """Halves after an overflow, and doubles after a long run without one, as ``torch.amp.GradScaler`` does."""

    def __init__(self) -> None:
        self.scale, self._good = torch.tensor(START, dtype=torch.float32), torch.tensor(0)

    def on(self, device: torch.device) -> Tensor:
        if self.scale.device != device:
            self.scale, self._good = (x.to(device, non_blocking=x.is_cpu) for x in (self.scale, self._good))
        return self.scale

    def adapt(self, overflowed: Tensor, stepped: Tensor) -> None:
        good = torch.where(overflowed, 0, self._good + stepped)
        grows = good >= GROWTH_INTERVAL
        self.scale.copy_((self.scale * torch.where(overflowed, 0.5, 1.0 + grows)).clamp(max=LARGEST))
        self._good.copy_(torch.where(grows, 0, good))

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self.scale), "good_steps": int(self._good)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.fill_(state["scale"])
        self._good.fill_(state["good_steps"])
