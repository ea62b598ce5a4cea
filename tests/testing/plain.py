"""Losses as researchers write them without rlloss. Each builder takes the name of one mistake to make, or ``None``."""

import copy
import math

import torch
from tensordict import TensorDict
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional as F

from rlloss.testing import as_estimator, as_loss
from tests.support import ACT, OBS, make_batch

CHOICES, VOCABULARY = 4, 11


def net(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def discrete(*shape):
    batch = make_batch(*shape)
    return batch.set("action", torch.randint(CHOICES, batch.shape))


def dqn(bug):
    q = net(OBS, CHOICES)
    target = copy.deepcopy(q)

    def values(network, x):
        y = network(x)
        return y - (y.mean() if bug == "dueling" else y.mean(-1, keepdim=True))

    def dqn_loss(batch):
        after = batch["next"]
        action = batch["action"].unsqueeze(0 if bug == "one row" else 1)
        chosen = values(q, batch["observation"]).gather(1, action).reshape(-1)
        with torch.set_grad_enabled(bug == "undetached"):
            chooser = values(q, after["observation"])
            if bug != "no mask":
                chooser = chooser.masked_fill(~after["action_mask"], -1e9)
            following = values(q if bug == "online" else target, after["observation"])
            following = following.gather(1, chooser.argmax(1, keepdim=True)).squeeze(1)
            if bug in ("argmax", "min"):
                following = chooser.argmax(1) if bug == "argmax" else target(after["observation"]).amin(1)
            following = values(target, batch["observation"]).amax(1) if bug == "own state" else following
            ended = after["done" if bug == "done" else "terminated"].float().squeeze(1)
            going = {"inverted": ended, "no flag": 1.0}.get(bug, 1 - ended)
            reward = after["reward"] if bug == "broadcast" else after["reward"].squeeze(1)
            y = going * (reward + 0.99 * following) if bug == "masked reward" else reward + 0.99 * going * following
        return (chosen - y).square().mean() if bug == "broadcast" else F.smooth_l1_loss(chosen, y)

    batch = discrete(8)
    batch["next", "action_mask"] = torch.ones(8, CHOICES, dtype=torch.bool)
    return as_loss(dqn_loss, trains=[q]), batch


def c51(bug):
    q, atoms = net(OBS, CHOICES * 5), torch.linspace(-2, 2, 5)

    def c51_loss(batch):
        after, rows = batch["next"], torch.arange(len(batch))
        with torch.no_grad():
            p = q(after["observation"]).view(-1, CHOICES, 5).softmax(0 if bug == "softmax dim" else 2)
            p = p[rows, (p * atoms).sum(2).argmax(1)]
            place = (after["reward"] + 0.9 * atoms * ~after["terminated"]).clamp(-2, 2) + 2
            low, high = place.floor(), place.ceil()
            lower = high - place + (0 if bug == "ties" else low == high)
            y = torch.zeros_like(p).scatter_add(1, low.long(), p * lower).scatter_add(1, high.long(), p * (place - low))
        logits = q(batch["observation"]).view(-1, CHOICES, 5)[rows, batch["action"]]
        return -(y * (logits.softmax(1).log() if bug == "log of softmax" else logits.log_softmax(1))).sum(1).mean()

    return as_loss(c51_loss, trains=[q]), discrete(8)


def sac(bug):
    actor, critics = net(OBS, 2 * ACT), [net(OBS + ACT, 1) for _ in range(2)]
    targets, log_alpha = copy.deepcopy(critics), torch.zeros(1, requires_grad=True)

    def act(observation):
        mean, log_std = actor(observation).chunk(2, -1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp())
        x = normal.sample() if bug == "sample" else normal.rsample()
        action = x.tanh()
        correction = (1 - action.pow(2) if bug == "no epsilon" else 1 - action.pow(2) + 1e-6).log()
        each = normal.log_prob(action if bug == "squashed" else x) - {"no tanh": 0, "plus": -1}.get(bug, 1) * correction
        return action, each.mean(1, keepdim=True) if bug == "mean" else each.sum(1, keepdim=True)

    def q(networks, observation, action):
        return [network(torch.cat([observation, action], 1)) for network in networks]

    def sac_loss(batch):
        after, alpha = batch["next"], log_alpha.exp()
        with torch.no_grad():
            action, log_prob = act((batch if bug == "own state" else after)["observation"])
            following = (torch.max if bug == "max target" else torch.min)(*q(targets, after["observation"], action))
            soft = following + (1 if bug == "target entropy sign" else -1) * alpha * log_prob
            y = after["reward"] + 0.99 * (1 - after["terminated"].float()) * soft
        critic = sum(F.mse_loss(x, y) for x in q(critics, batch["observation"], batch["action"]))
        for network in critics if bug != "not frozen" else ():
            network.requires_grad_(False)
        action, log_prob = act(batch["observation"])
        value = (torch.max if bug == "max actor" else torch.min)(*q(critics, batch["observation"], action))
        for network in critics:
            network.requires_grad_(True)
        weight = alpha if bug == "alpha leak" else -alpha.detach() if bug == "entropy sign" else alpha.detach()
        excess = log_prob.detach() + (ACT if bug == "entropy target" else -ACT)
        return {
            "critic_loss": critic,
            "actor_loss": (weight * log_prob - value).mean(),
            "alpha_loss": ((1 if bug == "alpha sign" else -1) * log_alpha * excess).mean(),
            "entropy": -log_prob.mean(),
        }

    return as_loss(sac_loss, {"critic_loss": critics, "actor_loss": actor, "alpha_loss": log_alpha}), make_batch(8)


def td3(bug):
    actor, critic = nn.Sequential(net(OBS, ACT), nn.Tanh()), net(OBS + ACT, 1)

    def td3_loss(batch):
        after = batch["next"]
        with torch.no_grad():
            draw = {"uniform": torch.rand_like, "shared": lambda x: torch.randn(ACT)}.get(bug, torch.randn_like)
            action = actor(after["observation"]) + (0.2 * draw(batch["action"])).clamp(-0.5, 0.5)
            action = {"no clamp": action, "stored": batch["action"]}.get(bug, action.clamp(-1, 1))
            y = after["reward"] + 0.99 * ~after["terminated"] * critic(torch.cat([after["observation"], action], 1))
        return nn.MSELoss()(critic(torch.cat([batch["observation"], batch["action"]], 1)), y)

    return as_loss(td3_loss, trains=critic), make_batch(8)


def cql(bug):
    critic = net(OBS + ACT, 1)

    def penalty(batch):
        x = batch["observation"]
        many = x.repeat(3, 1) if bug == "repeat" else x.repeat_interleave(3, 0)
        q = critic(torch.cat([many, torch.empty(len(many), ACT).uniform_(0 if bug == "positive" else -1, 1)], 1)).view(
            len(x), 3
        )
        soft = q.exp().sum(1).log() if bug == "by hand" else q.logsumexp(0 if bug == "dim" else 1)
        data = critic(torch.cat([x, batch["action"]], 1))
        return soft.mean() - (data.sum() if bug == "sum" else data.mean())

    return as_loss(penalty, trains=critic), make_batch(8)


def soft_value(bug):
    """CQL's estimate of the soft maximum, from the actor's samples and uniform ones."""
    actor, critic = net(OBS, ACT), net(OBS + ACT, 1)

    def penalty(batch):
        x = batch["observation"].expand(3, -1, -1)
        with torch.no_grad():
            policy = Normal(actor(x), 0.5)
            own = policy.sample()
            log_density = policy.log_prob(own).sum(-1, keepdim=True)
        uniform = (-1 if bug == "below" else 1) - 2 * torch.rand_like(own)
        q, anywhere = (critic(torch.cat([x, action], -1)) for action in (own, uniform))
        weighed = q + log_density if bug == "density" else q - log_density
        return torch.cat([weighed, anywhere + ACT * math.log(2)]).logsumexp(0).mean()

    return as_loss(penalty, trains=critic), make_batch(8)


def mpo(bug):
    actor, old, critics = net(OBS, CHOICES), net(OBS, CHOICES), [net(OBS, CHOICES) for _ in range(2)]

    def mpo_loss(batch):
        x = batch["observation"]
        with torch.no_grad():
            before, q = old(x).log_softmax(-1), (torch.max if bug == "max" else torch.min)(critics[0](x), critics[1](x))
        now = actor(x).log_softmax(-1)
        log_ratio = before + now if bug == "plus" else now - before if bug == "kl sign" else before - now
        return (before.exp() * log_ratio).sum(-1).mean() - ((before + q).softmax(-1) * now).sum(-1).mean()

    return as_loss(mpo_loss, trains=actor), discrete(8)


def awac(bug):
    """The lowest critic is in its baseline too, where it raises the weights."""
    actor, critics = net(OBS, ACT), [net(OBS + ACT, 1) for _ in range(2)]

    def awac_loss(batch):
        x, policy = batch["observation"], Independent(Normal(actor(batch["observation"]), 0.5), 1)
        with torch.no_grad():
            inputs = [torch.cat([x, action], 1) for action in (batch["action"], policy.sample())]
            q = (torch.max if bug == "max" else torch.min)(*(critic(inputs[0]) for critic in critics))
            baseline = torch.min(*(critic(inputs[1]) for critic in critics))
        weight = (q - baseline).clamp(max=5).exp()
        return -(weight * policy.log_prob(batch["action"])[:, None]).mean()

    return as_loss(awac_loss, trains=actor), make_batch(8)


def ppo(bug):
    actor, critic = net(OBS, CHOICES), net(OBS, 1)

    def ppo_loss(batch):
        logits = actor(batch["observation"])
        policy = Categorical(logits=logits.softmax(-1) if bug == "softmax twice" else logits)
        log_ratio = policy.log_prob(batch["action"]) - batch["action_log_prob"]
        ratio = {"upside down": (-log_ratio).exp(), "no exp": log_ratio}.get(bug, log_ratio.exp())
        advantage = batch["advantage"] if bug == "broadcast" else batch["advantage"].squeeze(-1)
        advantage = (advantage - advantage.mean()) / (advantage.std() + (0 if bug == "ties" else 1e-8))
        plain, clipped = -advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)
        surrogate = {"min": torch.min(plain, clipped), "clip only": clipped}.get(bug, torch.max(plain, clipped))
        value, old, target = critic(batch["observation"]), batch["state_value"], batch["value_target"]
        errors = (
            (value + target if bug == "plus" else value - target) ** 2,
            (old + (value - old).clamp(-0.2, 0.2) - target) ** 2,
        )
        error = (torch.min if bug == "value min" else torch.max)(*errors)
        return surrogate.mean() + (0.01 if bug == "entropy" else -0.01) * policy.entropy().mean() + 0.5 * error.mean()

    return as_loss(ppo_loss, trains=[actor, critic]), discrete(8)


