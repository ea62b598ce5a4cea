"""The checks of what a call leaves behind, and of copies in another process, dtype or device."""

import pickle
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils import parametrize

from rlloss.core.reduction import is_objective
from rlloss.plumbing.entries import fetch, map_leaves
from rlloss.testing.keys import keys_by_name
from rlloss.testing.probe import (
    Probe,
    Result,
    blaming,
    cloned,
    differentiate,
    failure,
    mismatch,
    named_parameters,
    require_same,
)
from rlloss.testing.report import need
from rlloss.testing.watchers import DeviceError, Narrowings, OneDevice


def _unchanged(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and bool(((before == after) | (before.isnan() & after.isnan())).all())


def _require_untouched(probe: Probe, fn: Callable[[TensorDictBase], Any], allowed: Any, what: str) -> TensorDictBase:
    batch = cloned(probe.batch)
    entries = {key: x for key, x in batch.items(True, True) if isinstance(x, Tensor) and key not in allowed}
    probe.rewind()
    fn(batch)
    cause = "an in-place operation on an entry, or a network called on the batch itself instead of through ctx.run."
    for key, x in entries.items():
        if fetch(batch, key) is not x or not _unchanged(probe.batch[key], x):
            raise failure(f"{what} changed the batch's entry {key!r}.", cause)
    for key in set(batch.keys(True, True)) - set(probe.batch.keys(True, True)) - set(allowed):
        raise failure(f"{what} wrote {key!r} into the batch.", cause)
    return batch


def check_batch(probe: Probe) -> None:
    module = probe.module
    if probe.is_estimator:
        _require_untouched(probe, module.value_estimate, (), "value_estimate")
    # An accelerator cannot tell whether a successor is unknown, so an estimator always writes that mask there.
    written = [*module.out_keys, "shifted_valid"] if probe.is_estimator else _priorities(probe)
    _require_untouched(probe, module, written, "The call")


def _priorities(probe: Probe) -> set[Any]:
    return keys_by_name(probe.module)["priority"]


def check_parameters(probe: Probe) -> None:
    probe = probe.fork()
    before = {name: (p, p.detach().clone(), p.requires_grad) for name, p in named_parameters(probe.module).items()}
    for parameter, _, _ in before.values():
        parameter.grad = None
    modes = {name: (module, module.training) for name, module in probe.module.named_modules()}
    probe.call()
    after = named_parameters(probe.module)
    for name, (parameter, value, trainable) in before.items():
        problems = {
            "replaced": after.get(name) is not parameter,
            "changed the value of": not _unchanged(value, parameter.detach()),
            "changed requires_grad of": parameter.requires_grad != trainable,
            "left a gradient on": parameter.grad is not None,
        }
        for problem in (problem for problem, happened in problems.items() if happened):
            cause = "freezing, swapping or stepping a network inside the loss. Use rlloss.frozen and rlloss.Target."
            raise failure(f"The call {problem} the parameter {name}.", cause)
    for name in after.keys() - before.keys():
        raise failure(f"The call created the parameter {name}.", "state made on first use instead of in __init__.")
    for name, (module, training) in modes.items():
        if module.training != training:
            raise failure(f"The call switched the training mode of {name}.", "an eval() or train() inside the loss.")


def check_backward(probe: Probe) -> None:
    names = list(probe.objectives(probe.baseline.outputs))
    need(len(names) > 1, "it has only one objective")
    passes = [differentiate(probe.objectives(probe.call())[name], probe.parameters) for name in names]
    separate = Result({}, {name: sum(found[name] for found in passes) for name in probe.parameters}, {})  # type: ignore[misc]
    cause = "a gradient hook or custom backward that is not linear, such as a clip, on something the objectives share."
    require_same(separate, probe.baseline, "With one backward pass on the total instead of separate passes", cause)


def check_metrics(probe: Probe) -> None:
    batch = cloned(probe.batch)
    probe.rewind()
    metrics = {name: x for name, x in probe.evaluate(batch).items() if not is_objective(name)}
    metrics |= {key: x for key in _priorities(probe) if (x := fetch(batch, key)) is not None}
    for name, x in metrics.items():
        if x.requires_grad:
            raise failure(
                f"The metric {name} is not detached, so logging it would keep the whole graph alive.",
                "an entry added in forward() instead of terms().",
            )


def check_outputs(probe: Probe) -> None:
    estimator, batch = probe.module, cloned(probe.batch)
    cause = "a forward() or value_estimate() of its own. Write estimate(rows), which both call."
    probe.rewind()
    target = estimator.value_estimate(batch)
    if target.shape[: batch.ndim] != batch.shape or target.ndim == batch.ndim:
        what = f"The target has shape {list(target.shape)}, and [*{list(batch.shape)}, *agents, 1] was expected."
        raise failure(what, "a squeezed last dimension.")
    probe.rewind()
    if estimator(batch) is not batch:
        raise failure("Calling the estimator does not return the batch it was given.", cause)
    for key in estimator.out_keys:
        if fetch(batch, key) is None or batch[key].requires_grad:
            raise failure(f"Calling the estimator does not write a detached {key!r}.", cause)
    key = estimator.tensor_keys.value_target
    if key in estimator.out_keys and (problem := mismatch(target.detach(), batch[key])):
        raise failure(f"The written {key!r} differs from value_estimate: it {problem}.", cause)


def check_copies(probe: Probe) -> None:
    cause = "a lambda, a local class or function, or a closure over another module, among the attributes."
    used, fresh = probe.fork(), probe.fork()
    originals = set(named_parameters(probe.original).values())
    for name in (name for name, p in named_parameters(used.module).items() if p in originals):
        raise failure(f"A deep copy shares the parameter {name} with its original.", "a __deepcopy__ of your own.")

    # Move the parameters and the running state, so that a checkpoint has something to restore.
    generator = torch.Generator().manual_seed(probe.seed)
    for p in used.parameters.values():
        p.data.add_(torch.randn(p.shape, generator=generator, device="cpu").to(p), alpha=0.01)
    used.call()
    used.remember()
    expected = used.run()
    used.rewind()

    when, lost = "After load_state_dict into a fresh copy", "state in a plain attribute or made on first use."
    with blaming(when, lost):
        fresh.module.load_state_dict(used.module.state_dict())
        fresh.remember()
        require_same(expected, fresh.run(), when, f"{lost} Register it as a buffer in __init__.")
    if any(map(parametrize.is_parametrized, used.module.modules())):
        return  # PyTorch refuses to pickle these.
    with blaming("In pickling", cause):
        unpickled = pickle.loads(pickle.dumps(used.module))
        require_same(expected, Probe(unpickled, probe.batch, probe.seed).run(), "After pickle and deepcopy", cause)


def check_float64(probe: Probe) -> None:
    cause = "a .float(), or a tensor made without the dtype of its inputs or kept outside a buffer."
    with blaming("In float64", cause):
        probe = probe.fork(double=True)
        with Narrowings() as narrowings:
            outputs = probe.evaluate(cloned(probe.batch))
        probe.result(outputs)
    for name, x in probe.objectives(outputs).items():
        if x.dtype != torch.float64:
            raise failure(f"In float64, {name} comes out as {x.dtype}.", cause)
    if narrowings.found is not None:
        raise failure(f"In float64, a value on the way to an objective is cast to {narrowings.found}.", cause)


def _last_own_line(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "__torch_function__"]
    internal = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(internal)), frames[-1])
    return f"{Path(frame.filename).name}:{frame.lineno}: {frame.line}"


def check_device(probe: Probe) -> None:
    probe = probe.fork()
    probe.module.to("meta")
    batch = map_leaves(lambda _, x: x.to("meta"), probe.batch).clear_device_()
    cause = (
        ".item(), float(x), an if on a tensor or x[mask], which wait; or a tensor made without device=, or kept in a "
        "plain attribute instead of a buffer."
    )
    try:
        with OneDevice():
            outputs = probe.evaluate(batch)
    except Exception as error:
        first: BaseException = error
        while first.__cause__ is not None:
            first = first.__cause__
        problem = str(first) if isinstance(first, DeviceError) else f"raised {type(first).__name__}: {first}"
        raise failure(f"On the meta device the call {problem}, at {_last_own_line(first)}", cause) from error
    for name, x in outputs.items():
        if not x.is_meta:
            raise failure(f"{name} lands on {x.device}, and not on the device of its inputs.", cause)
    with blaming("In the backward pass on the meta device", cause), OneDevice():
        trained = {name: p for name, p in named_parameters(probe.module).items() if p.requires_grad}
        differentiate(probe.total(outputs), trained)
