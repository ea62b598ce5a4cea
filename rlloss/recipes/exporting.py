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
from rlloss.plumbing.calls import memory_keys
from rlloss.plumbing.modes import exploring
from rlloss.recipes.loading import load
from rlloss.recipes.parts.offline.networks import LogPolicy
from rlloss.training.config import RunError
from rlloss.training.envs.spaces import Spaces
from rlloss.training.files import write_atomically
from rlloss.training.saving import probe_states


class _OnTensors(nn.Module):
    """From the policy's inputs to the action as the environment takes it, and a recurrent policy's next state."""

    def __init__(self, policy: Any, spaces: Spaces) -> None:
        super().__init__()
        self.policy, self.discrete, self.memory = policy, spaces.discrete and not spaces.factors, memory_keys(policy)
        self.inputs = [key for key in policy.in_keys if key in probe_states(spaces).keys() or key in self.memory]  # noqa: SIM118
        # A policy from a log takes and gives that log's columns.
        self.columns, named = (policy.inputs, policy.outputs) if isinstance(policy, LogPolicy) else ({}, {})
        self.inputs = [*self.columns, *self.inputs[1:]] if self.columns else self.inputs
        self.actions = list(named) or ["action"]
        self.register_buffer("bounds", None if spaces.discrete else torch.tensor([spaces.low, spaces.high]))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.policy(TensorDict(dict(zip(self.inputs, inputs, strict=True)), inputs[0].shape[:1]))
        action = result["action"]
        if self.bounds is not None:
            action = action.clamp(*self.bounds)  # type: ignore[misc]
        result["action"] = action.argmax(-1) if self.discrete and action.ndim > 1 else action
        return *(result[key] for key in self.actions), *(result["next", key] for key in self.memory)

    def examples(self, spaces: Spaces, rows: int) -> tuple[Tensor, ...]:
        states = probe_states(spaces, rows)
        for key in self.memory:
            states[key] = self.policy(states.clone())["next", key]
        states["is_init"][1:] = False
        if self.columns:
            parts = states["observation"].split([*self.columns.values()], -1)
            states.update({name: x.squeeze(-1).clone() for name, x in zip(self.columns, parts, strict=True)})
        return tuple(states[key] for key in self.inputs)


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
    and then a recurrent policy's next state. Returns the names of its inputs. ``recipe`` is as for ``load_policy``.
    """
    path = Path(path)
    if path.suffix not in (".onnx", ".pt2"):
        raise RunError(f"The file to export to must end in .onnx or .pt2, unlike {path}.")
    policy, stored = load(run, "cpu", recipe)
    spaces = Spaces(**stored["spaces"])
    if isinstance(policy, LatentPolicy):
        policy.sample_state = False  # A file that draws random numbers could not be checked.
    module = _OnTensors(policy.requires_grad_(False), spaces).eval()
    with torch.no_grad(), exploring(ExplorationType.DETERMINISTIC), warnings.catch_warnings(action="ignore"):
        traced_on, checked_on = module.examples(spaces, 3), module.examples(spaces, 16)
        expected, rows = module(*checked_on), torch.export.Dim.DYNAMIC
        program = torch.export.export(module, traced_on, dynamic_shapes={"inputs": tuple({0: rows} for _ in traced_on)})
        if path.suffix == ".onnx":
            content, found = _as_onnx(program, module, checked_on)
        else:
            torch.export.save(program, file := io.BytesIO())
            content = file.getvalue()
            found = torch.export.load(io.BytesIO(content)).module()(*checked_on)
    for x, y in zip(expected, found, strict=True):
        if x.shape != y.shape or not torch.allclose(x.double(), y.double(), 1e-3, 1e-4):
            raise RunError("The exported policy does not act as the saved one, so nothing was written.")
    write_atomically(path, lambda file: file.write(content))
    return module.inputs