def returns(batch, value, following, gamma, bug):
    after, carry, found = batch["next"], 0.0, []
    delta = after["reward"] + gamma * following * ~after["done" if bug == "done" else "terminated"] - value
    delta = torch.where(after["terminated"], after["reward"], delta) if bug == "hidden value" else delta
    done = after["done"].roll(1, 1) if bug == "late flag" else after["done"]
    for t in range(batch.shape[1]) if bug == "forwards" else reversed(range(batch.shape[1])):
        carry = delta[:, t] + gamma * 0.9 * carry * (1 if bug == "no cut" else ~done[:, t])
        found.append(carry)
    return torch.stack(found if bug == "forwards" else found[::-1], 1)


def a2c(bug):
    actor, critic = net(OBS, CHOICES), net(OBS, 1)

    def a2c_loss(batch):
        value = critic(batch["observation"])
        with torch.no_grad():
            target = value + returns(batch, value, critic(batch["next", "observation"]), 0.9, bug)
        log_probs = actor(batch["observation"]).log_softmax(1 if bug == "softmax dim" else -1)
        advantage = target - (value if bug == "undetached" else value.detach())
        gain = (log_probs.gather(-1, batch["action"].unsqueeze(-1)) * advantage).mean()
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        error = (value - target).square().mean()
        return (gain if bug == "sign" else -gain) + error + (0.01 if bug == "entropy" else -0.01) * entropy

    return as_loss(a2c_loss, trains=[actor, critic]), discrete(2, 6)


