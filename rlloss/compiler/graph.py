"""One recording of a function of a batch, with its guards, ready to run."""

import itertools
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlloss._torch import foreach_copy_
from rlloss.compiler import inductor
from rlloss.compiler.cpu_graphs import Capture, capture
from rlloss.compiler.cuda_graphs import CudaGraph, move_to
from rlloss.compiler.guards import Guards
from rlloss.compiler.linking import first_difference, link
from rlloss.compiler.nests import find
from rlloss.compiler.reach import watches_for
from rlloss.compiler.reads import Reads
from rlloss.compiler.recorder import Recording, TraceError, record
from rlloss.compiler.recurrent import fixed_shapes
from rlloss.compiler.rehearsal import check_repeatable, check_unchanged, foreign_random_state
from rlloss.functional.ranks import active_group, alone
from rlloss.plumbing.keys import Key

#: A function's results, by group and name.
Groups: TypeAlias = dict[str, dict[Any, Tensor]]
_AS_IT_IS = nullcontext()


class Options(NamedTuple):
    """How to run a recording.

    Attributes:
        name: What is being compiled, for messages.
        compile: Compile the recording. Otherwise its operators are replayed.
        cudagraphs: Capture the result as a CUDA graph.
        follows_graphs: The function's gradient would go on into a graph that the batch carries.
        lent: The groups of results that the caller is done with before the next call, and that need no copy.
        insists: What cannot be traced is an error. Otherwise it runs eagerly, with a warning.
    """

    name: str
    compile: bool
    cudagraphs: bool = False
    follows_graphs: bool = False
    lent: tuple[str, ...] = ()
    insists: bool = True


class Form(NamedTuple):
    """What makes a batch of its tensors: their keys, its shape and names, and its entries that are no tensors."""

    keys: list[Key]
    shape: torch.Size
    names: list[str | None] | None
    others: dict[tuple[str, ...], Any]


def _without_autocast() -> Any:
    return torch._C._DisableAutocast()


