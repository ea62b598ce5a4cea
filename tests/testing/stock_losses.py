"""Each of TorchRL's losses and value estimators on tiny networks. A builder gives the module and a batch for it."""

from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule, TensorDictModuleBase
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torch.nn.functional import pad
from torchrl import modules, objectives
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs.model_based import DreamerEnv
from torchrl.modules.distributions.discrete import LLMMaskedCategorical
from torchrl.modules.models import ACTModel
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble, _TdMpc2PolicyPrior
from torchrl.objectives import llm, multiagent, value

from tests.language.support import VOCABULARY, Causal, sequences
from tests.support import ACT, OBS, action_spec, make_batch

CHOICES, AGENTS, LATENT, BINS = 4, 2, 4, 5
ON_POLICY = ("action_log_prob", "advantage", "value_target", "state_value", ("next", "state_value"))


class Net(nn.Module):
    """One hidden layer on its joined inputs."""

    def __init__(self, inputs, outputs, *last):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs), *last)

    def forward(self, *inputs):
        return self.layers(torch.cat(inputs, -1))


def net(inputs, outputs, in_keys, out_keys, *last):
    return TensorDictModule(Net(inputs, outputs, *last), in_keys, out_keys)


def gaussian(inputs=OBS, in_keys=("observation",), distribution=modules.TanhNormal):
    return modules.ProbabilisticActor(
        net(inputs, 2 * ACT, list(in_keys), ["loc", "scale"], NormalParamExtractor()),
        ["loc", "scale"],
        spec=action_spec(),
        distribution_class=distribution,
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=True,
    )


def categorical():
    logits = net(OBS, CHOICES, ["observation"], ["logits"])
    return modules.ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )


def deterministic():
    return net(OBS, ACT, ["observation"], ["action"], nn.Tanh())


def critic(outputs=1):
    return net(OBS + ACT, outputs, ["observation", "action"], ["state_action_value"])


def state_value():
    return net(OBS, 1, ["observation"], ["state_value"])


def action_values(key="action_value"):
    return net(OBS, CHOICES, ["observation"], [key])


def greedy():
    return modules.QValueActor(Net(OBS, CHOICES), spec=Categorical(CHOICES))


def transitions(*shape):
    return make_batch(*shape or (8,)).exclude(*ON_POLICY)


def choices():
    return transitions().set("action", torch.randint(CHOICES, (8,)))


def tracked(loss):
    """TorchRL warns at every call of a loss whose targets have no updater."""
    objectives.SoftUpdate(loss, tau=0.1)
    return loss


def off_policy(kind, actor=gaussian, **options):
    return tracked(kind(actor(), critic(), **options)), transitions()


def on_policy(kind, actor=gaussian, **options):
    policy = actor()
    return kind(policy, state_value(), **options), make_batch(8, actor=policy)


def dqn(kind, **options):
    return tracked(kind(greedy(), action_space="categorical", **options)), choices()


def masked_dqn():
    q = modules.QValueActor(Net(OBS, CHOICES), spec=Categorical(CHOICES), action_mask_key="action_mask")
    masks = {key: torch.ones(8, CHOICES, dtype=torch.bool) for key in ("action_mask", ("next", "action_mask"))}
    return tracked(objectives.DQNLoss(q, action_space="categorical", double_dqn=True)), choices().update(masks)


def distributional_dqn():
    logits = Net(OBS, BINS * CHOICES, nn.Unflatten(-1, (BINS, CHOICES)))
    q = modules.DistributionalQValueActor(logits, torch.linspace(-2, 2, BINS), spec=Categorical(CHOICES))
    return tracked(objectives.DistributionalDQNLoss(q, gamma=0.9)), choices()


def discrete_sac():
    loss = objectives.DiscreteSACLoss(categorical(), action_values(), action_space="categorical", num_actions=CHOICES)
    return tracked(loss), choices()


def discrete_iql():
    q = action_values("state_action_value")
    return tracked(objectives.DiscreteIQLLoss(categorical(), q, state_value(), action_space="categorical")), choices()


