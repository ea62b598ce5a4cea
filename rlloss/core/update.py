"""One whole update: forward, backward, clipping, the optimisers' steps and the targets."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from rlloss.core.blame import NOT_FINITE, explain
from rlloss.core.loss import Loss
from rlloss.core.misuse import check_served
from rlloss.core.reduction import total
from rlloss.core.rollback import Statistics, can_gate, count_on_device, gated
from rlloss.core.step_rules import TracedSteps
from rlloss.functional.ranks import active_group, average_gradients
from rlloss.functional.shapes import widen
from rlloss.networks.targets import average_of, follow
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.entries import new_batch, put, scratch
from rlloss.plumbing.faults import BatchError, Flag, can_read, raise_arrived, report
from rlloss.plumbing.torch_internals import flatten_dense, foreach_mul_, foreach_norm, tracer, tracing
from rlloss.plumbing.tracing.guards import state_of_modules
from rlloss.plumbing.tracing.traced import Traced

# A traced update also gives the entries that the loss writes, and the gradients for optimisers outside the graph.
_ENTRY, _GRADIENT, _CODE = "entry", "gradient", "code"
_PASSED = torch.zeros((), dtype=torch.int32, device="cpu")
# Up to this many numbers, joining the gradients costs less than a norm for each.
_FEW = 1 << 18


class Update:
    """Calling it on a batch trains ``loss`` for one step, and returns the detached objectives and metrics.

    A new learning rate, weight or coefficient, and a loaded state dict, take effect at the next call. ``td_error``
    reaches the batch as in a call of the loss. Inside :func:`~rlloss.functional.across_ranks` gradients are averaged.

    A batch that the loss refuses, or whose loss or gradient is not finite, changes nothing and is a
    :class:`BatchError`. On an accelerator a later call raises it, or :func:`check_faults` does.

    Args:
        loss: Any :class:`~rlloss.Loss`.
        optimizer: Your optimiser, or a list of them. Their state stays in them.
        tau: How far each call moves the loss's targets. ``None`` leaves them alone.
        max_grad_norm: Clips each parameter group by its own norm, which becomes the metric ``gradient_norm/NAME``. The
            name is the group's ``"name"``, or its position; a single unnamed group gives ``gradient_norm``. A
            dictionary gives each name its own limit, and ``math.inf`` only measures.
        compile: Trace the whole update into one graph for each shape of batch, and compile it. ``"replay"`` runs the
            traced operators without compiling them. What cannot be traced is an error that names the line.
        cudagraphs: Capture the traced update as a CUDA graph.

    >>> from torchrl.modules import ValueOperator
    >>> from rlloss import ValueLoss
    >>> loss = ValueLoss(ValueOperator(torch.nn.Linear(3, 1)))
    >>> update = Update(loss, torch.optim.SGD(loss.trained_parameters(), lr=0.1))
    >>> batch = TensorDict(observation=torch.ones(4, 3), value_target=torch.ones(4), batch_size=[4])
    >>> bool(update(batch)["loss_value"] > update(batch)["loss_value"])
    True
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer | Sequence[Optimizer],
        tau: float | None = 0.005,
        max_grad_norm: float | Mapping[str, float] | None = None,
        compile: bool | Literal["replay"] = False,
        cudagraphs: bool = False,
    ) -> None:
        if not isinstance(loss, Loss):
            raise TypeError(
                f"loss must be an rlloss.Loss, not a {type(loss).__name__}. Put a TorchRL loss in a Compose."
            )
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not self.optimizers or not all(isinstance(each, Optimizer) for each in self.optimizers):
            raise TypeError(f"optimizer must be a torch optimiser or a list of them, not {optimizer!r}.")
        if compile not in (True, False, "replay"):
            raise ValueError(f"compile must be True, False or 'replay', not {compile!r}.")
        self.loss, self.tau, self.max_grad_norm = loss, tau, max_grad_norm
        self._settings()
        check_served(loss, (p for each in self.optimizers for group in each.param_groups for p in group["params"]))
        self._traced: Traced | None = None
        if compile or cudagraphs:
            self._inside = [TracedSteps(each) for each in self.optimizers if TracedSteps.can_hold(each)]
            self._outside = [each for each in self.optimizers if not TracedSteps.can_hold(each)]
            self._held: tuple[list[float], Tensor] = [], torch.zeros(0)
            name = f"the update of {type(loss).__name__}"
            options = {"compile": compile is True, "cudagraphs": cudagraphs}
            self._traced = Traced(name, self._first_call, self._recorded, self._watched, **options)

    def _groups(self) -> dict[str, list[Tensor]]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        named = {str(group.get("name", position)): group["params"] for position, group in enumerate(groups)}
        if len(named) < len(groups):
            raise ValueError(f"Two parameter groups have the same name, among {list(named)}.")
        return named

    def _settings(self) -> list[float]:
        """``tau``, then each group's limit if gradients are clipped."""
        tau, limit = check_range("tau", self.tau or 0.0, 0, 1), self.max_grad_norm
        names = [] if limit is None else list(self._groups())
        if isinstance(limit, Mapping) and set(limit) != set(names):
            raise ValueError(f"max_grad_norm names {list(limit)}, and the parameter groups are {names}.")
        limits: list[Any] = [limit[name] if isinstance(limit, Mapping) else limit for name in names]
        if not all(each > 0 for each in limits):
            raise ValueError(f"max_grad_norm must be above 0, not {limit}.")
        return [tau, *limits]

    def _differentiate(
        self, batch: TensorDictBase, limits: Sequence[Any]
    ) -> tuple[dict[Any, Tensor], dict[Tensor, Tensor], Tensor, list[str]]:
        """The outputs of the loss, each parameter's averaged and clipped gradient, and the flag's code and causes."""
        groups = self._groups()
        parameters = [p for group in groups.values() for p in group]
        for parameter in parameters:
            parameter.grad = None
        with Flag("Update") as flag, torch.enable_grad():
            output = dict(self.loss(batch).items())
            objective = total(output)
            if objective.ndim:
                raise ValueError("An update needs one number to minimise, and the loss has reduction='none'.")
            if objective.requires_grad:
                objective.backward()
        reached = {p: p.grad for p in parameters if p.grad is not None}
        if not reached:
            raise ValueError(f"{type(self.loss).__name__} reaches none of the optimiser's parameters.")
        average_gradients(reached)
        results = {name: x.detach() if x.requires_grad else x for name, x in output.items()}
        size = objective.detach() if limits else objective.detach() + norm_of(list(reached.values()))
        for (name, group), limit in zip(groups.items(), limits, strict=False):
            if gradients := [p.grad for p in group if p.grad is not None]:
                norm = results["gradient_norm" if list(groups) == ["0"] else f"gradient_norm/{name}"] = clip_(
                    gradients, limit
                )
                size = size + norm
        if can_read(size):  # All other checks have raised by themselves.
            return results, reached, _PASSED if math.isfinite(size) else _PASSED + 1, [NOT_FINITE]
        flag.checks.append((~size.isfinite(), NOT_FINITE))
        return results, reached, flag.code(size.device), flag.causes

    def _step(self, optimizers: list[Optimizer], tau: float, code: Tensor, causes: list[str], batch: Any) -> None:
        """Step ``optimizers`` and move the targets, unless the batch is refused. That is reported."""
        pairs = [] if self.tau is None else self.loss._target_pairs()
        gate: Any = nullcontext()
        if code.is_cpu or not all(map(can_gate, optimizers)):
            self._report(code.cpu(), causes, batch)
        else:
            self._report(code, causes, batch)
            gate = gated(code != 0, optimizers, [x for target, _ in pairs for x in (target, average_of(target))])
        with gate:
            for optimizer in optimizers:
                optimizer.step()
            follow(pairs, tau)

    def _report(self, code: Tensor, causes: list[str], batch: TensorDictBase) -> None:
        if not code.is_cpu:
            batch = scratch(batch)
        report(code, "Update", causes, partial(explain, self.loss, batch, causes))

    def _eager(self, batch: TensorDictBase) -> dict[Any, Tensor]:
        tau, *limits = self._settings()
        statistics = Statistics(self.loss)
        try:
            results, _, code, causes = self._differentiate(batch, limits)
        except Exception as error:
            statistics.restore()
            if not isinstance(error, BatchError) and "nan" in str(error).lower():
                raise BatchError(explain(self.loss, batch, [NOT_FINITE], 1)) from error
            raise
        if not code.is_cpu:
            statistics.gate(code != 0)
        elif code:
            statistics.restore()
        self._step(self.optimizers, tau, code, causes, batch)
        torch.clear_autocast_cache()  # It would go on serving the old weights.
        return results

    def _first_call(self, batch: TensorDictBase) -> dict[Any, Tensor]:
        results = self._eager(batch)
        for steps in self._inside:
            count_on_device(steps.optimizer)
            steps.optimizer.zero_grad()  # A graph writes no .grad, and these would go stale.
        return results

    def _recorded(self, batch: TensorDictBase) -> dict[Any, Any]:
        tau, *held = self._held[1]
        limits = [x if limit < math.inf else limit for x, limit in zip(held, self._held[0][1:], strict=True)]
        before = dict(batch.items(True, True))
        kept = {p: p.grad for p in (*self.loss.parameters(), *(p for group in self._groups().values() for p in group))}
        try:
            for parameter in kept:
                parameter.grad = None
            results, gradients, code, causes = self._differentiate(batch, limits)
        finally:
            for parameter, gradient in kept.items():
                parameter.grad = gradient
        with torch.no_grad():
            for steps in self._inside:
                steps.step(gradients)
        if not self._outside and self.tau is not None:
            follow(self.loss._target_pairs(), tau)
        tracer.recorder.gate(code != 0)
        results[(_CODE, *causes)] = code
        results |= {(_ENTRY, key): x for key, x in batch.items(True, True) if x is not before.get(key)}
        return results | {
            (_GRADIENT, i): gradients[p] for i, p in enumerate(self._outside_parameters()) if p in gradients
        }

    def _outside_parameters(self) -> list[Tensor]:
        return [p for optimizer in self._outside for group in optimizer.param_groups for p in group["params"]]

    def _watched(self) -> list[tuple[str, Any]]:
        return [*state_of_modules([self.loss]), *(x for steps in self._inside for x in steps.watched())]

    def _run(self, traced: Traced, batch: TensorDictBase) -> dict[Any, Tensor]:
        settings, device = self._settings(), self.optimizers[0].param_groups[0]["params"][0].device
        seen, held = self._held
        if len(seen) != len(settings) or held.device != device:
            dtype = torch.float32 if device.type == "mps" else torch.float64
            self._held = settings, torch.tensor(settings, dtype=dtype, device=device)
        elif seen != settings:
            self._held = settings, held.copy_(torch.tensor(settings, dtype=held.dtype))
        shape = (
            self.tau is None,
            *map(math.isinf, settings),
            id(self._held[1]),
            active_group(),
            *(steps.refresh() for steps in self._inside),
        )
        raise_arrived()
        results = traced(batch, shape)
        for name in [name for name in results if name[0] == _ENTRY]:
            entry = results.pop(name)
            if not batch.is_locked:
                put(batch, name[1], entry)
        for name in [name for name in results if name[0] == _CODE]:
            code, causes = results.pop(name), list(name[1:])
            for position, parameter in enumerate(self._outside_parameters()):
                parameter.grad = results.pop((_GRADIENT, position), None)
            if self._outside:
                self._step(self._outside, settings[0], code, causes, batch)
            else:
                self._report(code, causes, batch)
        return results

    def __call__(self, batch: TensorDictBase) -> TensorDict:
        if self._traced is None or not isinstance(batch, TensorDictBase):
            return new_batch(self._eager(batch), torch.Size())
        return new_batch(self._run(self._traced, batch), torch.Size())


def norm_of(gradients: list[Tensor]) -> Tensor:
    """The joint Euclidean norm, in at least float32."""
    is_plain = all(x.dtype == torch.float32 and x.is_cpu and not x.is_sparse for x in gradients)
    if is_plain and not tracing() and sum(map(Tensor.numel, gradients)) < _FEW:
        return torch.linalg.vector_norm(flatten_dense(gradients))
    gradients = [widen(x.coalesce().values() if x.is_sparse else x.abs() if x.is_complex() else x) for x in gradients]
    if tracing():  # These fuse with their neighbours, and foreach_norm would not.
        squares = [gradient.square().sum() for gradient in gradients]
        return sum(squares[1:], squares[0]).sqrt()
    return torch.linalg.vector_norm(torch.stack([x.to(gradients[0].device) for x in foreach_norm(gradients)]))


def clip_(gradients: list[Tensor], limit: Tensor | float) -> Tensor:
    """Scale the gradients so that their joint norm is at most ``limit``, and return the norm that they had."""
    norm = norm_of(gradients)
    if isinstance(limit, Tensor) or limit < math.inf:
        foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1).to(norm.dtype))
    return norm
