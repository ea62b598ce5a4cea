"""Repeatable calls of a private copy of a loss or an estimator, and the comparison of their results."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor, nn

from rlloss.core.estimator import Estimator
from rlloss.core.loss import Loss
from rlloss.core.reduction import is_objective
from rlloss.plumbing.entries import map_leaves, scratch
from rlloss.plumbing.freezing import walk
from rlloss.testing.adapters import AdaptedEstimator, BorrowedLoss, ForeignEstimator, FunctionLoss, Trains
from rlloss.testing.report import NotApplicable
from rlloss.testing.watchers import Widened

#: The one objective of an estimator: a number that depends on every row of its target.
ESTIMATE = "value_estimate"


class Result(NamedTuple):
    """What one call gave: its outputs, the gradient of their total, and the buffers afterwards."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]


def named_parameters(module: nn.Module) -> dict[str, Tensor]:
    # A TorchRL loss hides some of its parameters from its own method.
    return dict(nn.Module.named_parameters(module))


def cloned(batch: TensorDictBase) -> TensorDictBase:
    return map_leaves(lambda _, x: x.clone(), batch)


def duplicate(module: Any) -> Any:
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise AssertionError(
            f"{type(module).__name__} cannot be deep-copied, and the checks work on a copy: {error}\n"
            "Usual cause: an attribute that holds a tensor with a graph, an open file or a lock."
        ) from error


