"""Our methods beside independent versions of them, for ``check_equivalent``.

A builder gives ours, the reference and a batch. The reference is TorchRL's loss where that is right, and otherwise a
plain function of the paper's formula, which calls nothing of rlloss but the networks.
"""

import copy
import math
from functools import partial

import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import logsigmoid, softplus
from torchrl import objectives
from torchrl.data import Bounded

import rlloss
from rlloss import language
from rlloss.testing import as_loss
from tests.algorithms import test_control_parity as control
from tests.contract.cases.control import moved
from tests.contract.cases.value_based import CHOICES, choices, chooser, quantile_critics, twin_q
from tests.language.support import Causal, log_probs, pairs, rollout
from tests.peers import stock_td3, stock_with_critics
from tests.support import ACT, critics, deterministic_actor, discrete_actor, gaussian_actor, make_batch


def td3():
    """TorchRL's noise is in the action's own units, and ours in half-ranges, so the range is 2 wide."""
    actor, twins, spec = deterministic_actor(), critics(), Bounded(-0.75, 1.25, (ACT,))
    return rlloss.TD3Loss(actor, twins, action_spec=spec), stock_td3(actor, twins.members, spec), make_batch(8)


def discrete_sac():
    actor, twins = discrete_actor(), twin_q()
    options = {"action_space": "categorical", "num_actions": CHOICES, "loss_function": "l2", "alpha_init": 0.3}
    theirs = stock_with_critics(objectives.DiscreteSACLoss, actor, twins.members, target_entropy=0.5, **options)
    batch = choices(8).exclude("action_mask", ("next", "action_mask"))
    return rlloss.DiscreteSACLoss(actor, twins, target_entropy=0.5, alpha=0.3), theirs, batch


def tqc():
    actor, twins = gaussian_actor(), quantile_critics()
    theirs = stock_with_critics(objectives.TQCLoss, actor, twins.members, target_entropy=-ACT, alpha_init=0.3)
    return rlloss.TQCLoss(actor, twins, target_entropy=-ACT, alpha=0.3), theirs, make_batch(8)


class StockCQL(objectives.CQLLoss):
    """Without the cloning objective, which is for a warm start."""

    def forward(self, batch):
        return super().forward(batch).exclude("loss_actor_bc")


def cql():
    actor, twins, batch = gaussian_actor(), critics(), make_batch(8)
    options = {"target_entropy": -ACT, "alpha_init": 0.3, "loss_function": "l2"}
    theirs = StockCQL(*copy.deepcopy((actor, list(twins.members))), min_q_weight=5.0, num_random=2, **options)
    objectives.SoftUpdate(theirs, tau=0.1)
    batch["next", "terminated"].zero_()  # TorchRL proposes actions at the state after a termination too.
    return rlloss.CQLLoss(actor, twins, target_entropy=-ACT, alpha=0.3, samples=2), theirs, batch


def fql():
    return *control.fql(normalize=True)[:2], make_batch(8)


class StockTDMPC2(objectives.TdMpc2Loss):
    """With the actor's objective, which TorchRL leaves to a second call."""

    def forward(self, batch):
        latents = self.model_loss(batch)[1]["actor_latents"]
        return super().forward(batch).set("loss_actor", self.actor_loss_from_latents(latents)[0])


def tdmpc2():
    return *control.tdmpc2(StockTDMPC2), control.sequences(4)


def tilted(log_prior, q, log_likelihood, eta, epsilon=0.1):
    """MPO's dual for the temperature, and its weighted likelihood, over the actions in the first dimension."""
    dual = eta * epsilon + eta * (log_prior + q / eta).logsumexp(0).mean()
    return dual - ((log_prior + q / eta.detach()).softmax(0) * log_likelihood).sum(0).mean()


def lagrangian(raw, kl, limit):
    return (softplus(raw).detach() * kl + softplus(raw) * (limit - kl.detach())).sum()


def policy_parts(loss):
    return moved(rlloss.Compose({name: loss[name] for name in loss if name != "qvalue"}))


