"""What surrounds each loss's ``forward``: its modes, and the call with keyword tensors."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict
from torch import Tensor

from rlloss.plumbing.entries import MASK_KEYS
from rlloss.plumbing.modes import training_modes
from rlloss.plumbing.names import add_nearest_argument
from rlloss.plumbing.torchrl_internals import LossBase

if TYPE_CHECKING:
    _TorchRLMeta = type
else:
    _TorchRLMeta = type(LossBase)


def _in_training_modes(forward: Any) -> Any:
    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        with training_modes(self.deterministic_sampling_mode):
            if args or "tensordict" in kwargs or not all(isinstance(x, Tensor) for x in kwargs.values()):
                return forward(self, *args, **kwargs)
            output = forward(self, _from_keywords(self, kwargs))
        results = tuple(output[key] for key in self.out_keys)
        return results[0] if len(results) == 1 else results

    return wrapper


def _from_keywords(loss: Any, tensors: dict[str, Tensor]) -> TensorDict:
    """The batch that keywords such as ``next_reward`` spell. Its shape is what all entries start with."""
    keys = [*loss.in_keys, *MASK_KEYS, ("collector", "traj_ids")]
    known = {key if isinstance(key, str) else "_".join(key): key for key in keys}
    entries = {
        known.get(name, ("next", name[5:]) if name.startswith("next_") else name): x for name, x in tensors.items()
    }
    batch = TensorDict(entries).auto_batch_size_()
    # Vectors of one size everywhere would pass for a further batch dimension.
    return batch.auto_batch_size_(min(batch.ndim, max(1, max((x.ndim for x in tensors.values()), default=0) - 1)))


class LossMeta(_TorchRLMeta):
    def __init__(cls: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        # TorchRL wraps even an inherited forward, in an exploration type that other threads would see.
        del cls.forward
        if "forward" in namespace:
            cls.forward = _in_training_modes(namespace["forward"])

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """That of ``__init__``, which ``__call__`` would hide from ``help`` and from notebooks."""
        return inspect.Signature(list(inspect.signature(cls.__init__).parameters.values())[1:])

    if not TYPE_CHECKING:  # An editor would show this signature for every loss.

        def __call__(cls, *args, **kwargs):
            try:
                loss = super().__call__(*args, **kwargs)
            except TypeError as error:
                add_nearest_argument(error, cls.__init__)
                raise
            # Only now do the estimators and parts that `keys` must reach exist.
            loss.set_keys(**loss.__dict__.pop("_initial_keys", {}))
            return loss
