"""What holds for any loss: it has a gradient, follows masks and time limits, and has the right targets."""

from contextlib import suppress

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlloss.core.loss import Loss
from rlloss.functional.shapes import as_flag
from rlloss.networks.targets import Target
from rlloss.plumbing.entries import fetch, map_leaves
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, under_next
from rlloss.testing.edits import editing, shake, value_keys, writers
from rlloss.testing.entries import Roles, differs, time_dim
from rlloss.testing.experiment import Experiment, either, watching
from rlloss.testing.keys import keys_by_name, mask_keys
from rlloss.testing.probe import Probe, Result, cloned, difference, differentiate, failure, require_same
from rlloss.testing.report import need
from rlloss.testing.routes import tensors_of

UNMASKED = "a max, argmax or softmax over all actions, or an actor that is not given the mask."


def _varied(probe: Probe) -> TensorDictBase:
    """Several noisy copies of the rows, none masked: a single row, or a clipped one, may well have no gradient."""
    batch = probe.batch.exclude(*mask_keys(probe.module))
    batch = torch.cat([batch] * 8) if batch.ndim else batch
    actions = keys_by_name(probe.module)["action"] | {"action"}

    def vary(key: Key, x: Tensor) -> Tensor:
        if under_next(key)[-1] == "input_ids":
            return torch.randint_like(x, max(int(x.max()), 1) + 1)
        if not x.is_floating_point() or key in actions:
            return x.nan_to_num() if x.is_floating_point() else x
        return x.nan_to_num().clamp(-3, 3) + torch.randn_like(x)

    return map_leaves(vary, batch)


def check_slopes(probe: Probe) -> None:
    need(probe.parameters and probe.batch.numel(), "it has no parameters, or the batch no rows")
    if isinstance(probe.module, Loss):
        flat = {name for name, trained in probe.module.trains().items() if tensors_of(trained)}
    else:
        flat = {name for name, x in probe.objectives(probe.call()).items() if x.requires_grad}
    batch, nonzero = probe.batch, set()
    for size in (0.0, 0.01, 0.3, 1.0):
        if size:
            probe = probe.fork()
            shake(probe, size)
            batch = _varied(probe)
        objectives = {}
        with suppress(ValueError, RuntimeError):  # Noise may take an entry beyond what the loss accepts.
            objectives = probe.objectives(probe.call(batch))
        for name in flat & objectives.keys():
            if any(x.any() for x in differentiate(objectives[name], probe.parameters).values()):
                flat.remove(name)
            elif objectives[name] != 0 and size:
                nonzero.add(name)
        if not flat:
            return
    for name in sorted(flat & nonzero):  # One that is always zero has a weight of zero.
        raise failure(
            f"{name} has no gradient, on this batch or on noisy versions of it and of the weights.",
            "a round, sign, argmax or comparison on the way, or a clamp that every row reaches.",
        )


def check_time_limit(probe: Probe) -> None:
    need(probe.batch.ndim and probe.batch.numel(), "the batch has no rows")
    roles = Roles(probe.module, probe.batch)
    need(roles.has_time_limits, "the batch does not tell a time limit from a termination")
    need(all(getattr(part, "episodic", True) for part in walk(probe.module)), "its returns run on across episodes")
    results, last = [], (*[slice(None)] * time_dim(probe.batch), -1)
    for limit in (False, True):
        batch = map_leaves(lambda _, x: x.nan_to_num() if x.is_floating_point() else x.clone(), probe.batch)
        for name, value in (("terminated", False), ("truncated", limit), ("done", limit)):
            for key in roles.after(name):
                batch[key][last] = value
        results.append(probe.run(batch))
    ended = probe.run(roles.ending(batch, True))
    need(difference(results[0], ended) or difference(*results), "the end of an episode changes nothing")
    require_same(
        results[0],
        results[1],
        "With a truncation on the batch's last row",
        "done used in place of terminated, so that a time limit ends the episode.",
    )


