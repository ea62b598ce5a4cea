"""Rollouts from a log's states, and what a model of the log says of a policy."""

from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType

from rlloss._extras import MissingExtraError
from rlloss.data import ModelRollout, open_loop
from rlloss.logs.columns import element_names
from rlloss.logs.ordering import are_among, episode_bounds
from rlloss.modules import Dynamics
from rlloss.plots import plot_predictions
from rlloss.plumbing.entries import MASK
from rlloss.recipes.parts.offline.data import Data
from rlloss.training.config import RunError
from rlloss.training.evaluation import LONGEST_EPISODE
from rlloss.training.run import Run

DRAWN_EPISODES, DRAWN_STEPS = 3, 100


def numbered(log: TensorDictBase, episodes: bool = False) -> dict[str, Tensor]:
    """Entries that say where each ``row`` is in the log and, if asked, which ``episode`` it belongs to."""
    rows = {"row": torch.arange(len(log), device=log["action"].device)}
    return rows | {"episode": episode_bounds(log)[0]} if episodes else rows


def roll_out(rollout: ModelRollout, starts: TensorDictBase, log: TensorDictBase) -> TensorDictBase:
    """A rollout whose learned rewards stay within those of the log: beyond the data, a head extrapolates freely.

    Exogenous values are those that follow each start's ``row`` in the log. After its episode's end they stay.
    """
    exogenous = None
    if "exogenous" in log:
        ahead = starts["row"].unsqueeze(-1) + torch.arange(rollout.horizon, device=starts["row"].device)
        exogenous = log["next", "exogenous"][ahead.minimum(episode_bounds(log)[1][starts["row"]].unsqueeze(-1))]
    rows = rollout(starts, exogenous)
    if rollout.reward is None:
        rows["next", "reward"] = rows["next", "reward"].clamp(*log["next", "reward"].aminmax())
    return rows


def first_rows(log: TensorDictBase, in_order: bool = True, length: int = 0) -> tuple[Tensor, int]:
    """The rows that an estimate starts from, and its number of steps. ``length`` cuts longer episodes into pieces."""
    rows, (first, last) = numbered(log)["row"], episode_bounds(log)
    if in_order:
        steps = length or min(int((last - first).max()) + 1, LONGEST_EPISODE)
        return rows[(rows == first) | (((rows - first) % steps == 0) & (rows + steps <= last + 1))], steps
    if not length:
        raise RunError(
            "The log's rows are not in order, so the horizon of an estimated return is unknown. Give it with "
            "--episode-length, or name the columns for 'time' and 'episodes', or score in an --env."
        )
    going_on = log["next", "observation"][~log["next", "done"].squeeze(-1)]
    unreached = rows[torch.from_numpy(~are_among(log["observation"].numpy(force=True), going_on.numpy(force=True)))]
    return unreached if len(unreached) else rows, length


def estimate_return(
    actor: nn.Module,
    model: Dynamics,
    log: TensorDictBase,
    episodes: int,
    starts: tuple[Tensor, int] | None = None,
    **functions: Any,
) -> tuple[float, float]:
    """The mean and standard deviation of the return in ``model``. ``starts`` is what :func:`first_rows` gives."""
    firsts, horizon = starts or first_rows(log)
    chosen = firsts[torch.arange(episodes, device=firsts.device) * len(firsts) // episodes]
    rollout = ModelRollout(model, actor, horizon=horizon, exploration_type=ExplorationType.DETERMINISTIC, **functions)
    rows = roll_out(rollout, log[chosen].set("row", chosen), log)
    # A rollout that the model cannot finish earns the log's worst reward from there on, if that is a loss.
    kept, ended = rows[MASK], rows["next", "terminated"].squeeze(-1).any(-1, keepdim=True)
    missing = torch.where(ended, 0.0, log["next", "reward"].min().clamp(max=0))
    returns = torch.where(kept, rows["next", "reward"].squeeze(-1), missing).sum(-1)
    return float(returns.mean()), float(returns.std(correction=0))


def draw_model(run: Run, model: Dynamics, data: Data, held_out: TensorDictBase) -> None:
    """Save ``model.png``: open-loop predictions for the longest unbroken runs of ``held_out``."""
    if not (run.writes and data.in_order):
        return
    rows = held_out["row"]
    goes_on = (rows.diff() == 1) & ~data.log["next", "done"].squeeze(-1)[rows[:-1]]
    runs = rows.tensor_split((~goes_on).nonzero().squeeze(-1).cpu() + 1)
    episodes = [data.log[each[:DRAWN_STEPS]] for each in sorted(runs, key=len, reverse=True)[:DRAWN_EPISODES]]
    real = [model.predicted(model.state(episode, following=True)) for episode in episodes]
    names = element_names(run.spaces.columns["observations"])
    with suppress(MissingExtraError):
        plot_predictions(real, [open_loop(model, x) for x in episodes], names).savefig(run.folder / "model.png")
