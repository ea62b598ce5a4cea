"""What a policy does in a given state."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType

from rlloss.networks.policies import bounds, distribution, is_stochastic
from rlloss.networks.scoring import action_shape
from rlloss.plots.figures import new_figure
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.freezing import frozen
from rlloss.plumbing.keys import Key, missing_key
from rlloss.plumbing.modes import exploring


class ActionDistribution(NamedTuple):
    """A policy's actions in states of shape ``[*batch]``. A discrete action is an index, and has one dimension."""

    #: ``[*batch, samples, dimensions]``
    samples: Tensor
    #: The action without exploration, ``[*batch, dimensions]``.
    deterministic: Tensor
    #: ``[*batch, dimensions, bins]``
    counts: Tensor
    #: ``[dimensions, bins + 1]``
    edges: Tensor


def _act(actor: nn.Module, states: TensorDictBase, key: Key, exploration: Any) -> Tensor:
    with exploring(exploration):
        result = actor(scratch(states.exclude(key)))
    if not isinstance(action := result.get(key, None), Tensor):
        raise missing_key(key, result, "Name the entry, or a composite action's component, with action_key=....")
    return action


def _choices(actor: nn.Module, states: TensorDictBase) -> tuple[int, bool]:
    """The number of discrete actions, or 0, and whether they are one-hot."""
    dist: Any = distribution(actor, scratch(states)) if is_stochastic(actor) else None
    if not isinstance(dist, torch.distributions.Categorical | torch.distributions.OneHotCategorical):
        return 0, False
    return dist.param_shape[-1], len(action_shape(dist)) > len(dist.batch_shape)


def action_distribution(
    actor: nn.Module,
    states: TensorDictBase,
    *,
    samples: int = 1000,
    bins: int = 30,
    action_spec: Any = None,
    action_key: Key = "action",
    seed: int = 0,
) -> ActionDistribution:
    """Sample ``actor`` in each of ``states``, and count the actions. It leaves the random state as it was.

    Args:
        actor: Any actor.
        states: What the actor reads: one state, or a batch of them.
        samples: The actions drawn in each state.
        bins: The bins of each histogram. A categorical action has one for each choice.
        action_spec: Gives the bounds that the bins span; actions beyond them count in the outermost bins, as an
            environment would clip them. By default the bins span the samples.
        action_key: Where the actor writes the action.
        seed: Chooses the samples.

    >>> from tensordict import TensorDict
    >>> from rlloss.modules import GaussianActor
    >>> actor = GaussianActor(nn.Linear(3, 2), 2)
    >>> action_distribution(actor, TensorDict(observation=torch.zeros(3)), bins=20).counts.shape
    torch.Size([2, 20])
    """
    check_count("samples", samples)
    check_count("bins", bins)
    flat = states.reshape(-1)
    gpus = list({p.device for p in actor.parameters() if p.is_cuda})
    with torch.no_grad(), torch.random.fork_rng(gpus), frozen(actor):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
            generator.manual_seed(seed)
        drawn = _act(actor, flat.repeat_interleave(samples, dim=0), action_key, ExplorationType.RANDOM)
        chosen = _act(actor, flat, action_key, ExplorationType.DETERMINISTIC)
        choices, one_hot = _choices(actor, flat)
    if one_hot:
        drawn, chosen = drawn.int().argmax(-1), chosen.int().argmax(-1)
    drawn, chosen = drawn.reshape(len(flat), samples, -1).float().cpu(), chosen.reshape(len(flat), -1).float().cpu()
    if not drawn.isfinite().all():
        raise ValueError("The actor gives non-finite actions in these states. Look for NaN in them, or in its weights.")
    if choices:
        low, high, bins = torch.tensor(-0.5, device="cpu"), torch.tensor(choices - 0.5, device="cpu"), choices
    elif action_spec is not None:
        low, high = (x.flatten().float().cpu() for x in bounds(action_spec))
    else:
        low, high = drawn.flatten(0, 1).aminmax(dim=0)
        low, high = torch.where(low < high, low, low - 0.5), torch.where(low < high, high, high + 0.5)
    if low.numel() not in (1, drawn.shape[-1]):
        raise ValueError(f"action_spec has {low.numel()} dimensions, and the actor's actions have {drawn.shape[-1]}.")
    low, high = low.expand(drawn.shape[-1]), high.expand(drawn.shape[-1])
    index = ((drawn - low) / (high - low) * bins).floor().clamp(0, bins - 1).long().mT
    counts = index.new_zeros((*index.shape[:-1], bins)).scatter_add_(-1, index, torch.ones_like(index))
    edges = torch.lerp(low[:, None], high[:, None], torch.linspace(0, 1, bins + 1, device="cpu"))
    drawn, chosen, counts = (x.reshape(*states.shape, *x.shape[1:]) for x in (drawn, chosen, counts))
    return ActionDistribution(drawn, chosen, counts, edges)


def plot_action_distribution(actions: ActionDistribution) -> Any:
    """A Matplotlib figure of what :func:`action_distribution` returned, with a colour for each state.

    Each dimension's histogram is on the diagonal, and each pair's scatter plot below it. A dashed line or a cross
    marks the deterministic action.
    """
    size = len(actions.edges)
    side = min(2.4, 12 / size)
    figure = new_figure(max(4.0, side * size), max(3.0, side * size))
    grid = figure.subplots(size, size, sharex="col", squeeze=False)
    states = zip(
        actions.samples.reshape(-1, *actions.samples.shape[-2:]).numpy(),
        actions.deterministic.reshape(-1, size).numpy(),
        actions.counts.reshape(-1, *actions.counts.shape[-2:]).numpy(),
        strict=True,
    )
    for state, (drawn, chosen, counts) in enumerate(states):
        color = f"C{state % 10}"
        for row in range(size):
            edges = actions.edges[row].numpy()
            grid[row, row].stairs(counts[row], edges, fill=True, color=color, alpha=0.5, label=f"state {state}")
            grid[row, row].axvline(chosen[row], color=color, linestyle="--")
            for column in range(row):
                axes = grid[row, column]
                axes.scatter(drawn[:, column], drawn[:, row], s=4, color=color, alpha=0.3, linewidths=0)
                axes.plot(chosen[column], chosen[row], "X", color=color, markeredgecolor="black", markersize=9)
    for row in range(size):
        grid[-1, row].set_xlabel(f"action {row}")
        grid[row, 0].set_ylabel(f"action {row}" if row else "samples")
        for axes in grid[row, row + 1 :]:
            axes.remove()
    if 1 < actions.deterministic.shape[:-1].numel() <= 10:
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right", frameon=False)
    return figure
