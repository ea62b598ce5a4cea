"""A run's checks that its networks, its environments and its data agree on the range of the actions."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.training.config import RunError
from rlloss.training.envs.action_range import action_range, check_action_range, note_action_range
from rlloss.training.envs.gym_batch import GymBatch
from rlloss.training.envs.spaces import Spaces
from rlloss.training.envs.units import ActionUnits


class ActionChecks:
    """Those of one ``run``, whose checkpoints hold ``components``.

    Attributes:
        envs: The environments that the run has made.
        collects: Whether the run has drawn a batch from a collector.
    """

    def __init__(self, run: Any, components: Mapping[str, Any]) -> None:
        self._run, self._components = run, components
        self.envs: list[GymBatch] = []
        self.collects = self._scaled = False

    @property
    def _spaces(self) -> Spaces | None:
        return getattr(self._run, "spaces", None)

    def note(self, module: nn.Module) -> None:
        """Say that the networks in ``module`` act in the run's range."""
        if self._spaces:
            note_action_range(module, self._spaces)

    def check_saved(self, policy: nn.Module) -> None:
        check_action_range(action_range(policy), self._spaces)

    def check_acting(self, policy: Any, env: Any) -> None:
        for given in (action_range(policy), self._spaces):
            check_action_range(given, getattr(env, "spaces", None))

    def scale(self, actions: Tensor) -> Tensor:
        self._scaled = True
        return ActionUnits(self._run.spaces).to_networks(actions)

    def check_data(self, batch: TensorDictBase, *, resumes: bool) -> None:
        """Actions that have not come from the run's environment are in its units, unless they were scaled."""
        if self._scaled or not self.envs or not (spaces := self._run.spaces).units or "action" not in batch:
            return
        if not (resumes or self.collects or any(env.has_started for env in self.envs)):
            raise RunError(
                f"The networks see actions between -1 and 1, where {self._run.config.env} has {spaces.bounds}, and "
                "this batch is not from run.make_env(...). Convert a log with rows['action'] = "
                "run.scale_actions(rows['action']), or pass --no-scale-actions."
            )
