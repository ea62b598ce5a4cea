"""One whole update: forward, backward, clipping, the optimisers' steps and the targets."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from rlloss.compiler.update import Outcome, TracedUpdate
from rlloss.core.clipping import clip_, norm_of
from rlloss.core.fault_messages import NOT_FINITE, explain
from rlloss.core.loss import Loss
from rlloss.core.misuse import check_served
from rlloss.core.reduction import total
from rlloss.core.rollback import Statistics, can_gate, gated
from rlloss.functional.ranks import average_gradients
from rlloss.networks.targets import average_of, follow
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.entries import new_batch, scratch
from rlloss.plumbing.faults import BatchError, Flag, can_read, report

_PASSED = torch.zeros((), dtype=torch.int32, device="cpu")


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
        traces = compile or cudagraphs
        self._traced = TracedUpdate(self, compile=compile is True, cudagraphs=cudagraphs) if traces else None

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

    def _structure(self) -> Any:
        """The settings that decide which operators a call runs."""
        return self.tau is None

    def _roots(self) -> list[Any]:
        return [self.loss]

    def _differentiate(
        self, batch: TensorDictBase, limits: Sequence[Any], backward: Callable[..., None] = Tensor.backward
    ) -> Outcome:
        """Give each parameter its averaged and clipped gradient."""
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
                backward(objective)
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not gradients:
            raise ValueError(f"{type(self.loss).__name__} reaches none of the optimiser's parameters.")
        average_gradients(parameters)
        results = {name: x.detach() if x.requires_grad else x for name, x in output.items()}
        size = objective.detach() if limits else objective.detach() + norm_of(gradients)
        for (name, group), limit in zip(groups.items(), limits, strict=False):
            if gradients := [p.grad for p in group if p.grad is not None]:
                norm = clip_(gradients, limit)
                results["gradient_norm" if list(groups) == ["0"] else f"gradient_norm/{name}"], size = norm, size + norm
        if can_read(size):  # All other checks have raised by themselves.
            return Outcome(results, _PASSED if math.isfinite(size) else _PASSED + 1, [NOT_FINITE])
        flag.checks.append((~size.isfinite(), NOT_FINITE))
        return Outcome(results, flag.code(size.device), flag.causes)

    def _after_steps(self, tau: Any) -> None:
        if self.tau is not None:
            follow(self.loss._target_pairs(), tau)

    def _step(self, outcome: Outcome, tau: float, batch: TensorDictBase) -> None:
        """Step the optimisers and move the targets, unless the batch is refused. That is reported."""
        gate: Any = nullcontext()
        if outcome.code.is_cpu or not all(map(can_gate, self.optimizers)):
            self._report(outcome._replace(code=outcome.code.cpu()), batch)
        else:
            self._report(outcome, batch)
            targets = [x for target, _ in self.loss._target_pairs() for x in (target, average_of(target))]
            gate = gated(outcome.code != 0, self.optimizers, targets)
        with gate:
            for optimizer in self.optimizers:
                optimizer.step()
            self._after_steps(tau)

    def _report(self, outcome: Outcome, batch: TensorDictBase) -> None:
        batch = batch if outcome.code.is_cpu else scratch(batch)
        report(outcome.code, "Update", outcome.causes, partial(explain, self.loss, batch, outcome.causes))

    def _eager(self, batch: TensorDictBase) -> dict[str, Tensor]:
        tau, *limits = self._settings()
        statistics = Statistics(self.loss)
        try:
            outcome = self._differentiate(batch, limits)
        except Exception as error:
            statistics.restore()
            if not isinstance(error, BatchError) and re.search(r"\bnan\b", str(error), re.IGNORECASE):
                raise BatchError(explain(self.loss, batch, [NOT_FINITE], 1)) from error
            raise
        if not outcome.code.is_cpu:
            statistics.gate(outcome.code != 0)
        elif outcome.code:
            statistics.restore()
        self._step(outcome, tau, batch)
        torch.clear_autocast_cache()  # It would go on serving the old weights.
        return outcome.results

    def __call__(self, batch: TensorDictBase) -> TensorDict:
        is_eager = self._traced is None or not isinstance(batch, TensorDictBase)
        return new_batch(self._eager(batch) if is_eager else self._traced(batch), torch.Size())  # type: ignore[misc]