class Graph:
    def __init__(
        self,
        function: Callable[[TensorDictBase], Groups],
        roots: list[Any],
        options: Options,
        form: Form,
        tensors: list[Tensor],
    ) -> None:
        self._recorded, self._form = function, form
        self.calls, self._next_audit = 0, 7
        self.recording = recording = self._guarded_recording(roots, tensors)
        self._description = recording.describe()
        self.state = [value.source.detach() for value in recording.state]  # type: ignore[union-attr]
        self.captured: Any = None
        self._is_read = [True] * len(tensors)
        if options.cudagraphs:
            move_to(recording, tensors[0].device)
        with torch.inference_mode(False), torch.no_grad(), _without_autocast():
            compiled = options.compile and inductor.attempt(
                options.name, tensors[0].device, lambda: self._build(options, tensors, inductor.compile_graph)
            )
            if not compiled:
                self._build(options, tensors, None)
        # A result must not change with the next call.
        outputs = recording.outputs.items()
        self._copied = [
            group not in options.lent and (self.captured is not None or value.base.maker is None)
            for (group, _), value in outputs
        ]
        self._groups = [
            (group, [name for _, name in run]) for group, run in itertools.groupby(recording.outputs, _first)
        ]

    def _record(self, tensors: list[Tensor], reads: Reads | None = None) -> Recording:
        copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        keys, shape, names, others = self._form
        batch = TensorDict(dict(zip(keys, copies, strict=True)) | others, shape, names=names)

        def flat() -> dict[Any, Tensor]:
            with nullcontext() if reads is None else reads.noting():
                groups = self._recorded(batch)
            return {(group, name): x for group, results in groups.items() for name, x in results.items()}

        with fixed_shapes():
            return record(flat, copies)

    def _guarded_recording(self, roots: list[Any], tensors: list[Tensor], *, retries: bool = True) -> Recording:
        """The first recording shows what to guard, and the second that a call leaves all that as it is."""
        reads, draws = Reads(), foreign_random_state()
        first = self._record(tensors, reads)
        check_repeatable(reads, draws)
        sources: list[Any] = [value.source for value in first.state if not value.is_literal]
        moments = [each.state for each in roots if isinstance(each, torch.optim.Optimizer)]
        self.guards = Guards(watches_for(roots, reads, sources), sources, find(Tensor, moments))
        # Text in the batch is guarded if the code names it. Otherwise a recording must do without it.
        named = {key: x for key, x in self._form.others.items() if key[-1] in reads.users_names() or reads.is_dynamic()}
        self._form = self._form._replace(others=named)
        self._texts = {key: repr(x.tolist()) for key, x in named.items()}
        second = self._record(tensors)
        check_unchanged(self.guards.change())
        if retries and first.describe() != second.describe():
            # A kernel that is built in its first call leaves garbage, for which autograd copies a gradient.
            return self._guarded_recording(roots, tensors, retries=False)
        _check_same(first.describe(), second)
        return first

    def _build(self, options: Options, tensors: list[Tensor], backend: Any) -> None:
        self.function = link(self.recording, backend, backend is not None and not inductor.orders_draws()).forward
        if options.cudagraphs:
            self.captured = CudaGraph(self.function, tensors, self.state)
        elif backend is not None:
            inputs = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            if not all(x.is_cpu for x in (*tensors, *self.state)):
                # Triton builds its launchers in the first run, which may find no compiler.
                with torch.random.fork_rng([inputs[0].device], device_type=inputs[0].device.type), alone():
                    self.function(*inputs, *(x.clone() for x in self.state))
            elif active_group() is None and (captured := capture(self.function, [*inputs, *self.state])) is not None:
                self._is_read = [captured.reads(x) for x in inputs]
                self.captured, captured.inputs = captured, list(itertools.compress(inputs, self._is_read))

    def other_entry(self, others: dict[Any, Any]) -> str | None:
        """Which of the batch's entries that are no tensors is not as it was recorded, or ``None``."""
        return next(
            (f"The entry {key}" for key, text in self._texts.items() if repr(others[key].tolist()) != text), None
        )

    def audit_if_due(self, tensors: list[Tensor]) -> None:
        """Record again now and then, at intervals that no period divides, in case the guards have missed something."""
        if self.calls == self._next_audit:
            self._next_audit = 5 * self._next_audit + 2
            _check_same(self._description, self._record(tensors))

    def run(self, tensors: list[Tensor], autocast: Any) -> Groups:
        self.calls += 1
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # As no_grad does, in a tenth of its time.
        try:
            with _without_autocast() if autocast else _AS_IT_IS:
                if self.captured is None:
                    outputs = self.function(*[x.contiguous() for x in tensors], *self.state)
                else:
                    if self.captured.inputs:
                        foreach_copy_(self.captured.inputs, list(itertools.compress(tensors, self._is_read)))
                    self.captured.replay()
                    outputs = self.captured.outputs
            return self._grouped([x.clone() if copied else x for x, copied in zip(outputs, self._copied)])  # noqa: B905
        finally:
            torch._C._set_grad_enabled(was_enabled)

    def gives(self, group: str) -> bool:
        return any(group == each for each, _ in self._groups)

    def can_run_each(self, count: int) -> bool:
        return isinstance(self.captured, Capture) and not self.calls <= self._next_audit < self.calls + count

    def run_each(self, stacks: list[Tensor], kept: Collection[str], flag: str, passed: Callable[[], None]) -> Groups:
        """Run on each row of ``stacks`` and call ``passed``, until the one result in the group ``flag`` is not 0.

        The groups ``kept`` have a row for each run, and the others are the last run's.
        """
        groups, outputs = [group for group, _ in self.recording.outputs], self.captured.outputs
        is_kept, is_set = [group in kept for group in groups], outputs[groups.index(flag)].numpy()

        def goes_on() -> bool:
            self.calls += 1
            if not is_set:
                passed()
            return not is_set

        with torch.no_grad(), _without_autocast():
            read, watched = list(itertools.compress(stacks, self._is_read)), list(itertools.compress(outputs, is_kept))
            rows = self.captured.replay_each(read, watched, len(stacks[0]), goes_on)
            marks = zip(outputs, is_kept, self._copied, strict=True)
            return self._grouped(
                [rows.pop(0) if stacked else x.clone() if copied else x for x, stacked, copied in marks]
            )

    def _grouped(self, outputs: list[Tensor]) -> Groups:
        results = iter(outputs)
        return {group: dict(zip(names, results)) for group, names in self._groups}  # noqa: B905


def _first(pair: tuple[str, Any]) -> str:
    return pair[0]


def _check_same(description: list[str], recording: Recording) -> None:
    if difference := first_difference(description, recording.describe()):
        raise TraceError(
            f"A Python value that changes from call to call reaches an operator: {difference}. A graph would keep one "
            "value for good, so hold it in a buffer or declare it with register_coefficient."
        )