def _forbidding(probe: Probe, masks: list[Key], count: int) -> TensorDictBase:
    """The batch with one mask for all states, which forbids only the first action. No row takes that one."""
    batch = cloned(probe.batch)
    for key in masks:
        batch[key] = torch.ones_like(batch[key]).index_fill(
            -1, torch.zeros(1, dtype=torch.long).to(batch[key].device), 0
        )
    for key in Roles(probe.module, probe.batch).names("action"):
        if (action := fetch(batch, key)) is not None and action.shape == batch[masks[0]].shape:
            batch[key] = torch.where(as_flag(action[..., :1]), action.roll(1, -1), action)
        elif action is not None:
            batch[key] = action.clamp(1, count - 1)
    return batch


def _masks(probe: Probe) -> tuple[list[Key], int]:
    roles = Roles(probe.module, probe.batch)
    masks = [*roles.now("action_mask"), *roles.after("action_mask")]
    need(masks and probe.batch[masks[0]].shape[-1] > 1, "the batch has no action_mask")
    return masks, probe.batch[masks[0]].shape[-1]


def _check_written_values(probe: Probe) -> None:
    masks, count = _masks(probe)
    keys = value_keys(probe.module, ["action_value"]) | {"logits"}
    need(writers(probe.module, keys), "it makes no choice among actions")

    def tempt(x: Tensor) -> Tensor:
        bonus = torch.zeros(x.shape[-2:], dtype=x.dtype, device=x.device)
        if x.shape[-1] == count:
            bonus[..., 0] = 50.0
        elif x.shape[-2] == count:  # Quantiles, or logits over atoms.
            bonus[0] = torch.linspace(0, 100, x.shape[-1], device=x.device)
        return x + bonus

    batch = _forbidding(probe, masks, count)
    expected = probe.run(batch)
    with editing(writers(probe.module, keys), keys, tempt):
        found = probe.run(batch)
    require_same(
        Result(expected.outputs, expected.gradients, {}),
        found,
        "With a higher value for an action that action_mask forbids",
        UNMASKED,
    )


def _check_choices(e: Experiment) -> None:
    masks, count = _masks(e.probe)
    need(not writers(e.probe.module, value_keys(e.probe.module, ["action_value"]) | {"logits"}), "")
    batch = _forbidding(e.probe, masks, count)
    trace = e.trace(batch)
    choices = [
        op
        for op in trace.named("max", "amax", "argmax", "softmax", "log_softmax", "logsumexp")
        if len(op.inputs) == 1
        and op.inputs[0].data.shape[-1:] == (count,)
        and op.dims() == [op.inputs[0].data.ndim - 1]
        if any(x.op is not None and x.op.name == "linear" for x in op.out.ancestors())
    ]
    need(choices, "it makes no choice among actions")
    for op in choices:
        tempted = e.trace(batch, arguments={op.place: lambda x: x + 50.0 * (torch.arange(count).to(x) == 0)})
        for name in (name for name, x in trace.objectives.items() if differs(x, tempted.objectives[name], 1e-6)):
            raise failure(f"In {name}, an action that action_mask forbids counts at {op.line}.", UNMASKED)


check_action_mask = either(_check_written_values, watching(_check_choices))


def check_targets(probe: Probe) -> None:
    loss = probe.original
    need(isinstance(loss, Loss) and any(isinstance(x, Target) for x in walk(loss)), "it holds no rlloss.Target")
    trained = [module for modules in loss.trains().values() for module in modules]
    parameters = set(tensors_of(trained))
    for name, target in loss.named_modules():
        if not isinstance(target, Target) or not (own := tensors_of(target.source)) or parameters.intersection(own):
            continue
        # Another loss may train the source. That is unlikely if this one trains a network for the same job.
        rival = any(set(getattr(module, "out_keys", ())) & set(target.out_keys) for module in trained)
        if rival or not any(p.requires_grad for p in own):
            raise failure(
                f"The Target {name} follows a network that no objective trains, so it will never learn.",
                "a Target of a copy, or of other critics than those in the critic's term.",
            )