def fql():
    flow = modules.FlowMatchingPolicy(Net(OBS + ACT + 1, ACT), ACT, num_steps=2)
    return tracked(objectives.FQLLoss(flow, modules.OneStepPolicy(Net(OBS + ACT, ACT), ACT), critic())), transitions()


def transitive_q():
    actor = gaussian(2 * OBS, ["observation", "goal"], modules.IndependentNormal)
    q = net(2 * OBS + ACT, 1, ["observation", "goal", "action"], ["state_action_value"])
    batch = transitions(5, 4).exclude("next").set("step_offset", torch.tensor([0, 2, 5, 3]).repeat(5, 1))
    return tracked(objectives.TransitiveQLoss(actor, q)), batch


def act():
    sizes = {"hidden_dim": 4, "nheads": 1, "num_encoder_layers": 1, "num_decoder_layers": 1, "latent_dim": 2}
    model = ACTModel(OBS, ACT, chunk_size=3, dropout=0.0, **sizes)
    loss = objectives.ACTLoss(
        TensorDictModule(model, ["observation", "action_chunk"], ["action_pred", "mu", "log_var"])
    )
    return loss, transitions().select("observation").set(loss.tensor_keys.action_chunk, torch.randn(8, 3, ACT))


def diffusion_bc():
    actor = modules.DiffusionActor(ACT, score_network=Net(ACT + OBS + 1, ACT), num_steps=4)
    return objectives.DiffusionBCLoss(actor), transitions()


def gail():
    discriminator = net(OBS + ACT, 1, ["observation", "action"], ["d_logits"], nn.Sigmoid())
    own = {f"collector_{key}": x for key, x in transitions().select("observation", "action").items()}
    return objectives.GAILLoss(discriminator, use_grad_penalty=True), transitions().update(own)


def pilco():
    root = torch.randn(8, OBS, OBS)
    batch = TensorDict({"observation": {"mean": torch.randn(8, OBS), "var": root @ root.mT}}, [8])
    return objectives.ExponentialQuadraticCost(), batch


def world_model(reward_key="reward", outputs=1):
    return modules.WorldModel(
        net(OBS, LATENT, ["observation"], ["latent"]),
        net(LATENT + ACT, LATENT, ["latent", "action"], [("next", "latent")]),
        net(LATENT + ACT, outputs, ["latent", "action"], [("next", reward_key)]),
    )


def tdmpc2():
    prior = _TdMpc2PolicyPrior(Net(LATENT, 2 * ACT), -3.0, 1.0)
    policy = TensorDictModule(prior, ["latent"], ["action", "mean", "log_std", "entropy", "scaled_entropy"])
    q = TdMpc2QEnsemble([Net(LATENT + ACT, BINS) for _ in range(2)], num_bins=BINS, vmin=-2.0, vmax=2.0)
    return objectives.TdMpc2Loss(world_model("reward_logits", BINS), policy, q, horizon=2), transitions(4, 2)


FEATURES, NEXT_FEATURES = ["state", "belief"], [("next", "state"), ("next", "belief")]


def latents(*shape):
    return TensorDict({key: torch.randn(*shape, LATENT) for key in FEATURES}, shape)


def latent_value():
    return net(2 * LATENT, 1, FEATURES, ["state_value"])


def dreamer_model():
    def normal(name, *in_keys):
        return net(LATENT + ACT, 4, list(in_keys), [("next", f"{name}_mean"), ("next", f"{name}_std")], normal_head)

    normal_head = NormalParamExtractor()
    image = nn.Unflatten(-1, (1, 2, 2))
    transition = Sequence(
        TensorDictModule(nn.Flatten(-3), [("next", "pixels")], ["encoded"]),
        normal("prior", "belief", "action"),
        normal("posterior", "encoded", "action"),
        net(2, 4, [("next", "posterior_mean")], [("next", "reco_pixels")], image),
    )
    model = modules.WorldModelWrapper(transition, net(2, 1, [("next", "posterior_mean")], [("next", "reward")]))
    batch = transitions(3, 2).update(latents(3, 2)).set(("next", "pixels"), torch.rand(3, 2, 1, 2, 2))
    return objectives.DreamerModelLoss(model, free_nats=0), batch


