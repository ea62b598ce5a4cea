"""The settings of a recipe that learns from a log."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from rlloss.training.config import RunConfig, RunError
from rlloss.training.functions import FunctionSetting
from rlloss.training.limits import Count, Limits, Widths

if TYPE_CHECKING:
    ColumnsSetting: TypeAlias = Any
else:
    ColumnsSetting = tuple[str, ...]  # What the command line can parse. From Python, a dictionary will do too.

BackboneName: TypeAlias = Literal["mlp", "residual", "transformer", "convolution"]
ActivationName: TypeAlias = Literal["relu", "silu", "gelu", "elu", "tanh"]


def parse_columns(setting: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """Roles and their names, from ``ROLE=NAME,NAME`` for each or from one JSON object."""
    if isinstance(setting, Mapping):
        return dict(setting)
    roles: dict[str, Any] = {}
    for each in [setting] if isinstance(setting, str) else setting:
        role, equals, names = each.partition("=")
        try:
            if each.lstrip().startswith("{"):
                roles |= json.loads(each)
                continue
        except ValueError as error:
            raise RunError(f"--columns is not valid JSON: {error}") from error
        if not equals:
            raise RunError(f"--columns takes ROLE=NAME,NAME, unlike {each!r}. Put quotes around names with spaces.")
        roles[role] = [*roles.get(role, []), *filter(None, names.split(","))]
    return roles


@dataclass(kw_only=True)
class LogConfig(RunConfig):
    data: str = ""
    """The log, a CSV, Parquet, .npz or HDF5 file, a saved TensorDict or replay buffer, or a local Minari dataset."""
    columns: ColumnsSetting = ()
    """The log's own names, as in observations=Heat,Flow actions=Power episodes=Batch. See rlloss inspect --help."""
    decimal_comma: bool = False
    """Read 1,234 in a table as 1.234, where no cell settles the decimal mark."""
    time_limit: Annotated[int, Limits(0)] = 0
    """If one flag marks both kinds of ending, episodes of this many steps are truncated, and shorter ones terminate."""
    check_order: bool = True
    """Read timestamps as dates, and refuse an uneven clock or mixed rows. Runs from before that resume without it."""
    reward: FunctionSetting = ""
    """reward(state, action, next_state), as module:function, in place of the log's. It can read state["Heat"]."""
    history: Count = 1
    """How many of the latest steps the networks see, with the actions between them. A delay needs more than 1."""
    env: str = ""
    """A Gymnasium environment, used only for its action bounds and to score the policy. It observes the log's
    observations, then its exogenous columns."""
    hidden: Widths = (64, 64)
    """The widths of the policy's hidden layers."""
    critic_hidden: Widths = ()
    """The widths of the critics' hidden layers; by default --hidden."""
    backbone: BackboneName = "mlp"
    """The kind of network of the policy and the critics. A convolution runs over --history."""
    activation: ActivationName = "relu"
    """Their activation function."""

    def check(self) -> None:
        super().check()
        parse_columns(self.columns)
        if not self.data:
            raise RunError("Name the log with --data.")
        if self.save_log:
            raise RunError("This recipe collects no experience, so --save-log has nothing to write.")
        if "convolution" in (self.backbone, getattr(self, "model_backbone", "")) and self.history < 2:
            raise RunError("A convolution runs over time, so it needs a --history of 2 or more.")