def awr(bug):
    actor, value, critic = net(OBS, ACT), net(OBS, 1), net(OBS + ACT, 1)

    def awr_loss(batch):
        x, action = batch["observation"], batch["action"]
        weight = ((critic(torch.cat([x, action], 1)) - value(x)).detach() / 0.3).exp().squeeze(1)
        weight = weight if bug == "overflow" else weight.clamp(max=100)
        return -(weight * Normal(actor(x), 0.5).log_prob(action).sum(1)).mean()

    return as_loss(awr_loss, trains=actor), make_batch(8)


def discrete_temperature(bug):
    actor, log_alpha = net(OBS, CHOICES), torch.zeros((), requires_grad=True)

    def alpha_loss(batch):
        log_probs = actor(batch["observation"]).log_softmax(-1).detach()
        target = (-0.9 if bug == "negative target" else 0.9) * torch.tensor(CHOICES).log()
        return (log_alpha * (-(log_probs.exp() * log_probs).sum(-1) - target)).mean()

    return as_loss(alpha_loss, log_alpha), discrete(8)


def masked_temperature(bug):
    actor, log_alpha = net(OBS, CHOICES), torch.zeros((), requires_grad=True)

    def alpha_loss(batch):
        illegal = F.one_hot((batch["action"] + 1) % CHOICES, CHOICES).bool()
        log_probs = actor(batch["observation"]).masked_fill(illegal, -math.inf).log_softmax(-1).detach()
        entropy = -(log_probs.exp() * log_probs.masked_fill(illegal, 0)).sum(-1)
        return (log_alpha * (entropy + 0.5 if bug == "negative target" else entropy - 0.5)).mean()

    return as_loss(alpha_loss, log_alpha), discrete(8)


