"""What surrounds a recipe's loop: its folder, progress, metrics, checkpoints and final score."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.checkpoint import StopOnSignal
from torchrl.data import LazyTensorStorage
from tqdm import tqdm

from rlloss._extras import MissingExtraError, require
from rlloss.compiler.policy import CompiledPolicy
from rlloss.core.loss import Loss
from rlloss.core.update import Update
from rlloss.functional import across_ranks
from rlloss.migrations import updates_made
from rlloss.networks.policies import NoRoomError
from rlloss.plots import plot_learning_curves
from rlloss.plumbing.faults import BatchError
from rlloss.training import files
from rlloss.training.action_checks import ActionChecks
from rlloss.training.callbacks import load_callback
from rlloss.training.checkpoints import Checkpoint, Updates
from rlloss.training.collecting import EpisodeNumbers, make_collector
from rlloss.training.config import RunConfig, RunError
from rlloss.training.envs.factory import EnvSettings
from rlloss.training.envs.gym_batch import EnvError, GymBatch
from rlloss.training.envs.requirements import check_copies, check_memory, check_same_meaning, check_spaces, meaning
from rlloss.training.envs.spaces import Pixels, Spaces
from rlloss.training.evaluation import OPEN_RUN, evaluate
from rlloss.training.experience import Experience, write_log
from rlloss.training.folders import check_folder, check_label, folder_of, has_progress, identity, locked, write_label
from rlloss.training.metrics import Metrics
from rlloss.training.overrides import set_coefficients
from rlloss.training.processes import Processes
from rlloss.training.saving import save_policy
from rlloss.training.updating import STEPS_WORTH_COMPILING, ObservedStep, RunUpdate

LOG_POINTS = 100


class Interrupted(KeyboardInterrupt):
    """The run stopped on a signal, after writing a checkpoint."""


class Run:
    """One training run, as a ``with`` block. Build everything, :meth:`track` it, loop, and :meth:`finish`.

    Attributes:
        frames: The progress so far, over all processes.
        logging: Whether this turn of the loop ends with writing metrics, so that costly ones are worth recording.
    """

    spaces: Spaces

    def __init__(self, recipe: str, config: RunConfig) -> None:
        self.recipe, self.config, self.folder = recipe, config, folder_of(recipe, config)
        self.frames, self.logging, self._opened = 0, False, False
        self._resumed_at, self._total, self._labelled = 0, 0, False
        self._policy: nn.Module | None = None
        self.env_settings = EnvSettings("")
        self._components: dict[str, Any] = {"experience": Experience()} if config.save_log else {}
        self._metrics, self._exits, self._trained = Metrics(), ExitStack(), set[Tensor]()
        self._applied: list[str] = []
        self._updates = Updates()
        self._actions = ActionChecks(self, self._components)
        self._started = self._saved = time.monotonic()

    def __enter__(self) -> Self:
        config = self.config
        config.check()
        if config.tensorboard:
            require("tensorboard", "tensorboard")
        self.callbacks = [load_callback(setting) for setting in config.callbacks]
        with ExitStack() as exits:
            self.processes = Processes(config.device)
            exits.callback(self.processes.close)
            self.device, self.writes = self.processes.device, self.processes.rank == 0
            if config.cudagraphs and self.device.type != "cuda":
                raise RunError("--cudagraphs needs --device cuda.")
            lower = "Lower their widths, their number or --batch-size."
            check_memory(config.least_memory(), self.device, "The networks", lower)
            if self.writes:
                exits.enter_context(locked(self.folder))
            check_folder(self.folder, self.recipe, config)
            # A run that was killed before its first checkpoint starts anew.
            self._resumes = config.resume and ((self.folder / "checkpoint.pt").exists() or has_progress(self.folder))
            self.processes.gather(None)  # Everyone has looked at the folder before anyone writes to it.
            torchrl_logger = logging.getLogger("torchrl")
            exits.callback(torchrl_logger.setLevel, torchrl_logger.level)
            torchrl_logger.setLevel(logging.WARNING)
            exits.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
            exits.enter_context(across_ranks())
            exits.callback(OPEN_RUN.reset, OPEN_RUN.set(self))
            exits.callback(self._metrics.close)
            torch.manual_seed(config.seed)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._exits:
            if isinstance(error, Exception):
                with suppress(BatchError):  # Of later batches, which were refused for the same cause.
                    self._metrics.write(self.frames)  # If a non-finite loss came first, that is the cause to report.
            if isinstance(error, BatchError):
                raise RunError(f"At frame {self.frames}: {error} The last checkpoint is kept.") from error
            if isinstance(error, NoRoomError):
                raise RunError(f"{error} Or try td3 or ppo.") from error
            if self.processes.lost_one(error):
                raise RunError(
                    f"Another process of the run has stopped, at frame {self.frames}. Continue from the last "
                    f"checkpoint with --resume --out {self.folder}"
                ) from error

    def seed(self, purpose: int) -> int:
        """A seed that differs for each purpose, each process and after a resume, so that no episode is played twice."""
        return int(
            np.random.SeedSequence([self.config.seed, purpose, self.processes.rank, self.frames]).generate_state(1)[0]
        )

    def at_exit(self, function: Callable[[], Any]) -> None:
        """Call ``function`` when the run ends, however it ends."""
        self._exits.callback(function)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Note scalars, without waiting for the device. Their means are written about a hundred times per run."""
        self._metrics.record(metrics)

    def make_env(
        self,
        count: int,
        *,
        continuous: bool = False,
        pixels: Pixels | None = None,
        images: bool | Pixels = False,
        vector: bool = False,
    ) -> GymBatch:
        """``count`` copies of the environment, which take bounded continuous actions between -1 and 1.

        Args:
            count: How many.
            continuous: Only bounded continuous actions will do.
            pixels: Observe the rendered image, in this form.
            images: Whether the recipe can take an environment's own images, or the form that it wants them in.
            vector: Whether it can take an ``observation`` beside those ``pixels``.
        """
        config, form = self.config, images if isinstance(images, Pixels) else None
        check_copies(count, workers=config.env_workers)
        self.env_settings = EnvSettings.of(config, pixels, form)
        options = {"workers": config.env_workers, "clip_rewards": self.env_settings.is_atari}
        env = GymBatch(self.env_settings, count, device=self.device, **options)  # type: ignore[arg-type]
        self._exits.callback(env.close)
        self._actions.envs.append(env)
        self.spaces = env.spaces
        check_spaces(
            env.spaces, self.recipe, config.env, continuous=continuous, images=bool(images or pixels), vector=vector
        )
        return env

    def scale_actions(self, actions: Tensor) -> Tensor:
        """Actions in the environment's units, such as a log's, as the run's networks see them."""
        return self._actions.scale(actions)

    def storage(self, capacity: int, *, ndim: int = 1) -> LazyTensorStorage:
        """Room on the device for ``capacity`` frames, or for all that this process will collect if that is less."""
        frames = -(-self.config.frames // self.processes.count)
        rows, spaces = min(capacity, frames), getattr(self, "spaces", None)
        size = rows * spaces.observation_bytes * (3 - ndim) if spaces else 0
        check_memory(size, self.device, "The buffer", "Lower --buffer-size.")
        return LazyTensorStorage(rows, ndim=ndim, device=self.device)

    def adam(self, parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
        """Adam in one fused kernel. A dictionary gives a named group for each of its lists of parameters."""
        capture = self.config.cudagraphs
        rate = torch.tensor(lr, device=self.device) if capture else lr
        if isinstance(parameters, Mapping):
            parameters = [{"name": name, "params": list(group)} for name, group in parameters.items()]
        fused = self.device.type in ("cpu", "cuda")
        return torch.optim.Adam(parameters, rate, fused=fused, capturable=capture, **options)

    def update(self, loss: Loss, optimizer: Any, **options: Any) -> RunUpdate:
        """An :class:`~rlloss.Update` that follows the run's flags, calls the callbacks and records its metrics.

        ``options`` are its other arguments, and a ``prefix`` for the metrics' names. Checkpoints hold its state.
        """
        config, prefix = self.config, options.pop("prefix", "")
        options = {"autocast": torch.bfloat16 if config.bfloat16 else None, **options}
        update = Update(loss, optimizer, compile=bool(config.compile), cudagraphs=config.cudagraphs, **options)
        groups = [group for each in update.optimizers for group in each.param_groups]
        self._trained.update(p for group in groups for p in group["params"])
        self._updates.add(prefix, update)
        # NCCL cannot close a group while a graph that uses it is alive.
        self._exits.callback(setattr, update, "_traced", None)
        return RunUpdate(self, update, prefix, decides=config.compile is None and not config.cudagraphs)

    def observed(
        self, loss: Loss, step: Callable[[TensorDictBase], TensorDictBase], *, prefix: str = ""
    ) -> Callable[[TensorDictBase], TensorDictBase]:
        """``step``, any update of ``loss``, with the callbacks around it and its metrics recorded."""
        return ObservedStep(self, loss, step, prefix)

    def anneal(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        """Anneal the learning rate linearly, from ``lr`` at the run's start to zero at its end."""
        rate = lr * self._left
        for group in optimizer.param_groups:
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def track(self, **components: Any) -> None:
        """Name all that a checkpoint holds, and restore it under ``--resume``.

        A component is a replay buffer, a dictionary of plain values, or anything with a ``state_dict``.
        """
        self._components |= components
        if self._resumes:
            self._restore()
        # The checkpoint knows where an adaptive coefficient has gone since it was set.
        set_coefficients(self._modules().values(), [x for x in self.config.set if x not in self._applied])
        for component in components.values():
            if isinstance(component, nn.Module):
                self.processes.copy_first(component)
                self._actions.note(component)
        torch.manual_seed(self.seed(0))

    def _modules(self) -> dict[str, nn.Module]:
        return {name: x for name, x in self._components.items() if isinstance(x, nn.Module)}

    def _open(self) -> None:
        """Start the run on disk; not before its loop does, so that a mistake in the settings leaves nothing behind."""
        if self._trained.difference(*(module.parameters() for module in self._modules().values())):
            raise RunError(
                "The recipe trains weights that no checkpoint would hold, so --resume would lose them. Call "
                "run.track(loss=loss, optimizer=optimizer) before its loop."
            )
        self._opened = True
        config = self.config
        self._id = identity(self.folder, self._resumes)
        if not self._resumes:
            if self.writes:
                (self.folder / "checkpoint.pt").unlink(missing_ok=True)  # Of a start that failed.
            self._label()
        if self.writes:
            loggers: dict[str, Any] = {"tensorboard": config.tensorboard, "logger": config.logger, "run_id": self._id}
            self._metrics.open(self.folder, self.frames, **loggers)
        if not self._resumes:
            self.checkpoint()

    def _label(self) -> None:
        """Store the settings. A resumed run does so only once it trains with them."""
        if self.writes and not self._labelled:
            write_label(self.folder, self.recipe, self.config, self._id)
        self._labelled = True

    def watch(self, policy: nn.Module) -> None:
        """Name the policy that checkpoints save and ``--eval-every`` scores, if it is not the one that collects."""
        self._policy = policy
        self._actions.note(policy)

    def _save(self, policy: nn.Module) -> None:
        (self.folder / "summary.json").unlink(missing_ok=True)  # It describes an earlier policy.
        self._actions.check_saved(policy)
        pixels, images = self.env_settings.pixels, self.env_settings.images
        save_policy(
            self.folder, policy, self.recipe, self.config, self.spaces, pixels, images=images, frames=self.frames
        )

    def evaluate(self, policy: nn.Module, episodes: int, *, seed: int | None = None) -> dict[str, float]:
        """The score of ``policy`` in the run's environment. It leaves the random state alone."""
        settings: str | EnvSettings = self.config.env
        if self.env_settings.name:  # A recipe may have put spaces of its own in place of the environment's.
            settings = dataclasses.replace(self.env_settings, scale_actions=bool(self.spaces.units))
        seed = self.seed(2) if seed is None else seed
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            return evaluate(policy, settings, episodes, seed=seed, device=self.device, steps=self.config.eval_steps)

    def _evaluate_if_due(self, before: int) -> None:
        every = self.config.eval_every
        if every and self.config.env and self._policy is not None and self.frames // every > before // every:
            score = self.evaluate(self._policy, min(self.config.eval_episodes, 10))["eval_return_mean"]
            self.record({"eval_return": score})
            self._metrics.write(self.frames)
            for callback in self.callbacks:
                callback.after_evaluation(self, score)

    def _restore(self) -> None:
        stored = Checkpoint(self.folder / "checkpoint.pt", self._components, self.processes).restore()
        if self.config.env and hasattr(self, "spaces"):
            check_same_meaning(stored.get("environment", {}), self.spaces, self.config.env)
        self.frames, self._started = stored["frames"], self._started - stored["wall_seconds"]
        self._applied, self._resumed_at = stored.get("set", []), self.frames
        self._updates.resume(stored.get("updates"), updates_made(self.config, self.frames, self.processes.count))

    def checkpoint(self) -> None:
        if not self._opened:
            self._open()
        if not self._labelled and self.frames == self._resumed_at:
            return  # The stored one holds.
        self._label()
        self._metrics.write(self.frames)
        progress = {"frames": self.frames, "wall_seconds": time.monotonic() - self._started, "set": [*self.config.set]}
        progress["updates"] = self._updates.states()
        progress["environment"] = meaning(self.spaces) if hasattr(self, "spaces") else {}
        Checkpoint(self.folder / "checkpoint.pt", self._components, self.processes).write(progress)
        if self.writes and self._policy is not None and self.frames:
            self._save(self._policy)
        self.processes.gather(None)  # If a process left now, torchrun would end the one that writes.
        self._saved = time.monotonic()

    def steps(self, total: int, size: int = 1, *, unit: str = "update") -> Iterator[int]:
        """Loop until :attr:`frames`, which grows by ``size`` a turn, would pass ``total``.

        Between turns it writes metrics and checkpoints, and stops on Ctrl-C.
        """
        if not self._opened:
            self._open()
        self._total, hidden = total, not (self.config.progress and self.writes)
        name = f"{self.recipe} {self.config.env}".strip()
        with (
            StopOnSignal() as stop,
            tqdm(desc=name, total=total, initial=self.frames, unit=unit, disable=hidden) as bar,
        ):
            while self.frames + size <= total:
                self._label()
                before, self.frames = self.frames, self.frames + size
                self._left = 1 - before / total
                self.logging = self.frames * LOG_POINTS // total > before * LOG_POINTS // total
                yield self.frames
                bar.update(size)
                if self.logging and "return" in (means := self._metrics.write(self.frames)):
                    bar.set_postfix_str(f"return {means['return']:.1f}", refresh=False)
                self._evaluate_if_due(before)
                due = time.monotonic() - self._saved >= self.config.checkpoint_seconds
                stopping, due = map(any, zip(*self.processes.gather((stop.requested, due)), strict=True))
                if stopping or due:
                    self.checkpoint()
                if stopping:
                    raise Interrupted(f"Stopped at {unit} {self.frames}. Continue with --resume --out {self.folder}")
            bar.total = bar.n

    def collect(self, env: Any, policy: Any, steps: int, *, random_frames: int = 0) -> Iterator[TensorDictBase]:
        """The main loop: ``[environments, steps]`` batches from a ``Collector``, never beyond ``--frames``.

        The first ``random_frames`` use uniformly random actions.
        """
        count, resumed_at = self.processes.count, self.frames
        size = env.batch_size.numel() * steps
        if self.config.frames < size * count:
            raise RunError(f"--frames {self.config.frames} is less than one batch of {size * count} frames.")
        if spaces := getattr(self, "spaces", None):
            check_memory(2 * size * spaces.observation_bytes, self.device, "A rollout", "Lower --envs or --steps.")
        if self._policy is None and isinstance(policy, nn.Module) and not isinstance(policy, TensorDictSequential):
            self.watch(policy)
        self._actions.check_acting(policy, env)
        env.set_seed(self.seed(1))
        torch.manual_seed(self.seed(0))
        warm_up = size * -(-max(0, random_frames - self.frames) // (size * count))
        acting, asked = policy, self.config.compile
        calls = (self.config.frames - max(self.frames, random_frames)) // (count * env.batch_size.numel())
        if hasattr(policy, "in_keys") and (calls >= STEPS_WORTH_COMPILING if asked is None else asked):
            acting = CompiledPolicy(policy, insists=bool(asked))
        collector = make_collector(env, acting, size, random_frames=warm_up, device=self.device)
        self._exits.callback(collector.shutdown, close_env=False)
        batches, episodes = iter(collector), EpisodeNumbers(env.batch_size.numel(), resumed_at, self.device)
        for _ in self.steps(self.config.frames, size * count, unit="frame"):
            batch = episodes.number(self.next_batch(batches, size * count))
            while env.returns:
                self.record({"return": env.returns.pop()})
            if self.config.save_log:
                self._components["experience"].add(batch, self.spaces)
            yield batch

    def next_batch(self, batches: Iterator[TensorDictBase], size: int) -> TensorDictBase:
        """The next ``size`` frames. If the environment fails, a checkpoint keeps all that came before them."""
        batch, failure, self._actions.collects = None, None, True
        try:
            batch = next(batches)
        except EnvError as error:
            failure = error
        # Every process takes part in a checkpoint, so each must hear of a failure before it waits for gradients.
        if causes := [cause for cause in self.processes.gather(failure and str(failure)) if cause]:
            self.frames -= size
            self.checkpoint()
            raise RunError(
                f"{causes[0].rstrip('.')}, after frame {self.frames}. Continue from the last checkpoint with --resume "
                f"--out {self.folder}"
            ) from failure
        return batch

    def finish(self, policy: nn.Module, **results: Any) -> dict[str, Any]:
        """Save and score ``policy``, which the recipe's ``make_policy(config, spaces)`` can rebuild.

        Returns the summary, with ``results`` in it. Without an environment, only those can hold a score.
        """
        config, trained = self.config, time.monotonic() - self._started
        self._policy = None
        self._actions.note(policy)
        if self._resumes and not self._labelled and self.frames == self._resumed_at:
            check_label(self.folder, config, self.frames)
            self.processes.gather(None)  # Everyone has looked at the folder before anyone writes to it.
        if not self._opened:
            self._open()
        self._label()
        self.checkpoint()
        logs = self.processes.gather_on_first(self._components["experience"].state_dict()) if config.save_log else []
        summary = {"recipe": self.recipe, "env": config.env, "seed": config.seed, "frames": self.frames}
        if self.writes:
            write_log(self.folder / "experience.npz", logs)
            self._save(policy)
            if config.env:
                summary |= self.evaluate(policy, config.eval_episodes)
            times = {"train_seconds": trained, "wall_seconds": time.monotonic() - self._started}
            summary |= {"eval_episodes": config.eval_episodes, **times, **results}
            for name in (name for name, x in summary.items() if isinstance(x, float) and not math.isfinite(x)):
                raise RunError(f"The run's {name} is {summary[name]}. Its policy and checkpoint are in {self.folder}.")
            files.write_json(self.folder / "summary.json", summary)
            with suppress(MissingExtraError, FileNotFoundError):  # No Matplotlib, or no episode has ended.
                plot_learning_curves({f"{self.recipe} {config.env}": self.folder}).savefig(self.folder / "curve.png")
        return self.processes.gather(summary)[0]
