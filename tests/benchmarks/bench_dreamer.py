"""One full DreamerV3 update beside TorchRL's: batch 16, length 32, horizon 15, width 128, 8x8 latents, 255 bins.

The 2025 version has the same layers on both sides, which the parameter counts confirm. TorchRL has no 2023 cell, so
that version runs against its leanest model, a GRU without normalisation, and neither side has a replay critic.
"""

import itertools
import math
import os
import time
from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs.model_based import DreamerEnv

import rlloss
from rlloss.modules import RSSM, DreamerActor, DreamerMLP, TwoHotHead
from tests.benchmarks.harness import kept_memory, peak_memory, race, report

BATCH, LENGTH, HORIZON, WIDTH, GROUPS, CLASSES, BINS, DEPTH = 16, 32, 15, 128, 8, 8, 255, 2
OBS, ACT, STATE = 3, 1, GROUPS * CLASSES
LATENT, GAMMA = WIDTH + STATE, 1 - 1 / 333


def make_batch(device):
    shape, observations = (BATCH, LENGTH), torch.randn(BATCH, LENGTH + 1, OBS)
    never = torch.zeros(*shape, 1, dtype=torch.bool)
    following = {"observation": observations[:, 1:], "reward": torch.randn(*shape, 1), "done": never}
    return TensorDict(
        observation=observations[:, :-1],
        action=torch.rand(*shape, ACT) * 2 - 1,
        state=torch.zeros(*shape, STATE),
        belief=torch.zeros(*shape, WIDTH),
        is_init=never,
        next={**following, "terminated": never},
        batch_size=shape,
    ).to(device)


def ours(version, gradient, device):
    mlp, actions = partial(DreamerMLP, width=WIDTH, depth=DEPTH, version=version), Bounded(-1.0, 1.0, (ACT,))
    model = rlloss.WorldModel(
        TensorDictModule(mlp(OBS, None), ["observation"], ["embedding"]),
        RSSM(actions, WIDTH, belief_size=WIDTH, width=WIDTH, groups=GROUPS, classes=CLASSES, version=version),
        TensorDictModule(mlp(LATENT, OBS), ["latent"], ["observation"]),
        TwoHotHead(mlp(LATENT, BINS, output_scale=0.0), version=version, out_key="reward"),
        TensorDictModule(mlp(LATENT, 1), ["latent"], ["continuation"]),
    )
    actor = DreamerActor(mlp(LATENT, 2 * ACT), actions)
    critic = TwoHotHead(mlp(LATENT, BINS, output_scale=0.0), version=version)
    loss = rlloss.DreamerV3Loss(model, actor, critic, version=version, horizon=HORIZON, gradient=gradient).to(device)
    return loss, loss.trained_parameters(), partial(loss.update_targets, 0.02)


def bounded_normal(outputs):
    mean, spread = outputs.chunk(2, -1)
    return mean.tanh(), (spread + 2).sigmoid() * 0.9 + 0.1


def torchrl_dynamics(current):
    sizes = {"hidden_dim": WIDTH, "rnn_hidden_dim": WIDTH, "num_categoricals": GROUPS, "num_classes": CLASSES}
    cell = "block_gru" if current else "gru"
    prior = modules.RSSMPriorV3(action_shape=(ACT,), action_dim=ACT, recurrent_model=cell, unimix=0.01, **sizes)
    posterior = modules.RSSMPosteriorV3(obs_embed_dim=WIDTH, use_rms_norm=current, unimix=0.01, **sizes)
    state, belief, embedding = ("next", "state"), ("next", "belief"), ("next", "encoded_latents")
    # These are the names with which the rollout takes its fast path.
    return prior, modules.RSSMRolloutV3(
        TensorDictModule(prior, ["state", "belief", "action"], [("next", "prior_logits"), state, belief]),
        TensorDictModule(posterior, [belief, embedding], [("next", "posterior_logits"), state]),
    )


