"""The parts of a run that follow its settings: environments, storage, optimisers and updates."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil
import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor
from torchrl.data import LazyTensorStorage

from rlloss.core.loss import Loss
from rlloss.core.update import Update
from rlloss.training.callbacks import Callback
from rlloss.training.config import RunConfig, RunError
from rlloss.training.environments import GymBatch
from rlloss.training.making import EnvSettings
from rlloss.training.metrics import Metrics
from rlloss.training.processes import Processes
from rlloss.training.spaces import Pixels, Spaces

MOST_COPIES, MOST_WORKERS = 65_536, 1024


class Builder:
    """The half of :class:`Run` that a recipe uses before its loop."""

    recipe: str
    config: RunConfig
    spaces: Spaces
    env_settings: EnvSettings
    device: torch.device
    processes: Processes
    callbacks: list[Callback]
    _exits: ExitStack
    _metrics: Metrics
    _left: float
    _trained: set[Tensor]

    def make_env(
        self, count: int, *, continuous: bool = False, pixels: Pixels | None = None, images: bool | Pixels = False
    ) -> GymBatch:
        """``count`` copies of the environment.

        Args:
            count: How many.
            continuous: Only bounded continuous actions will do.
            pixels: Observe the rendered picture, in this form.
            images: Whether the recipe can take an environment's own images, or the form that it wants them in.
        """
        config, form = self.config, images if isinstance(images, Pixels) else None
        if count > (most := MOST_WORKERS if config.env_workers else MOST_COPIES):
            raise RunError(f"--envs must be at most {most}, not {count}.")
        self.env_settings = EnvSettings(
            config.env, config.keywords(), config.action_repeat, pixels, form, config.raw_env
        )
        options = {"workers": config.env_workers, "clip_rewards": self.env_settings.is_atari}
        env = GymBatch(self.env_settings, count, device=self.device, **options)  # type: ignore[arg-type]
        self._exits.callback(env.close)
        self.spaces = env.spaces
        if env.spaces.pixels and not (images or pixels):
            raise RunError(
                f"{config.env} observes images, and {self.recipe} takes vectors. Try ppo, dqn or dreamer-v3, or "
                "flatten them with --raw-env."
            )
        if continuous and (env.spaces.discrete or not np.isfinite([env.spaces.low, env.spaces.high]).all()):
            kind = "discrete" if env.spaces.discrete else "unbounded"
            raise RunError(
                f"{self.recipe} needs bounded continuous actions, and {self.config.env} has {kind} ones. Try ppo."
            )
        return env

    def storage(self, capacity: int, *, ndim: int = 1) -> LazyTensorStorage:
        """Room on the device for ``capacity`` frames, or for all that this process will collect if that is less."""
        frames = -(-self.config.frames // self.processes.count)
        rows, spaces = min(capacity, frames), getattr(self, "spaces", None)
        size = rows * spaces.observation_size * (1 if spaces.pixels else 4) * (3 - ndim) if spaces else 0
        # The CPU hands out memory that it does not have, and a GPU refuses at once.
        if self.device.type == "cpu" and size > psutil.virtual_memory().total:
            raise RunError(
                f"The buffer would take {size / 2**30:,.0f} GiB, which is more than there is. Lower --buffer-size."
            )
        return LazyTensorStorage(rows, ndim=ndim, device=self.device)

    def adam(self, parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
        """Adam in one fused kernel. A dictionary gives a named group for each of its lists of parameters."""
        capture = self.config.cudagraphs
        rate = torch.tensor(lr, device=self.device) if capture else lr
        if isinstance(parameters, Mapping):
            parameters = [{"name": name, "params": list(group)} for name, group in parameters.items()]
        fused = self.device.type in ("cpu", "cuda")
        return torch.optim.Adam(parameters, rate, fused=fused, capturable=capture, **options)

    def update(self, loss: Loss, optimizer: Any, **options: Any) -> Callable[[TensorDictBase], TensorDictBase]:
        """An :class:`~rlloss.Update` that follows ``--compile`` and ``--cudagraphs``, and records its metrics.

        ``options`` are its ``tau`` and ``max_grad_norm``, and a ``prefix`` for the metrics' names.
        """
        prefix = options.pop("prefix", "")
        updates = [Update(loss, optimizer, compile=self.config.compile, cudagraphs=self.config.cudagraphs, **options)]
        groups = [group for each in updates[0].optimizers for group in each.param_groups]
        self._trained.update(p for group in groups for p in group["params"])
        self._exits.callback(updates.clear)  # NCCL cannot close a group while a graph that uses it is alive.

        return self.observed(loss, lambda batch: updates[0](batch), prefix=prefix)

    def observed(
        self, loss: Loss, step: Callable[[TensorDictBase], TensorDictBase], *, prefix: str = ""
    ) -> Callable[[TensorDictBase], TensorDictBase]:
        """``step``, any update of ``loss``, with the callbacks around it and its metrics recorded."""

        def observed_step(batch: TensorDictBase) -> TensorDictBase:
            for callback in self.callbacks:
                callback.before_update(self, loss, batch)
            out = step(batch)
            self._metrics.record({prefix + name: x for name, x in out.items()} if prefix else out)
            for callback in self.callbacks:
                callback.after_update(self, loss, batch, out)
            return out

        return observed_step

    def anneal(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        """Set the learning rate to what is left of ``lr`` on a straight line to zero."""
        rate = lr * self._left
        for group in optimizer.param_groups:
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def compiled(self, loss: Any) -> Any:
        """``loss`` under ``torch.compile`` if ``--compile`` is on, for a step that :meth:`update` does not cover."""
        return torch.compile(loss, fullgraph=self.processes.count == 1) if self.config.compile else loss

    def captured(self, update: Callable[[TensorDictBase], Any]) -> Callable[[TensorDictBase], Any]:
        """``update``, which returns detached metrics; under ``--cudagraphs``, a graph for each shape of batch."""
        if not self.config.cudagraphs:
            return update
        graphs: dict[torch.Size, Any] = {}
        self._exits.callback(graphs.clear)

        def replay(batch: TensorDictBase) -> Any:
            batch = batch.to(self.device)  # A collector leaves traj_ids on the CPU.
            if batch.shape not in graphs:
                graphs[batch.shape] = CudaGraphModule(update, warmup=3, device=self.device)
            return graphs[batch.shape](batch)

        return replay

    def backward(self, objective: Tensor, *optimizers: torch.optim.Optimizer) -> None:
        """Give the optimisers' parameters the gradient of ``objective``, averaged over the processes."""
        parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        objective.backward()
        self.processes.average_gradients(parameters)
