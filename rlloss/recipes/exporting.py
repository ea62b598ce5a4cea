"""A saved policy as a file that runs without rlloss."""

import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.envs import ExplorationType

from rlloss._extras import require
from rlloss.algorithms.dreamer.latent_policy import LatentPolicy
from rlloss.algorithms.tdmpc2.planner import PlanningPolicy
from rlloss.plumbing.calls import memory_keys
from rlloss.plumbing.modes import exploring
from rlloss.recipes.loading import load
from rlloss.recipes.parts.offline.networks import LogPolicy
from rlloss.training.config import RunError
from rlloss.training.envs.spaces import Spaces
from rlloss.training.envs.units import EnvironmentPolicy
from rlloss.training.files import write_atomically
from rlloss.training.saving import probe_states


class _OnTensors(nn.Module):
    """From the policy's inputs to the action as the environment takes it, and a recurrent policy's next state."""

    def __init__(self, policy: Any, spaces: Spaces) -> None:
        super().__init__()
        self.policy, self.memory = EnvironmentPolicy(policy, spaces), memory_keys(policy)
        self.inputs = [key for key in policy.in_keys if key in probe_states(spaces).keys() or key in self.memory]  # noqa: SIM118
        # A policy from a log takes and gives that log's columns.
        self.columns, named = (policy.inputs, policy.outputs) if isinstance(policy, LogPolicy) else ({}, {})
        self.inputs = [*self.columns, *self.inputs[1:]] if self.columns else self.inputs
        self.actions = list(named) or ["action"]
        # One that observes a dictionary takes its entries.
        self.paths = {".".join(path): path for path, *_ in spaces.entries} if "observation" in self.inputs else {}
        if self.paths:
            self.inputs = [*self.paths, *(key for key in self.inputs if key != "observation")]

    def forward(self, *inputs: Any) -> tuple[Tensor, ...]:
        named = inputs[0] if isinstance(inputs[0], dict) else dict(zip(self.inputs, inputs, strict=True))
        rows = named[self.inputs[0]].shape[:1]
        result = self.policy(TensorDict({self.paths.get(name, name): x for name, x in named.items()}, rows))
        return *(result[key] for key in self.actions), *(result["next", key] for key in self.memory)

    def examples(self, spaces: Spaces, rows: int) -> tuple[Tensor, ...]:
        states = probe_states(spaces, rows)
        for key in self.memory:
            states[key] = self.policy(states.clone())["next", key]
        states["is_init"][1:] = False
        if self.columns:
            parts = states["observation"].split([*self.columns.values()], -1)
            states.update({name: x.squeeze(-1).clone() for name, x in zip(self.columns, parts, strict=True)})
        generator = torch.Generator().manual_seed(0)
        for path, shape, choices in spaces.entries:
            chosen = [torch.randint(first, last, (rows,), generator=generator) for first, last in choices]
            x = torch.stack(chosen, -1) if chosen else torch.randn((rows, *shape), generator=generator)
            states[".".join(path)] = x.reshape(rows, *shape)
        return tuple(states[key] for key in self.inputs)

    def arguments(self, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
        """By position, or in one dictionary if the environment has one, whose order nobody should have to know."""
        return (dict(zip(self.inputs, inputs, strict=True)),) if self.paths else inputs


def _as_onnx(program: Any, module: _OnTensors, inputs: tuple[Tensor, ...]) -> tuple[bytes, list[Tensor]]:
    runtime, _ = require("onnxruntime", "export"), require("onnxscript", "export")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": module.inputs, "output_names": [*module.actions, *(f"next_{key}" for key in module.memory)]}
    converted: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    content = converted.model_proto.SerializeToString()
    model = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    feed = {name: x.numpy() for name, x in zip(module.inputs, inputs, strict=True)}
    return content, [torch.from_numpy(x) for x in model.run(None, feed)]


def export_run(run: str | Path, path: str | Path, *, recipe: Any = None) -> list[str]:
    """Write a run's policy, without exploration, as ONNX (``.onnx``) or with ``torch.export`` (``.pt2``).

    The file takes batches of any size, and is checked against the policy before it is written. It gives the action,
    and then a recurrent policy's next state. Returns the names of its inputs, which a ``.pt2`` file takes by
    position, or in one dictionary if the environment observes one. ``recipe`` is as for ``load_policy``.
    """
    path = Path(path)
    if path.suffix not in (".onnx", ".pt2"):
        raise RunError(f"The file to export to must end in .onnx or .pt2, unlike {path}.")
    policy, stored = load(run, "cpu", recipe)
    spaces = Spaces(**stored["spaces"])
    if isinstance(policy, LatentPolicy):
        policy.sample_state = False  # A file that draws random numbers could not be checked.
    if isinstance(policy, PlanningPolicy):
        policy = policy.without_planning()  # The planner draws too, and takes one state at a time.
    module = _OnTensors(policy.requires_grad_(False), spaces).eval()
    with torch.no_grad(), exploring(ExplorationType.DETERMINISTIC), warnings.catch_warnings(action="ignore"):
        traced_on, checked_on = module.examples(spaces, 3), module.examples(spaces, 16)
        expected, shapes = module(*checked_on), torch.export.ShapesCollection()
        for x in traced_on:
            shapes[x] = {0: torch.export.Dim.DYNAMIC}
        arguments = traced_on if path.suffix == ".onnx" else module.arguments(traced_on)  # ONNX names all inputs.
        program = torch.export.export(module, arguments, dynamic_shapes=shapes)
        if path.suffix == ".onnx":
            content, found = _as_onnx(program, module, checked_on)
        else:
            torch.export.save(program, file := io.BytesIO())
            content = file.getvalue()
            found = torch.export.load(io.BytesIO(content)).module()(*module.arguments(checked_on))
    for x, y in zip(expected, found, strict=True):
        if x.shape != y.shape or not torch.allclose(x.double(), y.double(), 1e-3, 1e-4):
            raise RunError("The exported policy does not act as the saved one, so nothing was written.")
    write_atomically(path, lambda file: file.write(content))
    return module.inputs