def dreamer_actor(kind):
    step = Sequence(net(2 * LATENT + ACT, LATENT, [*FEATURES, "action"], ["belief"]))
    step.append(net(LATENT, LATENT, ["belief"], ["state"]))
    model = modules.WorldModelWrapper(step, net(2 * LATENT, 1, FEATURES, ["reward"]))
    env = DreamerEnv(model, prior_shape=(LATENT,), belief_shape=(LATENT,))
    env.observation_spec = Composite({key: Unbounded(LATENT) for key in FEATURES})
    env.state_spec, env.action_spec, env.reward_spec = env.observation_spec.clone(), action_spec(), Unbounded(1)
    return kind(gaussian(2 * LATENT, FEATURES), latent_value(), env, imagination_horizon=2), latents(5)


def dreamer_value(kind):
    return kind(latent_value()), latents(3, 2).set("lambda_target", torch.randn(3, 2, 1))


def dreamer_v3_model(**options):
    sizes = {"hidden_dim": 4, "rnn_hidden_dim": LATENT, "num_categoricals": 2, "num_classes": 2}
    prior = TensorDictModule(
        modules.RSSMPriorV3(action_shape=(ACT,), action_dim=ACT, **sizes),
        [*FEATURES, "action"],
        [("next", "prior_logits"), *NEXT_FEATURES],
    )
    posterior = TensorDictModule(
        modules.RSSMPosteriorV3(obs_embed_dim=OBS, **sizes),
        [("next", "belief"), ("next", "observation")],
        [("next", "posterior_logits"), ("next", "state")],
    )
    model = Sequence(
        modules.RSSMRolloutV3(prior, posterior),
        net(2 * LATENT, OBS, NEXT_FEATURES, [("next", "reco_pixels")]),
        net(2 * LATENT, BINS, NEXT_FEATURES, [("next", "reward_logits")]),
    )
    loss = objectives.DreamerV3ModelLoss(model, free_bits=0.0, num_reward_bins=BINS, **options)
    loss.set_keys(pixels="observation")
    return loss, transitions(2, 3).update(latents(2, 3))


def dreamer_v3():
    (model, batch), (actor, _) = dreamer_v3_model(detach_output=False), dreamer_actor(objectives.DreamerV3ActorLoss)
    return objectives.DreamerV3Loss(model, actor, objectives.DreamerV3ValueLoss(actor.value_model)), batch


def team(*shape):
    """Each agent has its own observation and action, and all share the reward and the flags."""
    batch = transitions(*shape)
    for key in ("observation", ("next", "observation")):
        batch[key] = torch.randn(*shape, AGENTS, OBS)
    return batch.exclude("action")


def multi_agent_ppo(kind):
    actor, batch = categorical(), team(8)
    batch["action"] = torch.randint(CHOICES, (8, AGENTS))
    batch["action_log_prob"] = 0.3 * torch.randn(8, AGENTS) - 1.4
    batch.update({key: torch.randn(8, AGENTS, 1) for key in ("advantage", "value_target")})
    return kind(actor, state_value()), batch


def qmix():
    keys = [("agents", key) for key in ("action", "action_value", "chosen_action_value")]
    choose = modules.QValueModule("categorical", action_value_key=keys[1], out_keys=keys)
    mixer = modules.QMixer((AGENTS, OBS), mixing_embed_dim=4, n_agents=AGENTS, device=torch.get_default_device())
    loss = multiagent.QMixerLoss(
        modules.SafeSequential(action_values(keys[1]), choose),
        TensorDictModule(mixer, [keys[2], "observation"], ["chosen_action_value"]),
        action_space="categorical",
    )
    return tracked(loss), team(8).set(keys[0], torch.randint(CHOICES, (8, AGENTS)))