def lagrangian(bug):
    actor, costs = nn.Sequential(net(OBS, ACT), nn.Tanh()), [net(OBS + ACT, 1).requires_grad_(False) for _ in range(2)]
    raw = nn.Parameter(torch.tensor(0.5))

    def constraint(batch):
        x = torch.cat([batch["observation"], actor(batch["observation"])], 1)
        cost, weight = (torch.min if bug == "min cost" else torch.max)(costs[0](x), costs[1](x)).mean(), F.softplus(raw)
        return weight.detach() * cost + (1 if bug == "sign" else -1) * weight * (cost.detach() - 0.1)

    return as_loss(constraint, trains=[actor, raw]), make_batch(8)


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)

    def forward(self, ids):
        return self.head(self.embedding(ids))


def sequences():
    places, lengths = torch.arange(7), torch.tensor([[7], [5], [4], [6], [7], [5]])
    entries = {"attention_mask": places < lengths, "completion_mask": (places < lengths) & (places > 1)}
    entries |= {"input_ids": torch.randint(VOCABULARY, (6, 7)), "token_log_prob": -2 - torch.rand(6, 7)}
    return TensorDict(entries, [6])


def grpo(bug):
    model, reference = Bigram(), Bigram()

    def log_probs(network, ids):
        logits = network(ids)[:, 1:] if bug == "no shift" else network(ids)[:, :-1]
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)

    def grpo_loss(batch):
        own = log_probs(model, batch["input_ids"])
        mask = batch["attention_mask" if bug == "prompt" else "completion_mask"][:, 1:]
        with torch.no_grad():
            fixed = log_probs(reference, batch["input_ids"])
        rewards, dim = batch["reward"].view(-1, 3), 0 if bug == "group dim" else 1
        advantage = (rewards - rewards.mean(dim, keepdim=True)) / (rewards.std(dim, keepdim=True) + 1e-4)
        ratio, advantage = (own - batch["token_log_prob"][:, 1:]).exp(), advantage.reshape(-1, 1)
        gap = fixed + own if bug == "plus" else fixed - own
        kl = own - fixed if bug == "k1" else gap.exp() - gap - 1
        each = (
            -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + (-0.1 if bug == "kl sign" else 0.1) * kl
        )
        return (each * mask).mean() if bug == "denominator" else (each * mask).sum() / mask.sum()

    return as_loss(grpo_loss, model), sequences().update({"reward": torch.randn(6), "group": torch.arange(6) // 3})


def cispo(bug):
    model = Bigram()

    def cispo_loss(batch):
        ids, mask = batch["input_ids"], batch["completion_mask"][:, 1:]
        own = model(ids)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
        old, sampled = batch["token_log_prob"], batch["sampler_log_prob"]
        ratio = (own - old[:, 1:]).exp().detach()
        weight = ratio.clamp(min=5) if bug == "floor" else ratio.clamp(max=5)
        correction = (old + sampled if bug == "plus" else old - sampled).exp().clamp(max=2)[:, 1:]
        return -(correction * weight * batch["advantage"][:, None] * own * mask).sum() / mask.sum()

    entries = {"advantage": torch.randn(6), "sampler_log_prob": -2 - torch.rand(6, 7)}
    return as_loss(cispo_loss, model), sequences().update(entries)


def reward_model(bug):
    model = Bigram()

    def score(side):
        last = side["attention_mask"].sum(1, keepdim=True) - (2 if bug == "early" else 1)
        return model(side["input_ids"])[..., 0].gather(1, last)

    def preference_loss(batch):
        chosen, rejected = score(batch["chosen"]), score(batch["rejected"])
        return -F.logsigmoid(chosen + rejected if bug == "plus" else chosen - rejected).mean()

    return as_loss(preference_loss, model), TensorDict(chosen=sequences(), rejected=sequences(), batch_size=[6])


def gae(bug):
    critic = net(OBS, 1)

    def advantages(batch, gamma):
        value, following = critic(batch["observation"]), critic(batch["next", "observation"])
        advantage = returns(batch, value, value if bug == "own value" else following, gamma, bug)
        return advantage, advantage + (following if bug == "late value" else value)

    return as_estimator(advantages), make_batch(2, 6)
