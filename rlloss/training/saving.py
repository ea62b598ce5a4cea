"""Save a policy with all that is needed to rebuild it, and to tell whether it was rebuilt right."""

import copy
import dataclasses
from pathlib import Path

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType

from rlloss.plumbing.modes import exploring
from rlloss.training.config import RunConfig
from rlloss.training.envs.spaces import Pixels, Spaces
from rlloss.training.files import write_tensors


def probe_states(spaces: Spaces, rows: int = 4) -> TensorDictBase:
    """Random observations at the start of an episode, on the CPU."""
    generator, shape = torch.Generator().manual_seed(0), (rows, *spaces.observation_shape)
    noise = torch.randn(shape, generator=generator, device="cpu")
    observation = (noise.sigmoid() * 255).byte() if spaces.pixels else noise
    entries = {spaces.observation_key: observation, "is_init": noise.new_ones((rows, 1), dtype=torch.bool)}
    masks = {"action_mask": noise.new_ones((rows, spaces.choices), dtype=torch.bool)} if spaces.masked else {}
    if spaces.vector_size:
        entries["observation"] = torch.randn((rows, spaces.vector_size), generator=generator, device="cpu")
    return TensorDict(entries | masks, [rows])


@torch.no_grad()
def answers(policy: nn.Module, states: TensorDictBase) -> dict[str, Tensor]:
    """Everything that a policy on the CPU writes for ``states``, without exploration."""
    with torch.random.fork_rng([]), exploring(ExplorationType.DETERMINISTIC):
        torch.default_generator.manual_seed(0)
        result = policy(states.clone()).exclude(*states.keys())
    return {str(key): x for key, x in result.items(True, True)}


def save_policy(
    folder: Path,
    policy: nn.Module,
    recipe: str,
    config: RunConfig,
    spaces: Spaces,
    pixels: Pixels | None,
    *,
    images: Pixels | None = None,
    frames: int | None = None,
) -> None:
    states = probe_states(spaces)
    content = {
        "recipe": recipe,
        "config": config.to_json(),
        "spaces": dataclasses.asdict(spaces),
        "pixels": pixels and dataclasses.asdict(pixels),
        "images": images and dataclasses.asdict(images),
        "frames": frames,
        "probe": {"states": states.to_dict(), "answers": answers(copy.deepcopy(policy).cpu().eval(), states)},
        "weights": policy.state_dict(),
    }
    write_tensors(folder / "policy.pt", content)
