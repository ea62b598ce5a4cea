"""One whole update: forward, backward, clipping, the optimisers' steps and the targets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from rlloss.compiler.recorder import TraceError
from rlloss.compiler.update import Outcome, TracedUpdate
from rlloss.core.backward import Backward
from rlloss.core.clipping import clip_, size_of
from rlloss.core.fault_messages import NOT_FINITE, explain
from rlloss.core.loss import Loss
from rlloss.core.loss_scale import LossScale
from rlloss.core.many import column_means, is_stack, list_batches, note_position, update_on_each
from rlloss.core.micro_batches import MicroBatches
from rlloss.core.misuse import check_options, check_served
from rlloss.core.reduction import total
from rlloss.core.rollback import Statistics, can_gate, gated, gated_writes
from rlloss.core.schedule import TARGETS, resting, resting_in
from rlloss.core.verdict import finite_writes, is_about_nan, verdict
from rlloss.functional.ranks import active_group, average_gradients
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.entries import new_batch, scratch
from rlloss.plumbing.faults import BatchError, Flag, report
from rlloss.plumbing.names import suggesting
from rlloss.plumbing.optimizer_steps import step

_DEFAULTS = {"micro_batches": 1, "autocast": None, "nonfinite": "raise", "calls": 0}


class Update:
    """Calling it on a batch trains ``loss`` for one step, and returns the detached objectives and metrics.

    A new learning rate, weight or coefficient, and a loaded state dict, take effect at the next call. ``td_error``
    reaches the batch as in a call of the loss. Inside :func:`~rlloss.functional.across_ranks` gradients are averaged.

    A batch that the loss refuses, or whose loss or gradient is not finite, changes nothing and is a
    :class:`BatchError`. On an accelerator a later call raises it, or :func:`check_faults` does.

    Args:
        loss: Any :class:`~rlloss.Loss`.
        optimizer: Your optimiser, or a list of them. Their state stays in them.
        tau: The step size of the soft (Polyak) update of the loss's target networks. A target with a ``tau`` of its own
            uses that. ``None`` leaves them all alone.
        max_grad_norm: Clips each parameter group by its own norm, which becomes the metric ``gradient_norm/NAME``. The
            name is the group's ``"name"``, or its position; a single unnamed group gives ``gradient_norm``. A
            dictionary gives each name its own limit, and ``math.inf`` only measures.
        compile: Trace the whole update into one graph for each shape of batch, and compile it. ``"replay"`` runs the
            traced operators without compiling them. What cannot be traced is an error that names the line.
        cudagraphs: Capture the traced update as a CUDA graph.
        every: With ``{"actor": 2, "targets": 2}``, that part and the targets take part in calls 1, 3, 5 and so on. In
            between, the part is not computed and has no metrics, and the parameters that only it trains keep still.
            A part of an inner composition is ``"sac.actor"``.
        after_step: Functions of no arguments, such as :func:`~rlloss.optim.unit_rows`. They run without gradients,
            after the optimisers and before the targets.
        micro_batches: Gradient accumulation: splits the batch's first dimension into so many pieces, and gives the
            whole batch's gradient. A loss whose rows affect each other is refused.
        autocast: Mixed precision: the dtype of the forward pass. With ``torch.float16`` the gradients are scaled, and a
            step that overflows is skipped.
        nonfinite: ``"skip"`` passes over a step that is not finite. The metric ``skipped`` is then 1, and otherwise 0.

    Attributes:
        calls: How many batches it has taken, without those that it refused.

    >>> from torchrl.modules import ValueOperator
    >>> from rlloss import ValueLoss
    >>> loss = ValueLoss(ValueOperator(torch.nn.Linear(3, 1)))
    >>> update = Update(loss, torch.optim.SGD(loss.trained_parameters(), lr=0.1))
    >>> batch = TensorDict(observation=torch.ones(4, 3), value_target=torch.ones(4), batch_size=[4])
    >>> bool(update(batch)["loss_value"] > update(batch)["loss_value"])
    True
    """

    @suggesting
    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer | Sequence[Optimizer],
        tau: float | None = 0.005,
        max_grad_norm: float | Mapping[str, float] | None = None,
        compile: bool | Literal["replay"] = False,
        cudagraphs: bool = False,
        every: Mapping[str, int] | None = None,
        after_step: Sequence[Callable[[], Any]] = (),
        micro_batches: int = 1,
        autocast: torch.dtype | None = None,
        nonfinite: Literal["raise", "skip"] = "raise",
    ) -> None:
        if not isinstance(loss, Loss):
            raise TypeError(
                f"loss must be an rlloss.Loss, not a {type(loss).__name__}. Put a TorchRL loss in a Compose."
            )
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not self.optimizers or not all(isinstance(each, Optimizer) for each in self.optimizers):
            raise TypeError(f"optimizer must be a torch optimiser or a list of them, not {optimizer!r}.")
        if compile not in (True, False, "replay", None):
            raise ValueError(f"compile must be True, False or 'replay', not {compile!r}.")
        self.loss, self.tau, self.max_grad_norm = loss, tau, max_grad_norm
        self.every, self.after_step = every or {}, [after_step] if callable(after_step) else list(after_step or ())
        self.micro_batches, self.autocast, self.nonfinite = micro_batches, autocast, nonfinite
        self.calls, self._loss_scale, self._in_pieces = 0, LossScale(), MicroBatches()
        self._checked: Any = None
        self._settings()
        self._structure()
        check_served(loss, (p for each in self.optimizers for group in each.param_groups for p in group["params"]))
        traces = compile or cudagraphs
        self._traced = TracedUpdate(self, compile=compile is True, cudagraphs=cudagraphs) if traces else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that an earlier release pickled has none of the later options."""
        added = {"_loss_scale": LossScale(), "_in_pieces": MicroBatches(), "_checked": None}
        vars(self).update({"every": {}, "after_step": [], **_DEFAULTS, **added, **state})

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
        options = (*self.after_step, self.micro_batches, self.autocast, self.nonfinite)
        if (self.every, self.loss, options) != self._checked:
            check_options(self)
            self._checked = dict(self.every), self.loss, options
        return self.tau is None, resting_in(self.every, self.calls), *options

    def _roots(self) -> list[Any]:
        return [self.loss, *self.after_step]

    def _forward(self) -> AbstractContextManager:
        if self.autocast is None:
            return nullcontext()
        # A cached cast that was made without gradients would serve a later pass that needs them.
        device = self.optimizers[0].param_groups[0]["params"][0].device
        return torch.autocast(device.type, self.autocast, cache_enabled=False)

    def _resting(self) -> AbstractContextManager:
        return resting(self.loss, resting_in(self.every, self.calls)) if self.every else nullcontext()

    def _differentiate(
        self, batch: TensorDictBase, limits: Sequence[Any], claim: Callable[[Tensor], None] | None = None
    ) -> Outcome:
        """Give each parameter its averaged and clipped gradient."""
        groups = self._groups()
        parameters = [p for group in groups.values() for p in group]
        for parameter in parameters:
            parameter.grad = None
        scale = self._loss_scale.on(parameters[0].device) if self.autocast is torch.float16 else None
        skips = self.nonfinite == "skip"
        backward = Backward(parameters, claim, scale, rescaled=self.micro_batches > 1)
        with Flag("Update") as flag, torch.enable_grad(), self._resting(), finite_writes(batch, skips):
            if self.micro_batches > 1:
                output = self._in_pieces(self.loss, batch, self.micro_batches, self._forward, backward)
                objective = total(output)
            else:
                with self._forward():
                    output = dict(self.loss(batch).items())
                backward.add(objective := total(output))
        backward.finish()
        gradients = [x for p in parameters if (x := p.grad) is not None]
        if not gradients:
            raise ValueError(f"{type(self.loss).__name__} reaches none of the optimiser's parameters.")
        average_gradients(parameters)
        results = {name: x.detach() if x.requires_grad else x for name, x in output.items()}
        sizes = [objective, *(() if limits else [size_of(gradients)])]
        for (name, group), limit in zip(groups.items(), limits, strict=False):
            if gradients := [p.grad for p in group if p.grad is not None]:
                norm = clip_(gradients, limit)
                results["gradient_norm" if list(groups) == ["0"] else f"gradient_norm/{name}"] = norm
                sizes.append(norm)
        return verdict(results, flag, sizes, skips=skips, scale=scale)

    def _adapt(self, outcome: Outcome) -> None:
        """What a call changes even if it takes no step."""
        if outcome.overflowed is not None:
            self._loss_scale.adapt(outcome.overflowed & (outcome.code == 0), ~outcome.halted)

    def _after_steps(self, tau: Any) -> None:
        with torch.no_grad():
            for function in self.after_step:
                function()
        if self.tau is not None and TARGETS not in resting_in(self.every, self.calls):
            self.loss._move_targets(tau)

    def _step(self, outcome: Outcome, tau: float, batch: TensorDictBase) -> bool:
        """Step the optimisers and move the targets. A refusal is reported. Returns false if it is known to skip."""
        if outcome.code.is_cpu or not all(map(can_gate, self.optimizers)):
            self._report(outcome._replace(code=outcome.code.cpu()), batch)
            if outcome.skipped is not None and outcome.skipped.item():
                return False
            for optimizer in self.optimizers:
                step(optimizer)
            self._after_steps(tau)
            return True
        self._report(outcome, batch)
        # A function may also assign to a parameter's data, which is no change in place.
        with gated(outcome.halted, self.optimizers, list(self.loss.parameters()) if self.after_step else []):
            for optimizer in self.optimizers:
                optimizer.step()
            with gated_writes(outcome.halted):
                self._after_steps(tau)
        return True

    def _report(self, outcome: Outcome, batch: TensorDictBase) -> None:
        is_late = not outcome.code.is_cpu
        batch = scratch(batch) if is_late else batch

        def wording(code: int) -> str:
            self.calls -= is_late
            return explain(self.loss, batch, outcome.causes, code)

        report(outcome.code, "Update", outcome.causes, wording)

    def _eager(self, batch: TensorDictBase) -> tuple[dict[str, Tensor], bool]:
        """The results, and whether the optimisers have been called."""
        tau, *limits = self._settings()
        self._structure()
        statistics = Statistics(self.loss)
        try:
            outcome = self._differentiate(batch, limits)
        except Exception as error:
            statistics.restore()
            if is_about_nan(error) and self.nonfinite == "skip" and active_group() is None:
                return {"skipped": torch.ones(())}, False
            if is_about_nan(error) and not isinstance(error, BatchError):
                raise BatchError(explain(self.loss, batch, [NOT_FINITE], 1)) from error
            raise
        if not outcome.code.is_cpu:
            statistics.gate(outcome.halted)
        elif outcome.code or outcome.skipped:
            statistics.restore()
        self._adapt(outcome)
        has_stepped = self._step(outcome, tau, batch)
        torch.clear_autocast_cache()  # It would go on serving the old weights.
        return outcome.results, has_stepped

    def _call(self, batch: TensorDictBase) -> dict[str, Tensor]:
        is_eager = self._traced is None or not isinstance(batch, TensorDictBase)
        try:
            results = self._eager(batch)[0] if is_eager else self._traced(batch)  # type: ignore[misc]
        except TraceError as error:
            self.calls += error.has_run
            raise
        self.calls += 1
        return results

    def __call__(self, batch: TensorDictBase) -> TensorDict:
        return new_batch(self._call(batch), torch.Size())

    def many(self, batches: TensorDictBase | Sequence[TensorDictBase]) -> TensorDict:
        """One update for each of ``batches``, ``[K, *batch]`` or a list, as K calls would make.

        Returns the mean of each metric, over the calls that give it and are not skipped. ``td_error`` reaches
        ``batches``. A traced update checks its guards once for all of them, and takes a stack faster than a list.
        """
        if is_stack(batches) and self._traced is not None and not self.every:
            before = self.calls
            try:
                results = self._traced.many(batches)
            except Exception as error:
                note_position(error, self.calls - before, len(batches))
                raise
            if results is not None:
                return new_batch(column_means(*results), torch.Size())
        each = list_batches(batches)
        with nullcontext() if self._traced is None else self._traced.undisturbed():
            return new_batch(update_on_each(self._call, each, batches), torch.Size())

    def _try_compiling(self) -> None:
        """Compile from now on, or say in one line why not."""
        self._traced = TracedUpdate(self, compile=True, cudagraphs=False, insists=False)

    def state_dict(self) -> dict[str, Any]:
        """The count of calls and float16's scale. Save it beside the loss's and the optimisers' own."""
        return {"calls": self.calls, **(self._loss_scale.state_dict() if self.autocast is torch.float16 else {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a :meth:`state_dict`."""
        if "calls" not in state:
            raise ValueError(f"An Update's state dict has 'calls', and this one has {list(state)[:3]}.")
        self.calls = int(state["calls"])
        if "scale" in state:
            self._loss_scale.load_state_dict(dict(state))