class Probe:
    """A copy of a loss or an estimator, each call of which starts from the same state and random draws."""

    def __init__(
        self, module: Any, batch: TensorDictBase, seed: int = 0, *, double: bool = False, trains: Trains | None = None
    ) -> None:
        if not is_tensor_collection(batch):
            raise TypeError(f"The batch must be a TensorDict, not a {type(batch).__name__}.")
        if isinstance(module, FunctionLoss):
            module = BorrowedLoss(module, batch)
            trains = module.declared()
        elif isinstance(module, AdaptedEstimator):
            module = ForeignEstimator(module, batch)
        for name, parameter in named_parameters(module).items():
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"{name} is lazy and has no value yet. Run the network once first.")
        self.original, self.seed, self.trains, self.is_double = module, seed, trains, double
        self.is_estimator = isinstance(module, Estimator | ForeignEstimator)
        self.is_ours = isinstance(module, Loss | Estimator)
        self.name: str = module.label if isinstance(module, BorrowedLoss | ForeignEstimator) else type(module).__name__
        #: What several laws share, by the function that makes it.
        self.shared: dict[Any, Any] = {}
        self.module: Any = duplicate(module).double() if double else duplicate(module)
        self.batch = map_leaves(lambda _, x: (x.double() if double and x.is_floating_point() else x).detach(), batch)
        self.parameters = {name: p for name, p in named_parameters(self.module).items() if p.requires_grad}
        self._baseline: Result | None = None
        self.remember()

    def fork(self, *, double: bool = False, batch: TensorDictBase | None = None) -> "Probe":
        """Another copy of the original, for a check that has to change it."""
        batch = self.batch if batch is None else batch
        return Probe(self.original, batch, self.seed, double=double, trains=self.trains)

    def remember(self) -> None:
        """Take the running state as it is now for the start of every call."""
        self._state: list[tuple[Any, str, Any, Tensor | None]] = [
            (slots, name, x, x.detach().clone() if isinstance(x, Tensor) else None)
            for owner in walk(self.module)
            for slots in (owner._buffers, owner.__dict__)
            for name, x in slots.items()
            if type(x) in (int, float) or (type(x) is Tensor and not x.is_meta)
        ]

    def rewind(self) -> None:
        for slots, name, x, saved in self._state:
            slots[name] = x
            if saved is not None and not torch.equal(x, saved):
                x.data.copy_(saved)
        self.reseed()

    def reseed(self) -> None:
        torch.default_generator.manual_seed(self.seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(self.seed)

    def evaluate(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """The outputs with their graphs, from the present state and on ``batch`` itself."""
        with Widened() if self.is_double and not self.is_ours else nullcontext():
            if not self.is_estimator:
                found = self.module(batch)
                # A loss may give data for the next one as well, as TorchRL's Dreamer does.
                found = found[0] if isinstance(found, tuple) else found
                return {str(name): x for name, x in found.items(True, True) if isinstance(x, Tensor)}
            target, written = self.module.value_estimate(batch), self.module(scratch(batch))
        keys = self.module.out_keys if self.is_ours else written
        # Not linear, so that errors in two rows do not cancel.
        return {ESTIMATE: target.asinh().sum(), **{str(key): written[key] for key in keys}}

    def call(self, batch: TensorDictBase | None = None) -> dict[str, Tensor]:
        """The outputs with their graphs. Differentiate them before the next call, which rewinds the buffers."""
        self.rewind()
        return self.evaluate(cloned(self.batch if batch is None else batch))

    def objectives(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The objectives among ``outputs``, as scalars."""
        return {name: x.sum() for name, x in outputs.items() if is_objective(name) or name == ESTIMATE}

    def total(self, outputs: Mapping[str, Tensor]) -> Tensor:
        objectives = list(self.objectives(outputs).values())
        if not objectives:
            what = f"{self.name} gives no objective, only {list(outputs)}."
            raise failure(what, "a name that does not start with 'loss_'.")
        return sum(objectives[1:], objectives[0])

    def run(self, batch: TensorDictBase | None = None) -> Result:
        return self.result(self.call(batch))

    def result(self, outputs: Mapping[str, Tensor]) -> Result:
        return Result(
            {name: x.detach() for name, x in outputs.items()},
            differentiate(self.total(outputs), self.parameters),
            {name: x.detach().clone() for name, x in nn.Module.named_buffers(self.module)},
        )

    @property
    def baseline(self) -> Result:
        if self._baseline is None:
            self._baseline = self.run()
        return self._baseline


def differentiate(objective: Tensor, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradient for each leaf, with zeros where there is no route."""
    live = {name: x for name, x in leaves.items() if x.requires_grad and objective.requires_grad}
    found = torch.autograd.grad(objective, [*live.values()], retain_graph=True, allow_unused=True) if live else ()
    gradients = {name: x for name, x in zip(live, found, strict=True) if x is not None}
    return {name: gradients[name] if name in gradients else torch.zeros_like(x) for name, x in leaves.items()}


@contextmanager
def isolated() -> Iterator[None]:
    """A block with gradients on, after which the random state is what it was."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(list(devices)), torch.enable_grad():
        yield


def _size(x: Tensor) -> float:
    return float(x.double().nan_to_num(0.0, 0.0, 0.0).abs().max()) if x.numel() else 0.0


def mismatch(expected: Tensor, found: Tensor, floor: float = 1.0) -> str | None:
    """How two tensors differ by more than rounding, which is judged at their own size and at least at ``floor``."""
    if expected.shape != found.shape:
        return f"has shape {list(found.shape)} instead of {list(expected.shape)}"
    if torch.equal(expected, found):
        return None
    # A float64 buffer may have been fed by float32 networks.
    precision = max(torch.finfo(expected.dtype).eps, 2**-23) if expected.is_floating_point() else 0.0
    tolerance = precision**0.6 * max(_size(expected), floor)
    wrong = ~torch.isclose(expected.double(), found.double(), rtol=0, atol=tolerance, equal_nan=True)
    if not wrong.any():
        return None
    return f"is {found[wrong][0].item():.6g} instead of {expected[wrong][0].item():.6g}"


def difference(expected: Result, found: Result) -> str | None:
    """The first way in which two results differ, as a clause."""
    # A gradient that cancels to nearly nothing carries the rounding of the large ones.
    floors = (1.0, max(map(_size, expected.gradients.values()), default=0.0) + 0.01, 1.0)
    labels = ("{}", "the gradient of {}", "the buffer {}")
    for label, floor, before, after in zip(labels, floors, expected, found, strict=True):
        for name, x in before.items():
            problem = mismatch(x, after[name], floor) if name in after else "is missing"
            if problem:
                return f"{label.format(name)} {problem}"
    return None


def failure(what: str, cause: str) -> AssertionError:
    return AssertionError(f"{what}\nUsual cause: {cause}")


def require_same(expected: Result, found: Result, when: str, cause: str) -> None:
    if problem := difference(expected, found):
        raise failure(f"{when}, {problem}.", cause)


@contextmanager
def blaming(when: str, cause: str) -> Iterator[None]:
    """Turn an exception from the code under test into a failure."""
    try:
        yield
    except (AssertionError, NotApplicable):
        raise
    except Exception as error:
        raise failure(f"{when}, the call raised {type(error).__name__}: {error}", cause) from error
