"""A TRPO update beside sb3-contrib's, and K-FAC steps as multiples of an Adam step."""

import copy
import warnings

import gymnasium
import numpy as np
import sb3_contrib
import torch
from stable_baselines3.common.logger import Logger
from tensordict import TensorDict
from torch import nn
from torch.nn.utils import parameters_to_vector
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import CategoricalActor, GaussianActor
from rlloss.optim import KFAC, TRPO
from tests.benchmarks.harness import race, report, speedup

ROWS, OBSERVATIONS, ACTIONS, DAMPING, CRITIC_STEPS = 2048, 17, 6, 0.1, 10


class Spaces(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-10, 10, (OBSERVATIONS,))

    def __init__(self, discrete):
        self.action_space = gymnasium.spaces.Discrete(ACTIONS) if discrete else gymnasium.spaces.Box(-1, 1, (ACTIONS,))


def setup(discrete, device):
    """sb3-contrib's TRPO with a full rollout buffer, and copies of its networks and data."""
    # The peer averages a Gaussian's divergence over the action's dimensions, which rlloss sums.
    size = 1 if discrete else ACTIONS
    options = {"n_steps": ROWS, "batch_size": ROWS, "cg_max_steps": 10}
    options |= {"cg_damping": DAMPING / size, "target_kl": 0.01 / size}
    peer = sb3_contrib.TRPO("MlpPolicy", Spaces(discrete), line_search_max_iter=15, device=device, **options)
    peer.set_logger(Logger(None, []))
    policy = copy.deepcopy(peer.policy)
    network = nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net)
    actor = (CategoricalActor(network) if discrete else GaussianActor(network, ACTIONS)).to(device)
    value = ValueOperator(nn.Sequential(*policy.mlp_extractor.value_net, policy.value_net))
    sizes = {"observation": OBSERVATIONS, "advantage": 1, "value_target": 1}
    with torch.no_grad():
        batch = actor(TensorDict({key: torch.randn(ROWS, size) for key, size in sizes.items()}, [ROWS], device=device))
    names = {"observations": "observation", "actions": "action", "log_probs": "action_log_prob"}
    for name, key in (names | {"advantages": "advantage", "returns": "value_target"}).items():
        stored = getattr(peer.rollout_buffer, name)
        np.copyto(stored, batch[key].numpy(force=True).reshape(stored.shape), casting="unsafe")
    peer.rollout_buffer.full = True
    return peer, actor, value, batch


def from_the_start(update, *modules):
    """``update``, always from the same weights, so that each call has the same line search."""
    parameters = [p for module in modules for p in module.parameters()]
    start = [p.detach().clone() for p in parameters]

    def call():
        with torch.no_grad():
            torch._foreach_copy_(parameters, start)
        update()

    return call


def adam_step(loss, batch):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5)

    def step():
        optimizer.zero_grad()
        rlloss.total(loss(batch)).backward()
        optimizer.step()

    return step


def trpo(discrete, device):
    peer, actor, value, batch = setup(discrete, device)
    surrogate, optimizer = rlloss.TrustRegionLoss(actor), TRPO(actor.parameters(), damping=DAMPING)
    fit_critic = adam_step(rlloss.ValueLoss(value), batch)

    def update():
        optimizer.step(surrogate.closure(batch))
        for _ in range(peer.n_critic_updates):
            fit_critic()

    fns = {"rlloss": from_the_start(update, actor, value), "sb3-contrib": from_the_start(peer.train, peer.policy)}
    start, peer.n_critic_updates = parameters_to_vector(actor.network.parameters()).detach(), 0
    for fn in fns.values():
        fn()
    theirs = nn.Sequential(peer.policy.mlp_extractor.policy_net, peer.policy.action_net)
    steps = [parameters_to_vector(network.parameters()).detach() - start for network in (actor.network, theirs)]
    # The lengths may differ by a turn of the search: the peer bounds the divergence in the other direction.
    assert torch.cosine_similarity(*steps, dim=0) > 0.99
    for peer.n_critic_updates in (0, CRITIC_STEPS):
        title = f"TRPO, {'discrete' if discrete else 'continuous'}, {ROWS} rows, {peer.n_critic_updates} critic steps"
        report(title, race(fns, device, warmup=1), "sb3-contrib", targets={"rlloss": 1})


def kfac(title, loss, batch, device, *, line_search):
    def stepping(eigen):
        optimizer = KFAC(loss, eigen=eigen, line_search=line_search)
        return lambda: optimizer.step(loss.closure(batch))

    steps = {"Adam": adam_step(loss, batch), "K-FAC": stepping(False), "EKFAC": stepping(True)}
    times = race({name: from_the_start(step, loss) for name, step in steps.items()}, device)
    report(f"ACKTR's {title}, {ROWS} rows", times, "Adam")
    for name in ("K-FAC", "EKFAC"):
        print(f"  One {name} step costs {speedup(times, 'Adam', name)[0]:.1f} Adam steps.")


def run(device):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The peer logs a mean of no critic steps.
        for discrete in (False, True):
            trpo(discrete, device)
    _, actor, value, batch = setup(False, device)
    kfac("actor, with 10 draws and the line search", rlloss.TrustRegionLoss(actor), batch, device, line_search=True)
    kfac("critic", rlloss.ValueLoss(value), batch, device, line_search=False)
