"""Tiny Dreamer networks and batches."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Categorical

import rlloss
from rlloss.modules import RSSM, DreamerActor, DreamerMLP, TwoHotHead
from tests.support import ACT, OBS, action_spec, make_batch

WIDTH, BELIEF, GROUPS, CLASSES, BINS, CHOICES = 6, 4, 2, 3, 11, 3
LATENT = BELIEF + GROUPS * CLASSES


def mlp(inputs, outputs, version="2023"):
    return DreamerMLP(inputs, outputs, width=WIDTH, depth=1, version=version)


def two_hot_head(version="2023", **options):
    """Its output layer is not zero, so that values and gradients are not either."""
    return TwoHotHead(mlp(LATENT, BINS, version), bins=BINS, limit=3.0, version=version, **options)


def spec(discrete):
    return Categorical(CHOICES) if discrete else action_spec()


def rssm(actions=None, version="2023", embedding=WIDTH):
    sizes = {"belief_size": BELIEF, "width": WIDTH, "groups": GROUPS, "classes": CLASSES, "blocks": 2}
    return RSSM(action_spec() if actions is None else actions, embedding, version=version, **sizes)


def world_model(actions=None, version="2023", *, continuation=True, max_starts=3, reward=None, **options):
    return rlloss.WorldModel(
        TensorDictModule(mlp(OBS, None, version), ["observation"], ["embedding"]),
        rssm(actions, version),
        TensorDictModule(mlp(LATENT, OBS, version), ["latent"], ["observation"]),
        reward or two_hot_head(version, out_key="reward"),
        TensorDictModule(mlp(LATENT, 1, version), ["latent"], ["continuation"]) if continuation else None,
        max_starts=max_starts,
        **options,
    )


def networks(discrete=False, version="2023", **options):
    """A world model, an actor and a critic."""
    actor = DreamerActor(mlp(LATENT, CHOICES if discrete else 2 * ACT, version), spec(discrete))
    model = world_model(spec(discrete), version, **options)
    if model.continuation is not None:
        model.continuation.module.layers[-1].bias.data.fill_(0.7)  # Most dreams go on, and some end.
    return model, actor, two_hot_head(version)


def imagination(discrete=False, *, gamma=0.9, lmbda=0.8, horizon=3, max_starts=3, **options):
    model, actor, critic = networks(discrete, max_starts=max_starts)
    estimator = rlloss.LambdaReturn(critic, gamma=gamma, lmbda=lmbda)
    return rlloss.Imagination(model, actor, estimator, horizon=horizon, **options)


def transitions(*shape, discrete=False):
    """Windows with a termination on row 1 and a truncation on row 3."""
    batch = make_batch(*(shape or (2, 5)))
    batch = batch.exclude("action_log_prob", "advantage", "value_target", "state_value", ("next", "state_value"))
    if discrete:
        batch["action"] = torch.randint(CHOICES, batch.shape)
    return batch


def two_episodes():
    """Observations 1, 2, 3, ended by a termination, and 11, 12, 13, ended by a time limit.

    The action and the reward that lead to observation n are n / 100 and n / 10.
    """
    now, after = torch.tensor([1.0, 2.0, 11.0, 12.0]), torch.tensor([2.0, 3.0, 12.0, 13.0])
    terminated, truncated = after == 3, after == 13
    following = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated, "reward": after / 10}
    return TensorDict(
        observation=now[:, None].expand(4, OBS),
        action=(after / 100)[:, None].expand(4, ACT),
        next={"observation": after[:, None].expand(4, OBS), **following},
        batch_size=[4],
    )