def torchrl(version, gradient, device):
    current, mlp = version == "2025", partial(modules.DreamerV3MLP, num_cells=WIDTH, depth=DEPTH)
    latent, following = ["state", "belief"], [("next", "state"), ("next", "belief")]
    prior, rollout = torchrl_dynamics(current)
    reward, continuation, decode = mlp(LATENT, BINS, outscale=0.0), mlp(LATENT, 1), modules.SymExpTwoHot(BINS)
    model = TensorDictSequential(
        TensorDictModule(mlp(OBS, None), [("next", "observation")], [("next", "encoded_latents")]),
        rollout,
        TensorDictModule(mlp(LATENT, OBS), following, [("next", "reco_pixels")]),
        TensorDictModule(reward, following, [("next", "reward_logits")]),
        TensorDictModule(continuation, following, [("next", "continue_pred")]),
    ).to(device)

    def then(network, middle, last, *out_keys):
        return [TensorDictModule(network, latent, [middle]), TensorDictModule(last, [middle], list(out_keys))]

    step = TensorDictModule(prior, [*latent, "action"], ["_", *latent])
    dream = modules.WorldModelWrapper(step, TensorDictSequential(*then(reward, "reward_logits", decode, "reward")))
    env = DreamerEnv(dream.to(device), prior_shape=(STATE,), belief_shape=(WIDTH,), device=device)
    env.observation_spec = Composite(state=Unbounded(STATE), belief=Unbounded(WIDTH), device=device)
    env.state_spec = env.observation_spec.clone()
    env.action_spec, env.reward_spec = Bounded(-1, 1, (ACT,), device=device), Unbounded((1,), device=device)
    actor = ProbabilisticTensorDictSequential(
        *then(mlp(LATENT, 2 * ACT), "outputs", bounded_normal, "loc", "scale"),
        ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=modules.IndependentNormal),
    ).to(device)
    value = then(mlp(LATENT, BINS, outscale=0.0), "state_value_logits", decode, "state_value")
    value = TensorDictSequential(*value).to(device)

    options = {"kl_mode": "separate", "unimix": 0.01, "lambda_continue": 1.0, "detach_output": False}
    model_loss = objectives.DreamerV3ModelLoss(model, **options)
    model_loss.set_keys(pixels="observation")
    actor_loss = objectives.DreamerV3ActorLoss(
        actor,
        value,
        env,
        continuation_model=TensorDictSequential(*then(continuation, "logit", nn.Sigmoid(), "continuation")),
        imagination_horizon=HORIZON,
        use_reinforce=gradient == "reinforce",
    )
    actor_loss.make_value_estimator(gamma=GAMMA, lmbda=0.95)
    value_loss = objectives.DreamerV3ValueLoss(value, "two_hot", actor_loss=actor_loss, slow_critic_regularization=1.0)
    loss = objectives.DreamerV3Loss(model_loss, actor_loss, value_loss, replay_value_loss_weight=0.3 * current)
    parameters = [*model.parameters(), *actor.parameters(), *value_loss.value_model_params.parameters()]
    return loss.to(device), parameters, objectives.SoftUpdate(value_loss, tau=0.02).step


def updater(loss, parameters, update_targets, batch):
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True)

    def update():
        out = loss(batch)
        rlloss.total(out).backward()
        optimizer.step()
        optimizer.zero_grad()
        update_targets()
        return out

    return update


def compiled(loss, parameters, _, batch):
    update = rlloss.Update(loss, torch.optim.Adam(parameters, 1e-4, fused=True), 0.02, compile=True)
    return partial(update, batch)


def run(device):
    batch = make_batch(device)
    for version, gradient in itertools.product(("2025", "2023"), ("reinforce", "dynamics")):
        if os.environ.get("RLLOSS_ROWS", "") not in (title := f"DreamerV3 {version}, {gradient}"):
            continue
        built = {"rlloss": ours(version, gradient, device), "TorchRL": torchrl(version, gradient, device)}
        sizes = [sum(p.numel() for p in parameters) for _, parameters, _ in built.values()]
        assert version == "2023" or sizes[0] == sizes[1], sizes
        updates = {name: updater(*parts, batch) for name, parts in built.items()}
        updates["rlloss, compiled"], start = compiled(*ours(version, gradient, device), batch), time.perf_counter()
        for name, update in updates.items():
            key = "loss_model_reward" if name == "TorchRL" else "loss_reward"
            assert math.isclose(update()[key].item(), math.log(BINS), rel_tol=1e-4)
        title += f"; {sizes[0]:,} and {sizes[1]:,} parameters; {time.perf_counter() - start:.0f} s to build"
        # The last of these calls records the update again.
        recording = max(peak_memory(updates["rlloss, compiled"], device) for _ in range(8))
        times = race(updates, device, rounds=21, warmup=1)
        memory = {name: peak_memory(update, device) for name, update in updates.items()}
        memory["rlloss, compiled"] += kept_memory(updates["rlloss, compiled"].func)
        report(title, times, "TorchRL", targets={"rlloss": 1.5, "rlloss, compiled": 3}, memory=memory)
        print(f"  A call that records peaks at {recording / 2**20:.2f} MiB.")