class Writer(TensorDictModuleBase):
    """What the losses ask of TorchRL's wrappers of language models, whose logits at t are those of the token at t."""

    def __init__(self):
        super().__init__()
        self.model, self.in_keys, self.out_keys = Causal().eval(), ["input_ids"], [("log_probs", "full")]

    def logits(self, batch):
        return pad(self.model(batch["input_ids"])[:, :-1], (0, 0, 1, 0))

    def get_dist(self, batch, logits_key=None):
        return LLMMaskedCategorical(logits=self.logits(batch), mask=batch["completion_mask"])

    def forward(self, batch):
        log_probs = self.logits(batch).log_softmax(-1).gather(-1, batch["input_ids"].unsqueeze(-1))
        return batch.set(self.out_keys[0], log_probs.squeeze(-1))


def completions(policy):
    batch = sequences(["ppccc.", "pccccc", "ppc...", "pppcc."])
    with torch.no_grad():
        own = policy(batch.copy())["log_probs", "full"]
    for key in ("token_log_prob", "ref_log_prob"):
        batch[key] = (own + 0.3 * torch.randn_like(own)) * batch["completion_mask"]
    return batch


def grpo(kind, **options):
    loss = kind(Writer(), **options)
    loss.set_keys(action="input_ids", sample_log_prob="token_log_prob", ref_log_probs="ref_log_prob")
    return loss, completions(loss.actor_network).set("advantage", torch.tensor([1.0, -0.5, 0.3, -1.0])[:, None, None])


def imitation(kind, reference, **options):
    loss = kind(Writer(), tokenizer=object, **options)  # The batch has masks, so nothing is tokenised.
    loss.set_keys(history="input_ids", **{reference: "ref_log_prob"})
    batch = completions(loss.actor_network).exclude("token_log_prob")
    batch.rename_key_("completion_mask", ("masks", "all_assistant_mask"))
    return loss, batch.rename_key_("attention_mask", ("masks", "all_attention_mask"))


def reward_model():
    score = nn.Sequential(nn.Embedding(VOCABULARY, 2), nn.Flatten(), Net(6, 1))
    pairs = {side: {"input_ids": torch.randint(VOCABULARY, (5, 3))} for side in ("chosen", "rejected")}
    return llm.RewardModelLoss(TensorDictModule(score, ["input_ids"], ["score"])), TensorDict(pairs, [5])


def estimator(kind, **options):
    return kind(gamma=0.9, value_network=state_value(), **options), transitions()


def vtrace():
    actor = gaussian()
    batch = make_batch(8, actor=actor).select(*transitions().keys(True, True), "action_log_prob")
    return value.VTrace(gamma=0.9, actor_network=actor, value_network=state_value()), batch


def trains(loss):
    """What the usual objectives train, where the loss has them."""
    usual = {
        "loss_actor": "actor_network_params",
        "loss_objective": "actor_network_params",
        "loss_qvalue": "qvalue_network_params",
        "loss_critic": "critic_network_params",
        "loss_alpha": "log_alpha",
    }
    named = getattr(loss, "out_keys", ())
    return {name: getattr(loss, held) for name, held in usual.items() if name in named and hasattr(loss, held)} or None


