"""The four estimators, the core terms, and SAC, TD3 and PPO with the networks that people really use."""

import torch
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import (
    IndependentNormal,
    LSTMModule,
    MaskedCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import DDPGLoss

import rlloss
from rlloss.modules import EnsembleMLP, TanhGaussianActor
from tests.support import (
    ACT,
    OBS,
    action_spec,
    critic,
    critics,
    deterministic_actor,
    discrete_actor,
    gaussian_actor,
    make_batch,
    mlp,
    value_net,
)

AGENTS = 3


def on_policy(make_loss, actor):
    return make_loss(actor), make_batch(actor=actor)


def ppo(actor, **options):
    return rlloss.PPOLoss(actor, value_net(), **options), make_batch(actor=actor)


def sac(actor, critics):
    return rlloss.SACLoss(actor, critics, target_entropy=-ACT)


def tanh_head(*before, key="hidden", width=8):
    network = TensorDictModule(
        nn.Sequential(nn.Linear(width, 2 * ACT), NormalParamExtractor()), [key], ["loc", "scale"]
    )
    return ProbabilisticActor(
        TensorDictSequential(*before, network), ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )


def lstm():
    return LSTMModule(input_size=OBS, hidden_size=8, in_key="observation", out_key="hidden")


def with_starts(batch):
    done = batch["next", "done"]
    batch["is_init"] = torch.cat([torch.ones_like(done[..., :1, :]), done[..., :-1, :]], -2)
    return batch


def recurrent_value():
    return TensorDictSequential(lstm(), ValueOperator(nn.Linear(8, 1), ["hidden"]))


def sac_shared_trunk():
    trunk = TensorDictModule(mlp(OBS, 8), ["observation"], ["hidden"])
    heads = [TensorDictSequential(trunk, ValueOperator(mlp(8 + ACT, 1), ["hidden", "action"])) for _ in range(2)]
    return sac(tanh_head(trunk), rlloss.Ensemble(heads)), make_batch()


def sac_lstm():
    recurrent = TensorDictSequential(lstm(), ValueOperator(mlp(8 + ACT, 1), ["hidden", "action"]))
    return sac(tanh_head(lstm()), recurrent), with_starts(make_batch())


class Regularized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(OBS + ACT, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 1)
        )

    def forward(self, observation, action):
        x = torch.cat([observation, action], -1)
        return self.layers(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def sac_batch_norm_and_dropout():
    members = [ValueOperator(Regularized(), ["observation", "action"]) for _ in range(2)]
    return sac(gaussian_actor(), rlloss.Ensemble(members)), make_batch()


def agents_batch():
    """Per-agent observations and actions, with the team's reward and flags; as many steps as agents."""
    batch = make_batch(2, AGENTS)
    for key, size in (("observation", OBS), (("next", "observation"), OBS), ("action", ACT), ("advantage", 1)):
        batch[key] = torch.rand(2, AGENTS, AGENTS, size) - 0.5
    batch["action_log_prob"] = torch.randn(2, AGENTS, AGENTS) * 0.3 - 1.5
    return batch.set(("collector", "traj_ids"), torch.zeros(2, AGENTS, dtype=torch.long))  # Made up, and in order.


def sac_agents():
    members = ValueOperator(EnsembleMLP(OBS + ACT, hidden=[8], activation=nn.Tanh), ["observation", "action"])
    return sac(TanhGaussianActor(mlp(OBS, 2 * ACT), action_spec()), members), agents_batch()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = mlp(OBS, 2 * ACT + 4)

    def forward(self, observation):
        loc, log_scale, logits = self.network(observation).split([ACT, ACT, 4], -1)
        return loc, log_scale.exp(), logits


def composite_actor():
    parameters = [("params", "move", "loc"), ("params", "move", "scale"), ("params", "tool", "logits")]
    return ProbabilisticActor(
        TensorDictModule(TwoHeads(), ["observation"], parameters),
        in_keys=["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {"move": IndependentNormal, "tool": torch.distributions.Categorical}},
        return_log_prob=True,
    )


def ppo_masked_actions():
    network = TensorDictModule(mlp(OBS, 4), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        network,
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    batch = make_batch()
    batch["action_mask"] = torch.arange(4) != torch.randint(4, (*batch.shape, 1))
    batch["action"] = batch["action_mask"].float().argmax(-1)
    return rlloss.PPOLoss(actor, value_net()), batch


def composed():
    actor = gaussian_actor()
    parts = {"sac": sac(actor, critics()), "kl": rlloss.BehaviorKLLoss(actor, gaussian_actor())}
    return rlloss.Compose(parts, weights={"kl": 0.5}), make_batch()


def composed_with_stock_part():
    parts = {"ddpg": DDPGLoss(deterministic_actor(), critic()), "cloning": rlloss.BehaviorCloningLoss(gaussian_actor())}
    return rlloss.Compose(parts), make_batch()


def soft_lambda_target():
    target = rlloss.Target(critics(3))
    return rlloss.ClippedDoubleQ(gaussian_actor(), target, lmbda=0.7, temperature=0.2, subset=2), make_batch()


def smoothed_target():
    actor, target = deterministic_actor(), rlloss.Target(critics())
    return rlloss.ClippedDoubleQ(actor, target, action_spec=action_spec(), target_noise=0.2), make_batch()


def sampled_kl(reverse):
    return rlloss.BehaviorKLLoss(gaussian_actor(), gaussian_actor(_Laplace), reverse=reverse), make_batch()


class _Laplace(torch.distributions.Independent):
    def __init__(self, loc, scale):
        super().__init__(torch.distributions.Laplace(loc, scale), 1)


CASES = {
    "one_step": lambda: (rlloss.OneStepBootstrap(value_net()), make_batch()),
    "lambda_return": lambda: (rlloss.LambdaReturn(value_net()), make_batch()),
    "lambda_return_stored": lambda: (rlloss.LambdaReturn(None), make_batch()),
    "gae": lambda: (rlloss.GAE(value_net()), make_batch()),
    "gae_non_episodic": lambda: (rlloss.GAE(value_net(), episodic=False), make_batch()),
    "gae_lstm": lambda: (rlloss.GAE(recurrent_value()), with_starts(make_batch())),
    "gae_agents": lambda: (rlloss.GAE(value_net()), agents_batch()),
    "double_q_smoothed": smoothed_target,
    "double_q_soft_lambda": soft_lambda_target,
    "qvalue": lambda: (rlloss.QValueLoss(critics(), rlloss.LambdaReturn(value_net())), make_batch()),
    "value": lambda: (rlloss.ValueLoss(value := value_net(), rlloss.GAE(value)), make_batch()),
    "q_policy": lambda: (rlloss.QPolicyLoss(gaussian_actor(), critics(), aggregate="mean"), make_batch()),
    "temperature": lambda: (
        rlloss.TemperatureLoss(gaussian_actor(), rlloss.Temperature(0.5), target_entropy=-ACT),
        make_batch(),
    ),
    "entropy": lambda: (rlloss.EntropyLoss(gaussian_actor()), make_batch()),
    "cloning": lambda: on_policy(rlloss.BehaviorCloningLoss, gaussian_actor()),
    "kl": lambda: (rlloss.BehaviorKLLoss(discrete_actor(), discrete_actor()), make_batch()),
    "kl_sampled_reverse": lambda: sampled_kl(reverse=True),
    "surrogate": lambda: on_policy(rlloss.ClippedSurrogateLoss, gaussian_actor()),
    "sac": lambda: (sac(gaussian_actor(), critics()), make_batch()),
    "sac_shared_trunk": sac_shared_trunk,
    "sac_lstm": sac_lstm,
    "sac_batch_norm_and_dropout": sac_batch_norm_and_dropout,
    "sac_agents": sac_agents,
    "td3": lambda: (rlloss.TD3Loss(deterministic_actor(), critics(), action_spec=action_spec()), make_batch()),
    "ppo": lambda: ppo(discrete_actor(), clip_value=0.2),
    "ppo_one_hot": lambda: ppo(discrete_actor(OneHotCategorical)),
    "ppo_masked_actions": ppo_masked_actions,
    "ppo_composite": lambda: ppo(composite_actor()),
    "ppo_agents": lambda: (rlloss.PPOLoss(gaussian_actor(), value_net()), agents_batch()),
    "compose": composed,
    "compose_stock": composed_with_stock_part,
}

_LSTM = {"device": "TorchRL's LSTMModule reads is_init on the host."}
_STOCK = "A stock part reads its own entries, in TorchRL's way."
EXEMPT = {
    "gae_lstm": {**_LSTM, "no_time_steps_give_empty_targets": "TorchRL's LSTMModule needs a first step."},
    "sac_lstm": _LSTM,
    "lambda_return_stored": {"wrong_shape_is_refused": "A stored value is what says how many agents there are."},
    "compose_stock": dict.fromkeys(["wrong_shape_is_refused", "missing_key_is_named", "rewards_of_any_dtype"], _STOCK),
}
