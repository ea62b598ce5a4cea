"""The networks of a recipe that learns from a log, and a policy that takes the log's own columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlloss import modules
from rlloss.functional.shapes import as_flag
from rlloss.plumbing.calls import call
from rlloss.plumbing.entries import fetch, new_batch
from rlloss.plumbing.keys import missing_key
from rlloss.recipes.parts.offline.log_config import LogConfig
from rlloss.training.envs.spaces import Spaces
from rlloss.training.networks import mlp

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU, "elu": nn.ELU, "tanh": nn.Tanh}
_OWN_KEYS = (
    "observation",
    "action",
    "action_log_prob",
    "is_init",
    "history",
    "next",
    "done",
    "terminated",
    "truncated",
)


def window_of(config: LogConfig, spaces: Spaces) -> modules.Window:
    outside = sum(width for _, width in spaces.columns.get("exogenous", ()))
    return modules.Window(spaces.observation_size - outside, spaces.action_size, outside, config.history)


def resting_action(spaces: Spaces) -> Tensor:
    """What a history holds for the actions before an episode began."""
    return (torch.tensor(spaces.low) + torch.tensor(spaces.high)) / 2


def backbone(name: str, window: modules.Window) -> Callable[..., nn.Module]:
    return {
        "mlp": modules.EnsembleMLP,
        "residual": modules.ResidualMLP,
        "transformer": modules.FeatureTransformer,
        "convolution": partial(modules.TemporalConvolution, steps=window.steps, step_size=window.size // window.steps),
    }[name]  # type: ignore[return-value]


def make_critic_network(config: LogConfig, spaces: Spaces, members: int) -> nn.Module:
    """From a state and an action to a value per member."""
    window, hidden = window_of(config, spaces), config.critic_hidden or config.hidden
    options = {"members": members, "hidden": hidden, "activation": ACTIVATIONS[config.activation]}
    return backbone(config.backbone, window)(window.size + window.actions, **options)


def make_network(config: LogConfig, spaces: Spaces, hidden: tuple[int, ...], outputs: int) -> nn.Module:
    """From a state to ``outputs`` numbers."""
    window, activation = window_of(config, spaces), ACTIVATIONS[config.activation]
    if config.backbone == "mlp":
        return mlp(window.size, hidden, outputs, activation)
    network = backbone(config.backbone, window)(window.size, outputs, members=1, hidden=hidden, activation=activation)
    return nn.Sequential(network, nn.Flatten(-2))


def make_actor(config: LogConfig, spaces: Spaces) -> Any:
    """An actor that reads a window's state. Its ``network[0]`` is a normaliser, so that it takes raw values."""
    network = make_network(config, spaces, config.hidden, 2 * spaces.action_size)
    moments = modules.RunningMoments(window_of(config, spaces).size, clip=10)
    return modules.TanhGaussianActor(nn.Sequential(moments, network), spaces.action_spec)


def as_policy(actor: nn.Module, config: LogConfig, spaces: Spaces) -> nn.Module:
    """What is saved and scored: the actor itself, unless it needs a history or its columns have been named."""
    return LogPolicy(actor, config, spaces) if config.columns or config.history > 1 else actor


def make_policy(config: LogConfig, spaces: Spaces) -> nn.Module:
    return as_policy(make_actor(config, spaces), config, spaces)


class LogPolicy(TensorDictModuleBase):
    """Reads each column by its name, or all of them side by side as ``observation``.

    It writes ``action``, and each of its columns by name. With a history, pass each call's ``("next", "history")`` to
    the following one as ``history``. It starts anew without that, or where ``is_init`` is set.

    Attributes:
        inputs: The names and widths of the columns that it reads.
        outputs: Those that it writes.
    """

    def __init__(self, actor: nn.Module, config: LogConfig, spaces: Spaces) -> None:
        super().__init__()
        self.actor, self.window, named = actor, window_of(config, spaces), spaces.columns
        inputs, outputs = dict(named["observations"] + named["exogenous"]), dict(named["actions"])
        self.inputs = inputs if config.columns and inputs.keys().isdisjoint(_OWN_KEYS) else {}
        self.outputs = outputs if config.columns and outputs.keys().isdisjoint(_OWN_KEYS) else {}
        remembers = self.window.steps > 1
        self.in_keys = ["observation", *(["is_init", "history"] if remembers else [])]
        self.out_keys = ["action", *self.outputs, *([("next", "history")] if remembers else [])]
        self.register_buffer("rest", resting_action(spaces).to(next(actor.parameters()).device), persistent=False)

    def _newest(self, td: TensorDictBase) -> Tensor:
        if (joined := fetch(td, "observation")) is not None:
            return joined
        for name in self.inputs or ["observation"]:
            if fetch(td, name) is None:
                raise missing_key(name, td, f"The policy reads {list(self.inputs) or 'that'}.")
        return torch.cat([td[name].reshape(*td.shape, width).float() for name, width in self.inputs.items()], -1)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        newest, window = self._newest(td), self.window
        state = window.first(newest, self.rest)
        if window.steps > 1 and (carried := fetch(td, "history")) is not None:
            # It is the state with a place left for the newest values.
            start = window.predicted.start
            known = torch.cat([carried[..., :start], newest, carried[..., start + newest.shape[-1] :]], -1)
            is_init = fetch(td, "is_init")
            state = known if is_init is None else torch.where(as_flag(is_init).reshape(*td.shape, 1), state, known)
        action = call(self.actor, new_batch({"observation": state}, td.batch_size))["action"]
        td.set("action", action)
        for name, x in zip(self.outputs, action.split([*self.outputs.values()] or window.actions, -1), strict=False):
            td.set(name, x.squeeze(-1))
        return td.set(("next", "history"), window.push(state, action, newest)) if window.steps > 1 else td