#: By the name of the class, and then of the variant.
LOSSES = {
    "A2CLoss": partial(on_policy, objectives.A2CLoss),
    "ACTLoss": act,
    "BCLoss": lambda: (objectives.BCLoss(gaussian()), transitions()),
    "CISPOLoss": partial(grpo, llm.CISPOLoss),
    "CQLLoss": partial(off_policy, objectives.CQLLoss, num_random=2),
    "CQLLoss-lagrange": partial(off_policy, objectives.CQLLoss, num_random=2, with_lagrange=True),
    "ClipPPOLoss": partial(on_policy, objectives.ClipPPOLoss, normalize_advantage=True, clip_value=0.2),
    "CrossQLoss": lambda: (objectives.CrossQLoss(gaussian(), critic()), transitions()),
    "DAPO": partial(grpo, llm.DAPO, clip_epsilon=(0.2, 0.28)),
    "DDPGLoss": partial(off_policy, objectives.DDPGLoss, deterministic),
    "DQNLoss": partial(dqn, objectives.DQNLoss),
    "DQNLoss-double-masked": masked_dqn,
    "DTLoss": lambda: (objectives.DTLoss(deterministic()), transitions(3, 4)),
    "DiffusionBCLoss": diffusion_bc,
    "DiscreteCQLLoss": partial(dqn, objectives.DiscreteCQLLoss),
    "DiscreteIQLLoss": discrete_iql,
    "DiscreteSACLoss": discrete_sac,
    "DistillationLoss": partial(imitation, llm.DistillationLoss, "teacher_log_prob"),
    "DistributionalDQNLoss": distributional_dqn,
    "DreamerActorLoss": partial(dreamer_actor, objectives.DreamerActorLoss),
    "DreamerModelLoss": dreamer_model,
    "DreamerV3ActorLoss": partial(dreamer_actor, objectives.DreamerV3ActorLoss),
    "DreamerV3Loss": dreamer_v3,
    "DreamerV3ModelLoss": dreamer_v3_model,
    "DreamerV3ValueLoss": partial(dreamer_value, objectives.DreamerV3ValueLoss),
    "DreamerValueLoss": partial(dreamer_value, objectives.DreamerValueLoss),
    "ExponentialQuadraticCost": pilco,
    "FQLLoss": fql,
    "GAILLoss": gail,
    "GRPOLoss": partial(grpo, llm.GRPOLoss),
    "GRPOLoss-kl": partial(grpo, llm.GRPOLoss, kl_to_ref_coeff=0.1),
    "IPPOLoss": partial(multi_agent_ppo, multiagent.IPPOLoss),
    "IQLLoss": lambda: off_policy(objectives.IQLLoss, value_network=state_value()),
    "KLPENPPOLoss": partial(on_policy, objectives.KLPENPPOLoss, categorical),
    "MAPPOLoss": partial(multi_agent_ppo, multiagent.MAPPOLoss),
    "OnlineDTLoss": lambda: (objectives.OnlineDTLoss(gaussian()), transitions(3, 4)),
    "PPOLoss": partial(on_policy, objectives.PPOLoss, categorical),
    "QMixerLoss": qmix,
    "REDQLoss": partial(off_policy, objectives.REDQLoss, num_qvalue_nets=3),
    "RNDLoss": lambda: (objectives.RNDLoss(Net(OBS, 2), Net(OBS, 2)), transitions()),
    "ReinforceLoss": partial(on_policy, objectives.ReinforceLoss),
    "RewardModelLoss": reward_model,
    "SACLoss": partial(off_policy, objectives.SACLoss),
    "SACLoss-value": lambda: off_policy(objectives.SACLoss, value_network=state_value()),
    "SFTLoss": partial(imitation, llm.SFTLoss, "ref_log_prob"),
    "TD3BCLoss": partial(off_policy, objectives.TD3BCLoss, deterministic, bounds=(-1.0, 1.0)),
    "TD3Loss": partial(off_policy, objectives.TD3Loss, deterministic, bounds=(-1.0, 1.0)),
    "TQCLoss": lambda: (tracked(objectives.TQCLoss(gaussian(), critic(BINS), num_qvalue_nets=2)), transitions()),
    "TdMpc2Loss": tdmpc2,
    "TransitiveQLoss": transitive_q,
    "WorldModelLoss": lambda: (objectives.WorldModelLoss(world_model()), transitions()),
}
ESTIMATORS = {
    "GAE": partial(estimator, value.GAE, lmbda=0.8),
    "MultiAgentGAE": lambda: (estimator(value.MultiAgentGAE, lmbda=0.8)[0], team(8)),
    "TD0Estimator": partial(estimator, value.TD0Estimator),
    "TD1Estimator": partial(estimator, value.TD1Estimator),
    "TDLambdaEstimator": partial(estimator, value.TDLambdaEstimator, lmbda=0.8),
    "VTrace": vtrace,
}
