"""Does minimising a loss reach the right answer?"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType

from rlloss.plumbing.entries import scratch
from rlloss.plumbing.modes import exploring
from rlloss.testing.adapters import FunctionLoss
from rlloss.testing.edits import shake, value_keys, writers
from rlloss.testing.learner import UPDATES_PER_BATCH, Learner
from rlloss.testing.probe import Probe, difference, isolated
from rlloss.testing.problems import CHOICES, CONSTRAINED, TASKS, Miss, Problem, World
from rlloss.testing.report import Report
from rlloss.testing.token_problems import TOKEN_TASKS, token_errors

ENVS, STEPS = 40, 5
VALUE_TOLERANCE, ACTION_TOLERANCE = 0.12, 0.2
# An answer that is nearer than this to that of random actions has not improved on them.
PROGRESS = 0.06
SHORT_OF_DATA = "it stays near its data, as an offline method does: {}, and it is right on mostly good actions"
SHORT_OF_START = "it stays near its first policy, as a regularised method does: {}, and has gained on all others"


def _train(learner: Learner, world: World, updates: int, lr: float, good_data: bool) -> list[Tensor]:
    """Gives what a constrained policy played along the way."""
    count, played = -(-updates // UPDATES_PER_BATCH), []
    behavior = world.act_well if good_data else world.act_randomly
    logged = None if learner.on_policy else world.rollout(ENVS * count, STEPS, behavior).split(ENVS)
    policy: Any = learner.policy

    def collect(number: int) -> TensorDictBase:
        if learner.constrained and 3 * number >= count:
            with exploring(ExplorationType.DETERMINISTIC):
                played.append(world.amount(policy(world.observe(world.every))["action"]))
        return world.rollout(ENVS, STEPS, policy) if logged is None else logged[number]

    learner.train(collect, updates, lr)
    return played


def _read_value(value: Any, rows: TensorDictBase) -> Tensor:
    action, out = rows["action"], value(rows)
    if isinstance(out, Tensor):
        return out
    for key in ("state_value", "state_action_value"):
        if key in out.keys():  # noqa: SIM118
            return out[key]
    if "action_value" not in out.keys():  # noqa: SIM118
        raise ValueError(f"value writes none of the usual keys, only {list(out.keys())}. Pass a function instead.")
    q = out["action_value"]  # [rows, members * actions], or [rows, actions, quantiles]
    q = q.mean(-1) if q.ndim > 2 else q.unflatten(-1, (-1, rows["action_mask"].shape[-1])).mean(-2)
    return q.gather(-1, action[:, None])


def _is_between(start: float, found: float, right: float) -> bool:
    return start + PROGRESS < found < right or right < found < start - PROGRESS


@torch.no_grad()
def _errors(learner: Learner, world: World, played: list[Tensor]) -> dict[str, Miss]:
    """What is wrong in each task that has something wrong."""
    if isinstance(learner.loss, nn.Module):
        learner.loss.eval()
    misses, draws = dict[str, list[Miss]](), 32
    rows = world.observe(world.every.repeat(draws))
    rows["is_init"] = torch.ones(len(rows), 1, dtype=torch.bool)
    with exploring(ExplorationType.DETERMINISTIC):
        if learner.policy is not None:
            if played:  # A policy and a multiplier circle around their answer, and only their averages reach it.
                amounts = torch.stack(played).mean(0)
            else:  # A plain function may sample, whatever the exploration type.
                amounts = world.amount(learner.policy(rows.clone())["action"]).reshape(draws, -1).median(0).values
            for name, state, amount in zip(world.names, world.states, amounts.tolist(), strict=False):
                right = state.allowed if name in CONSTRAINED else state.best if name == "bandit" else None
                if right is not None and not abs(amount - right) <= ACTION_TOLERANCE:
                    found, best = ((round(2 * x + 1) if world.discrete else round(x, 2)) for x in (amount, right))
                    is_short = name == "bandit" and not world.discrete and _is_between(0.0, amount, right)
                    misses.setdefault(name, []).append(Miss(f"the policy plays {found} where {best} is best", is_short))
        if learner.value is not None:
            values = _read_value(learner.value, world.act_randomly(rows)).reshape(draws, len(world.states), -1)
            known = [world.values(learner.temperature, random=x) for x in (True, False)]
            answers = torch.stack([values.mean((0, 2)), *known], -1).tolist()
            for name, state, (found, start, right) in zip(world.names, world.states, answers, strict=True):
                if state.checked and not abs(found - right) <= VALUE_TOLERANCE:
                    what = f"a value is {found:.2f} where {right:.2f} is right"
                    misses.setdefault(name, []).append(Miss(what, _is_between(start, found, right)))
    return {name: min(each, key=lambda miss: miss.is_short) for name, each in misses.items()}


def _ignores_masks(learner: Learner) -> str | None:
    world = World(["masked action"], discrete=True)
    batch = world.rollout(ENVS, STEPS, world.act_randomly)
    batch["action"] = torch.zeros_like(batch["action"])
    if learner.prepare is not None:
        learner.prepare(batch)
    with isolated():
        probe = Probe(learner.loss, batch)
        shake(probe, 0.3)

        def reads(*keys: Any) -> bool:
            only_first = {key: batch[key] & (torch.arange(CHOICES) == 0) for key in keys}
            return difference(probe.baseline, probe.run(scratch(batch, only_first))) is not None

        if not reads("action_mask", ("next", "action_mask")):
            return "the loss ignores action_mask"
        if writers(probe.module, value_keys(probe.module, ["value"])) and not reads(("next", "action_mask")):
            return "it bootstraps from a state value, which sees no mask"
    return None


def _unmet(learner: Learner, name: str, discrete: bool) -> str | None:
    """Why a problem does not apply."""
    if (name in CONSTRAINED) != learner.constrained:
        return "the learner is constrained" if learner.constrained else "the learner is not constrained"
    if name in CONSTRAINED and discrete:
        return "the best policy within a limit on discrete actions is a random one"
    if name == "masked action":  # A state value cannot tell two states apart that differ only in their mask.
        is_valued = discrete and "action_value" in getattr(learner.value, "out_keys", ())
        if not is_valued:
            return "its value is no network that writes action_value"
        return _ignores_masks(learner)
    if learner.policy is None and name in ("bandit", "best next action", *CONSTRAINED):
        return "the learner has no policy"
    return "the learner has no value" if learner.value is None and name not in ("bandit", *CONSTRAINED) else None


def check_learning(
    build: Callable[[Problem], Learner],
    actions: Literal["discrete", "continuous", "tokens"],
    *,
    skip: Iterable[str] = (),
    seed: int = 0,
    updates: int = 240,
    lr: float = 0.02,
) -> Report:
    """Raise an ``AssertionError`` unless minimising a loss reaches the known answers of some tiny problems.

    The problems that apply are learned together. One that fails is then learned alone, and counts as failed if it
    fails there too. The :class:`Report` says which held, and why the others did not apply. A problem does not
    apply to a method that stops short of the best policy on purpose, such as IQL.

    Args:
        build: Gives a :class:`Learner` with new, small networks for a :class:`Problem`'s sizes, on the CPU.
        actions: The kind of action.
        skip: The names of problems to leave out.
        seed: For the weights, the data and the loss's draws. The random state is left as it was.
        updates: How many steps Adam takes.
        lr: Its first learning rate.
    """
    __tracebackhide__ = True
    if actions not in ("discrete", "continuous", "tokens"):
        raise ValueError(f"actions must be 'discrete', 'continuous' or 'tokens', not {actions!r}.")
    meanings = TOKEN_TASKS if actions == "tokens" else {name: task.meaning for name, task in TASKS.items()}
    skipped, problem = {skip} if isinstance(skip, str) else set(skip), Problem(actions != "continuous")
    if unknown := sorted(skipped - set(meanings)):
        raise ValueError(f"There is no problem named {unknown[0]!r}. The problems are {list(meanings)}.")

    def built() -> Learner:
        torch.manual_seed(seed)
        learner = build(problem)
        if not isinstance(learner, Learner):
            raise TypeError(
                f"build must return a Learner(loss, value=..., policy=...), not a {type(learner).__name__}."
            )
        if learner.policy is None and (learner.on_policy or actions == "tokens"):
            raise ValueError("on_policy=True and tokens need a policy.")
        return learner

    def attempt(learner: Learner, names: Sequence[str], good_data: bool = False) -> dict[str, Miss]:
        try:
            if actions == "tokens":
                return token_errors(learner, updates, lr)
            played = _train(learner, world := World(names, problem.discrete), updates, lr, good_data)
        except (RuntimeError, ValueError, IndexError) as error:
            if all(p.isfinite().all() for p in learner.parameters()):
                if actions != "tokens" and isinstance(learner.loss, FunctionLoss):
                    error.add_note(f"The batches are [{ENVS}, {STEPS}]. For flat ones, start with batch.reshape(-1).")
                raise
            return dict.fromkeys(names, Miss("the weights are no longer finite"))
        return _errors(learner, world, played)

    with isolated(), warnings.catch_warnings(action="ignore", category=UserWarning):
        learner, report = built(), Report()
        for name in meanings:
            reason = "skipped" if name in skipped else actions != "tokens" and _unmet(learner, name, problem.discrete)
            report.not_applied.update({name: reason}) if reason else report.held.append(name)
        if not report.held:
            raise ValueError("No problem applies. Give the Learner a value or a policy, or skip fewer problems.")
        # One limit holds for the mean over all states, so those problems cannot share a world.
        suspects = dict.fromkeys(report.held, Miss("")) if learner.constrained else attempt(learner, report.held)
        for name in [name for name in report.held if name in suspects]:
            if (miss := (suspects if actions == "tokens" else attempt(built(), [name])).get(name)) is None:
                continue
            if miss.is_short and actions == "tokens":
                report.not_applied[name] = SHORT_OF_START.format(miss.what)
            # A bias towards the data vanishes when the data is good, and a mistake does not.
            elif miss.is_short and not learner.on_policy and not attempt(built(), [name], good_data=True):
                report.not_applied[name] = SHORT_OF_DATA.format(miss.what)
            else:
                raise AssertionError(
                    f"The loss fails the problem {name!r}: {miss.what}.\nUsual cause: {meanings[name]} A loss that is "
                    "only slow needs more updates=, and one that lowers its values on purpose needs that turned down."
                )
            report.held.remove(name)
    return report
