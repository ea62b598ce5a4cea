"""A run's checks that its networks, its environments and its data agree on the range of the actions."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import ReplayBuffer

from rlloss.training.config import RunError
from rlloss.training.envs.action_range import action_range, check_action_range, note_action_range
from rlloss.training.envs.gym_batch import GymBatch
from rlloss.training.envs.spaces import Spaces
from rlloss.training.envs.units import ActionUnits

# Fewer rows could lie within the environment's bounds by chance.
FEWEST_TELLING = 16


def _holds_units(actions: Tensor, count: int, spaces: Spaces) -> bool:
    """Whether ``count`` of these rows look like a log: beyond the networks' range, or in a narrower one together."""
    low, high, least, most = (actions.new_tensor(x) for x in (spaces.low, spaces.high, *spaces.bounds))
    if ((actions < low - 1e-4) | (actions > high + 1e-4)).any():
        return True
    if (count := min(count, len(actions))) < FEWEST_TELLING or ((least <= low) & (most >= high)).all():
        return False
    inside = nn.functional.pad(((actions >= least) & (actions <= most)).all(1).cumsum(0), (1, 0))
    return bool((inside[count:] - inside[:-count]).max() >= 0.95 * count)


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
        self._judged: set[str] = set()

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
            raise self._refusal("this batch is")
        for name, buffer in self._components.items():
            if isinstance(buffer, ReplayBuffer) and name not in self._judged:
                self._check_buffer(name, buffer, spaces)

    def _check_buffer(self, name: str, buffer: ReplayBuffer, spaces: Spaces) -> None:
        """Rows beyond those collected may also be relabelled or imagined, so their values decide, at the first."""
        extra = max(len(buffer), buffer.write_count) - self._run.frames // self._run.processes.count
        if extra <= 0 or not len(buffer):
            return
        rows, size = buffer.storage[:], spaces.action_size
        actions = rows.get("action", None) if isinstance(rows, TensorDictBase) else None
        has_actions = actions is not None and actions.numel() == rows.numel() * size
        if has_actions and _holds_units(rows["action"].reshape(-1, size).float(), extra, spaces):
            raise self._refusal(f"{extra} rows of {name!r} are")
        self._judged.add(name)

    def _refusal(self, what: str) -> RunError:
        return RunError(
            f"The networks see actions between -1 and 1, where {self._run.config.env} has {self._run.spaces.bounds}, "
            f"and {what} not from run.make_env(...). Convert a log with rows['action'] = "
            "run.scale_actions(rows['action']), or pass --no-scale-actions."
        )
