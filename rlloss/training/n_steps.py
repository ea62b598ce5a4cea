"""N-step transitions for a replay buffer, which lose no row to a resume."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs.transforms import MultiStepTransform


class NStepRows:
    """Turns consecutive ``[environments, time]`` rollouts into rows that sum ``n_steps`` rewards.

    The newest rows wait for the rewards that follow them. Pass it to :meth:`Run.track`, and checkpoints hold those.
    """

    def __init__(self, n_steps: int, gamma: float) -> None:
        self.n_steps, self.gamma = n_steps, gamma
        self._waiting: TensorDictBase | None = None

    def __call__(self, rollout: TensorDictBase) -> TensorDictBase | None:
        """The rows that are complete now, if any."""
        if self._waiting is not None:
            waiting = self._waiting.to(rollout["next", "reward"].device)
            rollout = torch.cat([TensorDict(waiting.to_dict(), waiting.shape, rollout.device), rollout], -1)
        self._waiting = rollout[..., -self.n_steps :].clone()
        # With these keys a row's "terminated" is that of the last step it sums, as its next observation is.
        return MultiStepTransform(self.n_steps, self.gamma, done_keys=["done"]).inv(rollout)

    def state_dict(self) -> dict[str, Any]:
        if self._waiting is None:
            return {}
        rows = self._waiting.cpu().clone()
        rows["next", "done"][:, -1] = True  # A resumed run starts new episodes.
        return {"rows": rows.to_dict(), "batch_size": list(rows.shape)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = TensorDict(state["rows"], state["batch_size"]) if state else None
