"""Small networks and batches, built as a TorchRL user would build them."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

import rlloss

OBS, ACT = 3, 2


def action_spec():
    return Bounded(-1.0, 1.0, (ACT,))


def mlp(inputs, outputs, width=8):
    return MLP(inputs, outputs, num_cells=[width, width], activation_class=nn.Tanh)


def gaussian_actor(distribution=TanhNormal, width=8, **kwargs):
    network = nn.Sequential(mlp(OBS, 2 * ACT, width), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=distribution,
        distribution_kwargs=kwargs,
        return_log_prob=True,
    )


def discrete_actor(distribution=torch.distributions.Categorical):
    network = TensorDictModule(mlp(OBS, 4), ["observation"], ["logits"])
    return ProbabilisticActor(network, in_keys=["logits"], distribution_class=distribution, return_log_prob=True)


def deterministic_actor(width=8):
    return TensorDictModule(nn.Sequential(mlp(OBS, ACT, width), nn.Tanh()), ["observation"], ["action"])


def critic(width=8):
    return ValueOperator(mlp(OBS + ACT, 1, width), ["observation", "action"])


def critics(members=2, width=8):
    return rlloss.Ensemble([critic(width) for _ in range(members)])


def value_net(width=8):
    return ValueOperator(mlp(OBS, 1, width))


def make_batch(*shape, actor=None):
    """Trajectories along the last dimension, with a termination and a truncation in each that is long enough.

    Given an actor, the actions are its own, with log-probabilities a little off so that ratios differ from 1.
    """
    shape = shape or (2, 6)
    states = torch.randn(*shape[:-1], shape[-1] + 1, OBS)
    step = torch.arange(shape[-1]).expand(shape).unsqueeze(-1)
    terminated, truncated = step % 5 == 1, step % 5 == 3
    done = terminated | truncated
    batch = TensorDict(
        {
            "observation": states[..., :-1, :].clone(),
            "action": torch.rand(*shape, ACT) * 1.8 - 0.9,
            "action_log_prob": torch.randn(shape) * 0.3 - 1.5,
            "advantage": torch.randn(*shape, 1),
            "value_target": torch.randn(*shape, 1),
            "state_value": torch.randn(*shape, 1),
            "next": {
                "observation": torch.where(done, torch.randn(*shape, OBS), states[..., 1:, :]),
                "state_value": torch.randn(*shape, 1),
                "reward": torch.randn(*shape, 1),
                "terminated": terminated,
                "truncated": truncated,
                "done": done,
            },
        },
        shape,
    )
    if actor is not None:
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            actor(batch.exclude("action", "action_log_prob", inplace=True))
        for key in list(batch.keys(True, True)):
            if "log_prob" in str(key):
                batch[key] = batch[key] + 0.3 * torch.randn_like(batch[key])
    return batch


def seeded(fn, *args, seed=0):
    torch.manual_seed(seed)
    return fn(*args)


def gradients(objective, parameters):
    """The gradient for each parameter, with zeros where there is no route."""
    return torch.autograd.grad(objective, list(parameters), retain_graph=True, materialize_grads=True)