def mpo():
    actor, twins, samples = gaussian_actor(), critics(), 3
    network = actor.module[0].module
    old_network, members = copy.deepcopy((network, [member.module for member in twins.members]))
    ours = policy_parts(rlloss.MPOLoss(actor, twins, action_size=ACT, samples=samples))
    raw_eta, raw_mean, raw_std = ours["actor"].temperature.raw, ours["mean"].multiplier.raw, ours["std"].multiplier.raw

    def paper(batch):
        x = batch["observation"]
        with torch.no_grad():
            old = Normal(*old_network(x))
            draws = old.sample((samples,))
            q = torch.minimum(*(member(x.expand(samples, *x.shape), draws.tanh()) for member in members))[..., 0]
        mean, std = network(x)
        free_mean, free_std = Normal(mean, old.scale), Normal(old.loc, std)
        log_likelihood = (free_mean.log_prob(draws) + free_std.log_prob(draws)).sum(-1)
        return (
            tilted(-math.log(samples), q, log_likelihood, softplus(raw_eta))
            + lagrangian(raw_mean, kl_divergence(old, free_mean).mean(0), 0.0025)
            + lagrangian(raw_std, kl_divergence(old, free_std).mean(0), 1e-6)
        )

    return ours, as_loss(paper, [network, raw_eta, raw_mean, raw_std]), make_batch(8)


def discrete_mpo():
    actor, twins = chooser(), twin_q()
    old_network, members = copy.deepcopy((actor.network, [member.module for member in twins.members]))
    ours = policy_parts(rlloss.MPOLoss(actor, twins))
    raw_eta, raw_kl = ours["actor"].temperature.raw, ours["kl"].multiplier.raw

    def paper(batch):
        x = batch["observation"]
        with torch.no_grad():
            old, q = old_network(x).log_softmax(-1).T, torch.minimum(*(member(x) for member in members)).T
        new = actor.network(x).log_softmax(-1).T
        kl = (old.exp() * (old - new)).sum(0).mean()
        return tilted(old, q, new, softplus(raw_eta)) + lagrangian(raw_kl, kl, 0.0025)

    return ours, as_loss(paper, [actor.network, raw_eta, raw_kl]), choices(8).exclude("action_mask")


def clipped(ratio, advantage, epsilon=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)


def tokens_of(model, batch):
    """For each sequence: its advantage, and its completion's present, stored and sampler's log-probabilities."""
    for row in batch:
        own = row["completion_mask"]
        yield row["advantage"], log_probs(model, row), row["token_log_prob"][own], row["sampler_log_prob"][own]


def grpo():
    """With the k3 estimate of the divergence, and a truncated importance weight for another sampler."""
    policy, reference = language.TokenPolicy(model := Causal()), Causal()

    def paper(batch):
        losses = []
        for row, (advantage, new, old, sampled) in zip(batch, tokens_of(model, batch), strict=True):
            ratio, inverse = (new - old).exp(), (log_probs(reference, row).detach() - new).exp()
            weight = (old - sampled).exp().clamp(max=2.0)
            losses.append(weight * clipped(ratio, advantage) + 0.1 * ratio * (inverse - inverse.log() - 1))
        return torch.cat(losses).mean()

    ours = language.GRPOLoss(policy, reference, beta=0.1, sampler=language.SamplerWeight(high=2.0))
    return ours, as_loss(paper, model), rollout(policy)


def gspo():
    policy = language.TokenPolicy(model := Causal())

    def paper(batch):
        each = [clipped((new - old).mean().exp(), advantage) for advantage, new, old, _ in tokens_of(model, batch)]
        return torch.stack(each).mean()

    return language.GSPOLoss(policy, clip=0.2), as_loss(paper, model), rollout(policy)


def cispo():
    policy = language.TokenPolicy(model := Causal())

    def paper(batch):
        rows = tokens_of(model, batch)
        each = [(new - old).exp().detach().clamp(max=1.2) * advantage * new for advantage, new, old, _ in rows]
        return -torch.cat(each).mean()

    return language.CISPOLoss(policy, cap=1.2), as_loss(paper, model), rollout(policy)


def bradley_terry(score, batch):
    return -logsigmoid(torch.stack([score(pair["chosen"]) - score(pair["rejected"]) for pair in batch])).mean()


def dpo():
    policy, reference = language.TokenPolicy(model := Causal()), Causal()

    def score(row):
        return 0.5 * (log_probs(model, row) - log_probs(reference, row).detach()).sum()

    return language.DPOLoss(policy, reference, beta=0.5), as_loss(partial(bradley_terry, score), model), pairs()


def reward_model():
    model = Causal(1).eval()

    def score(row):
        return model(row["input_ids"][row["attention_mask"]][None])[0, -1, 0]

    return language.RewardModelLoss(model), as_loss(partial(bradley_terry, score), model), pairs()


REFERENCES = {
    builder.__name__: builder
    for builder in (td3, discrete_sac, tqc, cql, fql, tdmpc2, mpo, discrete_mpo, grpo, gspo, cispo, dpo, reward_model)
}


def reference_for(name):
    torch.manual_seed(0)
    return REFERENCES[name]()
