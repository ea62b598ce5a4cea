"""Each algorithm, and each term that learns, as a function for ``check_learning``."""

import math
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import (
    MLP,
    FlowMatchingPolicy,
    OneStepPolicy,
    QMixer,
    QValueActor,
    TdMpc2QEnsemble,
    ValueOperator,
    WorldModel,
)

import rlloss
from rlloss import language
from rlloss.modules import (
    RSSM,
    CategoricalActor,
    DeterministicActor,
    DreamerActor,
    DreamerMLP,
    EnsembleMLP,
    GaussianActor,
    GaussianDynamics,
    PolicyPrior,
    TanhGaussianActor,
    TwoHotHead,
)
from rlloss.testing import Learner

ALPHA = 0.3
SUPPORT = torch.linspace(-2, 2, 21)


def net(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


def value_of(problem):
    return ValueOperator(net(problem.observation_size, 1))


def q_of(problem):
    return TensorDictModule(net(problem.observation_size, problem.action_size), ["observation"], ["action_value"])


def critics_of(problem, outputs=None):
    if problem.discrete:
        return rlloss.Ensemble([q_of(problem), q_of(problem)])
    return ValueOperator(EnsembleMLP(problem.observation_size + 1, outputs, hidden=[64]), ["observation", "action"])


def actor_of(problem, squashed=True):
    if problem.discrete:
        return CategoricalActor(net(problem.observation_size, problem.action_size))
    if squashed:
        return TanhGaussianActor(nn.Linear(problem.observation_size, 2), problem.action_spec)
    return GaussianActor(nn.Linear(problem.observation_size, 1), 1, log_std=-0.7)


def fixed(alpha=ALPHA):
    return rlloss.Temperature(alpha, learn=False)


def dqn(problem, **options):
    q = QValueActor(net(problem.observation_size, problem.action_size), spec=problem.action_spec)
    return Learner(rlloss.DQNLoss(q, gamma=problem.gamma, **options), value=q, policy=q)


def distributional(problem, categorical):
    size = len(SUPPORT) if categorical else 5
    network = nn.Sequential(net(problem.observation_size, problem.action_size * size), nn.Unflatten(-1, (-1, size)))
    q = TensorDictModule(network, ["observation"], ["action_value"])
    if categorical:
        target = rlloss.CategoricalDoubleQ(q, rlloss.Target(q), SUPPORT, gamma=problem.gamma)
        loss = rlloss.CategoricalValueLoss(q, target)
    else:
        loss = rlloss.QuantileLoss(q, rlloss.QuantileDoubleQ(q, rlloss.Target(q), gamma=problem.gamma))

    def means(observation):
        return network(observation).softmax(-1) @ SUPPORT if categorical else network(observation).mean(-1)

    greedy = QValueActor(TensorDictModule(means, ["observation"], ["action_value"]), spec=problem.action_spec)
    return Learner(loss, value=greedy, policy=greedy)


def soft(kind, problem, outputs=None, **options):
    actor, critics = actor_of(problem), critics_of(problem, outputs)
    loss = kind(actor, critics, target_entropy=0.0, gamma=problem.gamma, alpha=fixed(), **options)
    return Learner(loss, value=critics, policy=actor, temperature=ALPHA)


def tuned(kind, problem):
    """With a learned temperature and a low target, the values are nearly those without entropy."""
    actor, critics = actor_of(problem), critics_of(problem)
    entropy = 0.05 if problem.discrete else -1.5
    loss = kind(actor, critics, target_entropy=entropy, gamma=problem.gamma, alpha=0.2)
    return Learner(loss, value=critics, policy=actor)


def deterministic(kind, problem):
    actor, critics = (
        DeterministicActor(nn.Linear(problem.observation_size, 1), problem.action_spec),
        critics_of(problem),
    )
    loss = kind(actor, critics, action_spec=problem.action_spec, gamma=problem.gamma, target_noise=0.05)
    return Learner(loss, value=critics, policy=actor)


def on_policy(problem, objective):
    actor, value = actor_of(problem, squashed=False), value_of(problem)
    gae = rlloss.GAE(value, gamma=problem.gamma, lmbda=0.5)
    return Learner(objective(actor, value), value=value, policy=actor, prepare=gae, on_policy=True)


def with_value(term):
    return lambda actor, value: rlloss.Compose({"actor": term(actor), "value": rlloss.ValueLoss(value)})


def impala(problem):
    actor, value = actor_of(problem, squashed=False), value_of(problem)
    return Learner(rlloss.ImpalaLoss(actor, value, gamma=problem.gamma), value=value, policy=actor, on_policy=True)


def iql(problem):
    actor, critics = actor_of(problem), critics_of(problem)
    loss = rlloss.IQLLoss(actor, critics, value_of(problem), expectile=0.985, beta=5.0, gamma=problem.gamma)
    return Learner(loss, value=critics, policy=actor)


def cql(problem):
    actor, critics = actor_of(problem), critics_of(problem)
    options = {"target_entropy": 0.0, "alpha": fixed(0.02), "penalty": 0.02, "samples": 1, "gamma": problem.gamma}
    return Learner(rlloss.CQLLoss(actor, critics, **options), value=critics, policy=actor)


def conservative(problem):
    """Under uniform actions a heavy penalty flattens the values of good and bad actions, and leaves their level."""
    learner = cql(problem) if not problem.discrete else dqn(problem)
    penalty = rlloss.ConservativeLoss(learner.value, None if problem.discrete else learner.policy, samples=2)
    return Learner(rlloss.Compose({"rest": learner.loss, "penalty": penalty}, weights={"penalty": 0.3}), learner.value)


def offline_sac(problem):
    actor, critics = actor_of(problem), critics_of(problem)
    loss = rlloss.OfflineSACLoss(actor, critics, actor_of(problem), alpha=ALPHA, kl_weight=0.01, gamma=problem.gamma)
    return Learner(loss, value=critics, policy=actor, temperature=ALPHA)


def retrace(problem):
    actor, critics = actor_of(problem), critics_of(problem)
    parts = {
        "qvalue": rlloss.QValueLoss(critics, rlloss.Retrace(actor, rlloss.Target(critics), gamma=problem.gamma)),
        # Without any entropy a softmax can settle on an action before the critics know better.
        "actor": rlloss.DiscreteQPolicyLoss(actor, critics, temperature=0.05)
        if problem.discrete
        else rlloss.QPolicyLoss(actor, critics),
    }
    return Learner(rlloss.Compose(parts), value=critics, policy=actor)


def state_values(problem, term, estimator):
    value = value_of(problem)
    return Learner(term(value, estimator(rlloss.Target(value), gamma=problem.gamma)), value=value)


def soft_state_values(problem):
    """An actor that only seeks entropy is uniform. Its soft value counts that entropy now, and an action's does not."""
    actor, value = actor_of(problem), value_of(problem)
    target = rlloss.OneStepBootstrap(rlloss.Target(value), gamma=problem.gamma)
    fitted = rlloss.FittedValueLoss(value, target, temperature=ALPHA, actor=actor)
    loss = rlloss.Compose({"value": fitted, "entropy": rlloss.EntropyLoss(actor)})
    return Learner(loss, value=lambda rows: value(rows)["state_value"] - ALPHA * math.log(3), temperature=ALPHA)


def with_entropy_term(problem):
    actor, critics = actor_of(problem), critics_of(problem)
    target = rlloss.ExpectedQ(actor, rlloss.Target(critics), gamma=problem.gamma, temperature=ALPHA)
    parts = {
        "qvalue": rlloss.QValueLoss(critics, target),
        "actor": rlloss.DiscreteQPolicyLoss(actor, critics),
        "entropy": rlloss.EntropyLoss(actor),
    }
    return Learner(rlloss.Compose(parts, weights={"entropy": ALPHA}), value=critics, policy=actor, temperature=ALPHA)


def keep_the_best(batch):
    batch["collector", "mask"] = batch["next", "reward"].squeeze(-1) > 0.4


def cloned(problem, term):
    actor = actor_of(problem)
    return Learner(term(actor), policy=actor, prepare=keep_the_best)


def cloned_with_critics(problem):
    actor = DeterministicActor(nn.Linear(problem.observation_size, 1), problem.action_spec)
    loss = rlloss.CloningQPolicyLoss(actor, critics_of(problem), alpha=0.001)
    return Learner(loss, policy=actor, prepare=keep_the_best)


def distilled(problem, reverse, squashed=True):
    """A teacher clones the best rows, and a student follows it. Their KL has no closed form unless both are alike."""
    teacher, student = actor_of(problem, squashed), actor_of(problem)
    parts = {
        "cloning": rlloss.BehaviorCloningLoss(teacher),
        "kl": rlloss.BehaviorKLLoss(student, teacher, reverse=reverse),
    }
    return Learner(rlloss.Compose(parts), policy=student, prepare=keep_the_best)


def curious(problem):
    actor, extrinsic, intrinsic = actor_of(problem), value_of(problem), value_of(problem)
    estimators = {
        "extrinsic": rlloss.GAE(extrinsic, gamma=problem.gamma),
        "intrinsic": rlloss.GAE(intrinsic, episodic=False, keys={"reward": "intrinsic_reward"}),
    }
    streams = rlloss.RewardStreams(estimators, weights={"intrinsic": 0.01})
    curiosity = rlloss.RNDLoss(net(problem.observation_size, 4), net(problem.observation_size, 4))
    bonus, loss = rlloss.IntrinsicReward(curiosity), rlloss.CuriosityPPOLoss(actor, streams, curiosity)
    return Learner(loss, value=extrinsic, policy=actor, prepare=lambda batch: streams(bonus(batch)), on_policy=True)


def model_and_reward(problem, value):
    """A model, a reward function, and the term that fits it. A head of the model would be lost among its outputs."""
    network = critics_of(problem)

    def reward(state, action, next_state):
        return rlloss.frozen(network.module)(state, action).mean(-1)

    model = GaussianDynamics(problem.observation_size, 1, members=1, elites=1, hidden=[32])
    return model, reward, rlloss.QValueLoss(network, rlloss.OneStepBootstrap(value, gamma=0.0))


def svg(problem, temperature=None):
    actor, value = actor_of(problem), value_of(problem)
    model, reward, fit = model_and_reward(problem, value)
    loss = rlloss.SVGLoss(actor, value, model, reward, gamma=problem.gamma, temperature=temperature)
    return Learner(rlloss.Compose({"svg": loss, "reward": fit}), value=value, policy=actor)


def svg_inf(problem):
    actor = actor_of(problem)
    model, reward, fit = model_and_reward(problem, value_of(problem))
    parts = {
        "model": rlloss.ModelLikelihoodLoss(model),
        "reward": fit,
        "actor": rlloss.TrajectorySVGLoss(actor, model, reward, gamma=problem.gamma),
    }
    return Learner(rlloss.Compose(parts), policy=actor, on_policy=True)


def dreamer(problem):
    """Each problem's state is in its observation, so the value is read at the start of an episode."""
    mlp, latent = partial(DreamerMLP, width=32, depth=1), 16 + 4 * 8
    model = rlloss.WorldModel(
        TensorDictModule(mlp(problem.observation_size, None), ["observation"], ["embedding"]),
        RSSM(problem.action_spec, 32, belief_size=16, width=32, groups=4, classes=8),
        TensorDictModule(mlp(latent, problem.observation_size), ["latent"], ["observation"]),
        TwoHotHead(mlp(latent, 21, output_scale=0.0), bins=21, limit=1.5, out_key="reward"),
        TensorDictModule(mlp(latent, 1), ["latent"], ["continuation"]),
    )
    actor = DreamerActor(mlp(latent, problem.action_size, output_scale=0.01), problem.action_spec)
    critic = TwoHotHead(mlp(latent, 21, output_scale=0.0), bins=21, limit=1.5)
    loss = rlloss.DreamerV3Loss(model, actor, critic, horizon=3, gamma=problem.gamma, entropy_coeff=0.15)
    loss["kl"].dynamics, loss["kl"].representation, loss["kl"].free_nats = 0.1, 0.01, 0.0

    def value(rows):
        ended = torch.zeros(len(rows), 1, dtype=torch.bool)
        after = {"observation": rows["observation"], "reward": 0.0 * ended, "done": ended, "terminated": ended}
        latents = model.observe(rows.update({"next": after}).unsqueeze(-1)).latent[:, 0]
        return critic(TensorDict(latent=latents, batch_size=rows.shape))["state_value"]

    return Learner(loss, value=value, policy=model.policy(actor))


def categorical_of(problem):
    return rlloss.CategoricalCritic(EnsembleMLP(problem.observation_size + 1, len(SUPPORT), hidden=[64]), SUPPORT)


def xqc(problem):
    actor, critics = actor_of(problem), categorical_of(problem)
    loss = rlloss.XQCLoss(actor, critics, target_entropy=0.0, gamma=problem.gamma, alpha=fixed())
    return Learner(loss, value=critics, policy=actor, temperature=ALPHA)


def hl_gauss(problem):
    actor, critics = actor_of(problem), categorical_of(problem)
    target = rlloss.ClippedDoubleQ(actor, rlloss.Target(critics), gamma=problem.gamma, temperature=ALPHA)
    parts = {
        "qvalue": rlloss.HLGaussLoss(critics, target),
        "actor": rlloss.QPolicyLoss(actor, critics, temperature=ALPHA),
    }
    return Learner(rlloss.Compose(parts), value=critics, policy=actor, temperature=ALPHA)


def mpo(problem):
    """The limits are loose, since the usual ones are for many more updates."""
    actor, critics, size = actor_of(problem), critics_of(problem), None if problem.discrete else 1
    loss = rlloss.MPOLoss(
        actor, critics, action_size=size, gamma=problem.gamma, kl_limit=0.1, std_kl_limit=0.1, samples=8
    )
    if not problem.discrete:
        loss["std"].multiplier = rlloss.modules.Multiplier(0.1, size)
    return Learner(loss, value=critics, policy=actor)


def pqn(problem):
    """Peng's return follows the policy that acts, so with random actions only a small lambda gives the best values."""
    network = MLP(
        problem.observation_size,
        problem.action_size,
        num_cells=[32],
        norm_class=nn.LayerNorm,
        norm_kwargs={"normalized_shape": 32},
    )
    q = QValueActor(network, spec=problem.action_spec)
    loss = rlloss.PQNLoss(q, gamma=problem.gamma, lmbda=0.1)
    return Learner(loss, value=q, policy=q, prepare=loss.estimator)


def qmix(problem):
    """A team of one, whose mixer sees the same state."""
    network = nn.Sequential(net(problem.observation_size, problem.action_size), nn.Unflatten(-1, (1, -1)))
    q = TensorDictModule(network, ["observation"], [("agents", "action_value")])
    mixer = TensorDictModule(QMixer((problem.observation_size,), 8, 1, "cpu"), ["values", "observation"], ["team"])

    def as_team(batch):
        batch["agents", "action"] = batch["action"].unsqueeze(-1)
        for rows in (batch, batch["next"]):
            rows["agents", "action_mask"] = rows["action_mask"].unsqueeze(-2)

    def value(rows):
        own = network(rows["observation"]).gather(-1, rows["action"][:, None, None])
        return mixer.module(own, rows["observation"])

    def policy(rows):
        return rows.set("action", network(rows["observation"])[:, 0].argmax(-1))

    return Learner(rlloss.QMixLoss(q, mixer, gamma=problem.gamma), value=value, policy=policy, prepare=as_team)


def fql(problem):
    size, critics = problem.observation_size, critics_of(problem)
    flow, actor = FlowMatchingPolicy(net(size + 2, 1), 1, 2), OneStepPolicy(nn.Linear(size + 1, 1), 1)
    loss = rlloss.FQLLoss(flow, actor, critics, alpha=0.1, gamma=problem.gamma)
    return Learner(loss, value=critics, policy=actor)


class Quarter(nn.Module):
    def forward(self, x):
        return x / 4


def tdmpc2(problem):
    reads, bins = ["latent", "action"], torch.linspace(-1.5, 1.5, 31)
    mlp = partial(MLP, num_cells=[64], activation_class=nn.ReLU)
    model = WorldModel(
        TensorDictModule(
            nn.Sequential(nn.Linear(problem.observation_size, 16), nn.LayerNorm(16, elementwise_affine=False)),
            ["observation"],
            ["latent"],
        ),
        TensorDictModule(mlp(17, 16), reads, [("next", "latent")]),
        TensorDictModule(mlp(17, 31), reads, [("next", "reward_logits")]),
    )
    prior = PolicyPrior(nn.Sequential(Quarter(), nn.Linear(16, 2)))  # Or it saturates before the critics know better.
    critics = TdMpc2QEnsemble([mlp(17, 31) for _ in range(2)], num_bins=31, vmin=-1.5, vmax=1.5)
    loss = rlloss.TDMPC2Loss(model, prior, critics, horizon=2, gamma=problem.gamma, consistency_coeff=0.1)

    def value(rows):
        return rlloss.functional.symexp(critics(model.encode(rows))["q_logits"].softmax(-1) @ bins)

    return Learner(loss, value=value, policy=lambda rows: rows.set("action", prior(model.encode(rows))["mean"]))


class Bigram(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(size, 16), nn.Linear(16, size)
        nn.init.zeros_(self.head.weight)

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, attention_mask=None):
        return self.head(self.embedding(ids))


def writer(problem, kind, *, sampled=True, reference=False, **options):
    model = Bigram(problem.vocabulary_size)
    policy = language.TokenPolicy(model)
    loss = kind(policy, *[policy.reference()] * reference, **options)
    return Learner(loss, policy=model, on_policy=sampled)


def preferring(problem, kind):
    return writer(problem, partial(language.DPOLoss, kind=kind), sampled=False, reference=True)


class Effort(rlloss.Loss):
    """The problems' cost, as a known function of a fresh action."""

    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def terms(self, ctx):
        return {"loss_cost": 1 + ctx.sample(self.actor)[0]}

    def trains(self):
        return {"loss_cost": [self.actor]}


def constrained(problem):
    actor = actor_of(problem)
    sac = rlloss.SACLoss(actor, critics_of(problem), target_entropy=-1, alpha=fixed(0.02))
    limit = rlloss.Constrained(Effort(actor), problem.cost_limit)
    return Learner(rlloss.Compose({"sac": sac, "limit": limit}), policy=actor, constrained=True)


class Entry(NamedTuple):
    build: object
    actions: str
    options: dict = {}  # noqa: RUF012


LEARNERS = {
    "dqn": Entry(dqn, "discrete"),
    "dqn_single": Entry(partial(dqn, double=False, error="squared"), "discrete"),
    "qr_dqn": Entry(partial(distributional, categorical=False), "discrete"),
    "c51": Entry(partial(distributional, categorical=True), "discrete"),
    "discrete_sac": Entry(partial(soft, rlloss.DiscreteSACLoss), "discrete"),
    "discrete_sac_tuned": Entry(partial(tuned, rlloss.DiscreteSACLoss), "discrete"),
    "sac": Entry(partial(soft, rlloss.SACLoss), "continuous"),
    "sac_tuned": Entry(partial(tuned, rlloss.SACLoss), "continuous"),
    "tqc": Entry(partial(soft, rlloss.TQCLoss, outputs=5, drop=1), "continuous"),
    "crossq": Entry(partial(soft, rlloss.CrossQLoss), "continuous"),
    "xqc": Entry(xqc, "continuous"),
    "hl_gauss": Entry(hl_gauss, "continuous"),
    "mpo": Entry(mpo, "continuous"),
    "mpo_discrete": Entry(mpo, "discrete"),
    "pqn": Entry(pqn, "discrete"),
    "qmix": Entry(qmix, "discrete"),
    "fql": Entry(fql, "continuous"),
    # The states after the noisy transition never start an unroll, and a predicted state cannot tell them apart.
    "tdmpc2": Entry(tdmpc2, "continuous", {"skip": "noisy transition"}),
    "constrained": Entry(constrained, "continuous", {"updates": 480}),  # Its multiplier must fall from 1.
    "grpo": Entry(partial(writer, kind=language.GRPOLoss, reference=True, beta=0.01), "tokens"),
    "gspo": Entry(partial(writer, kind=language.GSPOLoss, clip=0.2), "tokens"),
    "cispo": Entry(partial(writer, kind=language.CISPOLoss), "tokens"),
    "sft": Entry(partial(writer, kind=language.SFTLoss, sampled=False), "tokens"),
    "dpo": Entry(partial(preferring, kind="sigmoid"), "tokens"),
    "dpo_hinge": Entry(partial(preferring, kind="hinge"), "tokens"),
    "td3": Entry(partial(deterministic, rlloss.TD3Loss), "continuous"),
    "td3_bc": Entry(partial(deterministic, rlloss.TD3BCLoss), "continuous"),
    "iql": Entry(iql, "continuous"),
    "iql_discrete": Entry(iql, "discrete"),
    "cql": Entry(cql, "continuous"),
    "conservative": Entry(conservative, "continuous"),
    "conservative_discrete": Entry(conservative, "discrete", {"skip": "masked action"}),
    "cloned_with_critics": Entry(cloned_with_critics, "continuous"),
    "adaptive_kl": Entry(partial(cloned, term=rlloss.AdaptiveKLLoss), "continuous"),
    "distilled_by_samples": Entry(partial(distilled, reverse=True, squashed=False), "continuous"),
    "retrace_continuous": Entry(retrace, "continuous"),
    "offline_sac": Entry(offline_sac, "continuous"),
    "ppo": Entry(partial(on_policy, objective=rlloss.PPOLoss), "continuous"),
    "ppo_discrete": Entry(partial(on_policy, objective=rlloss.PPOLoss), "discrete"),
    "trust_region": Entry(partial(on_policy, objective=with_value(rlloss.TrustRegionLoss)), "discrete"),
    "policy_gradient": Entry(partial(on_policy, objective=with_value(rlloss.PolicyGradientLoss)), "discrete"),
    "impala": Entry(impala, "discrete"),
    "retrace": Entry(retrace, "discrete"),
    "entropy_term": Entry(with_entropy_term, "discrete"),
    "distilled": Entry(partial(distilled, reverse=False), "continuous"),
    "distilled_reverse": Entry(partial(distilled, reverse=True), "discrete"),
    "curious_ppo": Entry(curious, "discrete"),
    "svg": Entry(svg, "continuous"),
    "soft_svg": Entry(partial(svg, temperature=0.02), "continuous"),
    "svg_inf": Entry(svg_inf, "continuous"),
    # Its values are read at the start of an episode, which the states after the noisy transition never are.
    "dreamer": Entry(dreamer, "discrete", {"skip": "noisy transition"}),
    "soft_fitted": Entry(soft_state_values, "discrete"),
    "td0": Entry(partial(state_values, term=rlloss.ValueLoss, estimator=rlloss.OneStepBootstrap), "discrete"),
    "fitted": Entry(partial(state_values, term=rlloss.FittedValueLoss, estimator=rlloss.LambdaReturn), "discrete"),
}
