"""Record each operator of a call, backward pass included, and undo what the call changed."""

import bisect
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tensordict
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from rlloss._torch import tracer
from rlloss.compiler.nests import find, replace
from rlloss.plumbing.draws import is_draw, state_of
from rlloss.plumbing.faults import refuse_if
from rlloss.plumbing.fused_steps import BINDERS as FUSED_STEPS

aten = torch.ops.aten
_SAME_TENSOR = (aten.detach.default, aten.alias.default, aten.detach_.default)
_INTERNAL = tuple(str(Path(file).parent) for file in (torch.__file__, tensordict.__file__, __file__))
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_RECURRENT = (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu)
_LEAVES_TORCH = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


class TraceError(RuntimeError):
    """A function does something that a graph of its operators would not repeat."""

    #: Whether the call has been made all the same, eagerly.
    has_run = False


class Value:
    """A tensor of a recording.

    Attributes:
        maker: The operation that made it, or ``None`` for an input.
        source: For an input that is not an argument of the call: the tensor itself, such as a weight.
    """

    def __init__(self, x: Tensor, maker: "Operation | None" = None) -> None:
        self.layout = (tuple(x.shape), x.stride(), x.dtype, x.device)
        self.maker, self.is_literal = maker, False
        self.source: Tensor | None = None

    @property
    def base(self) -> "Value":
        """The value whose memory this one views."""
        return self.maker.args[0].base if self.maker is not None and self.maker.func.is_view else self


class Operation:
    """One call of an operator. ``step`` is 0, or tells apart the turns of loops and their backward passes."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], step: int) -> None:
        self.func, self.args, self.kwargs, self.step = func, args, kwargs, step
        self.results: Any = None
        self.compiled_as: Any = None

    @property
    def reads(self) -> list[Value]:
        return find(Value, (self.args, self.kwargs))


class Recording(NamedTuple):
    arguments: list[Value]
    state: list[Value]
    operations: list[Operation]
    outputs: dict[Any, Value]

    def describe(self) -> list[str]:
        """Each operator with its arguments, apart from the values of tensors that are not spelled out in the code."""
        names: dict[Value, int] = {}

        def name(value: Value) -> Any:
            if value.source is None:
                return f"tensor {names.setdefault(value, len(names))}"
            return value.source.tolist() if value.is_literal else f"the tensor at {value.source.data_ptr():#x}"

        return [f"{each.func}{replace(Value, name, (*each.args, *each.kwargs.values()))}" for each in self.operations]


def _calling_line() -> traceback.FrameSummary:
    frames = traceback.extract_stack()
    return next(f for f in reversed(frames) if not f.filename.startswith(_INTERNAL) or "distributions" in f.filename)


def _refusal(what: str) -> TraceError:
    frame = _calling_line()
    return TraceError(
        f"{frame.filename}:{frame.lineno}: `{frame.line}` {what}, so it cannot be traced. Write it with tensor "
        "operations of fixed shape, such as torch.where, or leave compile and cudagraphs off."
    )


@contextmanager
def _without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


class _KeepsInTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:
            # An assignment is no operator, and a graph keeps its tensors in place.
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise _refusal("gives a tensor data of another shape or dtype")
            return args[0].data.copy_(args[1].detach())
        if func in _LEAVES_TORCH:
            raise _refusal("takes a tensor's values out of PyTorch")
        if func in _RECURRENT:
            # cuDNN reads its weights through their storage, which is no operator that a graph could repeat.
            # oneDNN keeps what its backward pass needs only while gradients are on, and a graph runs without.
            with torch.backends.cudnn.flags(enabled=False), _without_onednn():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for position, argument in enumerate(func._schema.arguments):
        # BatchNorm's schemas do not say that they change the running statistics.
        if (argument.alias_info is not None and argument.alias_info.is_write) or argument.name.startswith("running_"):
            found += find(Tensor, args[position] if position < len(args) else kwargs.get(argument.name))
    return found


def _out_of_place(func: Any) -> Any:
    """The overloads' names need not match: ``transpose_.default`` is ``transpose.int``."""
    packet, names = getattr(aten, func._opname[:-1]), [each.name for each in func._schema.arguments]
    overloads = [
        getattr(packet, name) for name in (func._overloadname, *packet.overloads()) if name in packet.overloads()
    ]
    return next(x for x in overloads if [each.name for each in x._schema.arguments] == names)


class Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._values: Any = WeakIdKeyDictionary()
        for x in arguments:
            self._values[x] = Value(x)
        self.recording = Recording([self._values[x] for x in arguments], [], [], {})
        # What the state held: at first, and before a change that the graph must be able to undo.
        self._original: dict[Value, Tensor] = {}
        self._before: dict[Value, Tensor] = {}
        #: Whether the batch is refused, once an update has come to its steps.
        self.halted: Tensor | None = None
        self._step, self._steps = 0, 0
        # Where, among autograd's node numbers, each step begins or ends.
        self._marks, self._marked_steps = [-1], [0]
        #: The result of the latest exchange between ranks, which the next one must follow.
        self.last_exchange: Tensor | None = None
        self._generators = [torch.device("cpu"), *{x.device for x in arguments if x.is_cuda}]
        self._after_draws = list(map(state_of, self._generators))

    @contextmanager
    def step(self) -> Iterator[None]:
        outer, self._steps = self._step, self._steps + 1
        self._enter_step(outer or self._steps)
        yield
        self._enter_step(outer)

    def _enter_step(self, step: int) -> None:
        self._step = step
        self._marks.append(torch._C._autograd._get_sequence_nr())
        self._marked_steps.append(step)

    def _current_step(self) -> int:
        node = torch._C._current_autograd_node()
        if node is None or not self._steps:
            return self._step
        if node.name().endswith("AccumulateGrad"):  # It has no place among the numbers.
            return self.recording.operations[-1].step
        return -self._marked_steps[bisect.bisect_right(self._marks, node._sequence_nr()) - 1]

    refusal = staticmethod(_refusal)

    def value_of(self, x: Tensor) -> Value:
        if x not in self._values:
            value = self._values[x] = Value(x)
            value.source = x
            self.recording.state.append(value)
        return self._values[x]

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Operation:
        args, kwargs = replace(Tensor, self.value_of, (args, kwargs))
        operation = Operation(func, args, kwargs, self._current_step())
        self.recording.operations.append(operation)
        return operation

    def _checked_flag(self, func: Any, args: Any) -> Any:
        """Distributions test their arguments with an ``if``. PyTorch's tests are dropped, and the others repeated."""
        frame = _calling_line()
        package = Path(frame.filename).parent.parts[-3:]
        is_flag = func is aten._local_scalar_dense.default and args[0].dtype == torch.bool
        if not (is_flag and package[-1] == "distributions" and {"torch", "torchrl"} & set(package)):
            raise _refusal("reads a tensor's values to choose a number, a branch or a shape")
        flag = func(*args)
        if "torchrl" in package:
            changed = self.__torch_dispatch__(aten.ne.Scalar, (), (args[0], flag))
            refuse_if(changed, f"`{frame.line}` has changed since it was traced.")
        return flag

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What runs below an operator runs again with it, so nothing there needs a guard.
        noting = sys.getprofile()
        if not inspect.ismethod(noting):
            return self._dispatch(func, types, args, kwargs or {})
        sys.setprofile(None)
        try:
            return self._dispatch(func, types, args, kwargs or {})
        finally:
            sys.setprofile(noting)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket is aten.set_:
            raise _refusal("points a tensor at other memory")
        if torch.Tag.data_dependent_output in func.tags or _has_unknown_shape(func, args, kwargs):
            return self._checked_flag(func, args)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func in _SAME_TENSOR:
            value = self.value_of(args[0])
            self._values[out := func(*args, **kwargs)] = value
            return out
        if func is aten.lift_fresh.default:  # From torch.tensor(...).
            self.value_of(args[0]).is_literal = True
            return self.__torch_dispatch__(aten.clone.default, types, args)
        if find((torch.Generator, torch.ScriptObject), (args, kwargs)):
            raise _refusal("uses a generator or a process group of its own")
        is_view = torch.Tag.inplace_view in func.tags
        written = [] if is_view else written_by(func, args, kwargs)
        for base in (self.value_of(x).base for x in written):
            if base.source is not None and base not in self._original:
                self._original[base] = base.source.detach().clone()
            if base.source is not None and base not in self._before and func not in FUSED_STEPS:
                self._before[base] = self.__torch_dispatch__(aten.clone.default, (), (base.source,))
        operation = self._add(func, args, kwargs)
        if is_view:
            operation.func = _out_of_place(func)
        if is_draw(func, args, kwargs):
            self.check_generators()
        out = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._after_draws = list(map(state_of, self._generators))

        def result(x: Tensor) -> Value | None:
            if any(x is changed for changed in written):
                return None
            self._values[x] = Value(x, operation)
            return self._values[x]

        operation.results = replace(Tensor, result, out)
        return out

    def check_generators(self) -> None:
        if not all(map(torch.equal, self._after_draws, map(state_of, self._generators))):
            raise TraceError(
                "The call seeds or rewinds PyTorch's generator, as gradient checkpointing does around dropout, and a "
                "graph would draw other numbers. Leave that out, or leave compile and cudagraphs off."
            )

    @torch.no_grad()
    def gate(self, refused: Tensor) -> None:
        """Have the graph put back all state that it has changed so far, if the batch is ``refused``."""
        for value, before in self._before.items():
            state: Any = value.source
            state.copy_(torch.where(refused.to(state.device), before, state))

    def undo(self) -> None:
        for value, before in self._original.items():
            value.source.data.copy_(before)  # type: ignore[union-attr]


def _has_unknown_shape(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None


def record(function: Callable[[], dict[Any, Tensor]], arguments: Sequence[Tensor]) -> Recording:
    """The operators of ``function()``, which reads ``arguments``. What it changes or draws is undone."""
    recorder, devices = Recorder(arguments), list({x.device for x in arguments if not x.is_cpu})
    same_draws = torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")
    torch.clear_autocast_cache()  # A cast of a weight from before would pass for a weight.
    try:
        tracer.recorder = recorder
        with same_draws, torch.autograd.set_multithreading_enabled(False), _KeepsInTorch(), recorder:
            outputs = function()
            with _disable_current_modes():
                recorder.check_generators()
        recorder.recording.outputs.update({name: recorder.value_of(x) for name, x in outputs.items()})
    finally:
        tracer.recorder = None
        recorder.undo()
        torch.clear_autocast_cache()
    return recorder.recording
