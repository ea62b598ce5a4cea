"""What makes a loss of plain submodules work with TorchRL's updaters and with ``DistributedDataParallel``."""

import functools
from typing import TYPE_CHECKING, Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlloss.core.reduction import objectives
from rlloss.core.settings import hand_on, set_estimator
from rlloss.core.updaters import Targets
from rlloss.networks.targets import follow
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.entries import MASK_KEYS
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, Keys, Renamable, accepted, check_accepted, rename
from rlloss.plumbing.modes import training_modes
from rlloss.plumbing.torch_internals import active_ddp
from rlloss.plumbing.torchrl_internals import LossBase, drop_target_reminder, is_loss_module

if TYPE_CHECKING:
    _LossMeta = type
else:
    _LossMeta = type(LossBase)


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


class _Meta(_LossMeta):
    def __init__(cls: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        # TorchRL wraps even an inherited forward, in an exploration type that other threads would see.
        del cls.forward
        if "forward" in namespace:
            cls.forward = _in_training_modes(namespace["forward"])

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        loss = super().__call__(*args, **kwargs)
        # Only now do the estimators and parts that `keys` must reach exist.
        loss.set_keys(**loss.__dict__.pop("_initial_keys", {}))
        return loss


class AdaptedLoss(Renamable, Tunable, Targets, LossBase, metaclass=_Meta):
    """The base of ``Loss``."""

    if not TYPE_CHECKING:
        # LossModule adapts these to its functional parameters; plain submodules need the originals.
        named_parameters = nn.Module.named_parameters
        __getattr__ = nn.Module.__getattr__
        __repr__ = nn.Module.__repr__

    def __init__(self, keys: Keys | None) -> None:
        super().__init__()
        drop_target_reminder(self)
        self._initial_keys = dict(keys or {})

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_modules" in self.__dict__ and "_initial_keys" not in self.__dict__
        if not (built and not hasattr(self, name) and hand_on(self, name, value)):
            super().__setattr__(name, value)

    def make_value_estimator(self, value_type: Any = None, **settings: Any) -> Any:
        """As in TorchRL, for a loss with one estimator: set its ``gamma`` or ``lmbda``, or put another in its place."""
        if set_estimator(self, value_type, settings):
            return self
        return super().make_value_estimator(value_type, **settings)  # type: ignore[misc]

    def set_keys(self, **keys: Key | None) -> None:
        """Rename entries, as in ``set_keys(action=("agents", "action"))``, in every part and estimator that has them.

        ``None`` restores a default.
        """
        holders = _key_holders(self)
        check_accepted(type(self).__name__, keys, [name for holder in holders for name in accepted(holder)])
        for holder in holders:
            own = {name: key for name, key in keys.items() if name in accepted(holder)}
            if isinstance(holder, AdaptedLoss):
                rename(holder, own)
            elif own:
                holder.set_keys(**own)

    def trained_parameters(self) -> list[nn.Parameter]:
        raise NotImplementedError

    def reset_parameters_recursive(self) -> None:
        """Initialise the trained networks anew, and set their targets to them."""
        trained = set(self._awaited_parameters())
        for module in walk(self):
            if is_loss_module(module) and not isinstance(module, AdaptedLoss):
                cast(Any, module).reset_parameters_recursive()
            elif hasattr(type(module), "reset_parameters") and not trained.isdisjoint(module.parameters()):
                cast(Any, module).reset_parameters()
        follow(self._target_pairs(), 1.0)

    def _awaited_parameters(self) -> list[nn.Parameter]:
        try:
            return self.trained_parameters()
        except NotImplementedError:
            return [p for p in self.parameters() if p.requires_grad]

    def _satisfy_ddp(self, output: dict[str, Tensor]) -> None:
        """DDP waits for a gradient for each parameter, and a term may use only some layers of a network it trains."""
        if active_ddp() is not None and torch.is_grad_enabled():
            first = objectives(output)[0]
            output[first] = output[first] + sum(p.flatten()[:0].sum() for p in self._awaited_parameters())

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP would wait for the gradients of networks that are only read, such as a behaviour policy."""
        awaited = set(self._awaited_parameters())
        return [
            name for name, p in self.named_parameters(remove_duplicate=False) if p.requires_grad and p not in awaited
        ]


def _key_holders(module: nn.Module) -> list[Any]:
    """The modules with keys to rename. One of TorchRL's losses passes names on to its own estimator."""
    holders = [module] if accepted(module) else []
    if is_loss_module(module) and not isinstance(module, AdaptedLoss):
        return holders
    return holders + [holder for child in module.children() for holder in _key_holders(child)]
