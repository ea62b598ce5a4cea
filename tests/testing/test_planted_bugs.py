"""Each class here has one bug. The kit must fail the right check, with a message that names the fault."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import rlloss
from rlloss.functional import discounted_scan, stop_gradient
from rlloss.modules import RunningMoments
from rlloss.testing import check_estimator, check_loss
from tests.support import ACT, OBS, make_batch, mlp, value_net

BUGS = []


def caught_by(check, message):
    def register(kind):
        BUGS.append(pytest.param(kind, check, message, id=kind.__name__))
        return kind

    return register


class Sound(rlloss.Loss):
    """A small, correct actor-critic, in steps that a subclass can spoil one at a time."""

    @dataclass
    class _AcceptedKeys(rlloss.Loss._AcceptedKeys):
        observation: str = "observation"
        action: str = "action"
        value_target: str = "value_target"

    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(OBS, ACT), mlp(OBS + ACT, 1)

    def state(self, ctx):
        return ctx[self.tensor_keys.observation]

    def act(self, ctx):
        mean = self.actor(self.state(ctx))
        return mean + 0.1 * torch.randn_like(mean)

    def judge(self, ctx, action):
        return rlloss.frozen(self.critic)(self.state(ctx), action)

    def target(self, ctx, q):
        return stop_gradient(ctx.column(self.tensor_keys.value_target, q) + 0.5 * q)

    def penalty(self, ctx, error):
        return error.square()

    def terms(self, ctx):
        q = self.critic(self.state(ctx), ctx[self.tensor_keys.action])
        error = q - self.target(ctx, q)
        return {"loss_critic": self.penalty(ctx, error), "loss_actor": -self.judge(ctx, self.act(ctx)), "q": q}

    def trains(self):
        return {"loss_critic": [self.critic], "loss_actor": [self.actor]}


@caught_by("routes", r"loss_actor leaks gradient into critic\.0\.weight")
class LeakIntoTheCritic(Sound):
    def judge(self, ctx, action):
        return self.critic(self.state(ctx), action)


@caught_by("routes", "loss_actor never reaches actor")
class ActorNeverReached(Sound):
    def act(self, ctx):
        return torch.distributions.Normal(self.actor(self.state(ctx)), 0.1).sample()


@caught_by("routes", r"loss_critic leaks gradient into actor\.0\.weight")
class MissingStopGradient(Sound):
    def target(self, ctx, q):
        return ctx.column(self.tensor_keys.value_target, q) + self.judge(ctx, self.act(ctx))


@caught_by("routes", "loss_extra is not declared")
class UndeclaredObjective(Sound):
    def terms(self, ctx):
        return {**super().terms(ctx), "loss_extra": self.act(ctx).square()}


@caught_by("routes", "trains.. declares loss_actor")
class MisspeltObjective(Sound):
    def terms(self, ctx):
        return {name.replace("loss_actor", "actor_loss"): x for name, x in super().terms(ctx).items()}


@caught_by("finite_differences", r"gradient of loss_critic for critic\.\d\.\w+ is wrong(.|\n)*stray detach")
class StrayDetach(Sound):
    def penalty(self, ctx, error):
        return error * error.detach()


@caught_by("finite_differences", r"gradient of loss_actor for actor\.0\.\w+ is wrong(.|\n)*no_grad")
class FirstLayerUnderNoGrad(Sound):
    def act(self, ctx):
        with torch.no_grad():
            hidden = self.actor[0](self.state(ctx))
        for layer in list(self.actor)[1:]:
            hidden = layer(hidden)
        return hidden


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 2.99 * ctx.saved_tensors[0] ** 2


@caught_by("finite_differences", r"gradient of loss_critic for critic(.|\n)*custom backward")
class BackwardOffByAThirdOfAPercent(Sound):
    def penalty(self, ctx, error):
        return _Cube.apply(error)


@caught_by("finite_differences", "gradient of loss_critic for scale is wrong")
class WrongScalarBesideMatrices(Sound):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def penalty(self, ctx, error):
        return error.square() * self.scale * self.scale.detach()


@caught_by("finite_differences", r"gradient of loss_actor for actor\.[02]")
class DetachHiddenBehindAZeroLayer(FirstLayerUnderNoGrad):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.actor[-1].weight)


@caught_by("finite_differences", "loss_critic is not repeatable(.|\n)*NumPy")
class NoiseFromNumPy(Sound):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def penalty(self, ctx, error):
        return (error + self.generator.normal()).square()


@caught_by("finite", "loss_critic is finite, but its gradient for critic(.|\n)*NaN behind a select")
class NaNBehindASelect(Sound):
    def penalty(self, ctx, error):
        return torch.where(error > 0, error.sqrt(), -error)


@caught_by("finite", "loss_critic is nan")
class LogOfANegativeNumber(Sound):
    def penalty(self, ctx, error):
        return error.log()


@caught_by("backward", "one backward pass on the total(.|\n)*hook")
class ClippedSharedGradient(Sound):
    def terms(self, ctx):
        action = self.act(ctx)
        action.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return {"loss_critic": action.square(), "loss_actor": action}


@caught_by("mask", "masked padding added, loss_critic is(.|\n)*ignored mask")
class IgnoredMask(Sound):
    def penalty(self, ctx, error):
        return error.square().mean()


@caught_by("mask", "masked padding added, the buffer moments.count")
class NormalizerFedThePadding(Sound):
    def __init__(self):
        super().__init__()
        self.moments = RunningMoments(OBS)

    def penalty(self, ctx, error):
        self.moments.update(self.state(ctx))
        return error.square()


@caught_by("mask", r"loss_critic is(.|\n)*broadcast to \[B, B\]")
class ColumnAgainstRow(Sound):
    def penalty(self, ctx, error):
        # The call itself refuses pairs of rows that are plain to see.
        return (error - error.squeeze(-1).unsqueeze(-2)).square().mean(-1, keepdim=True)


@caught_by("mask", r"NaN instead of zeros in masked padding, loss_critic is nan")
class MaskByProduct(Sound):
    def forward(self, batch):
        out = super().forward(batch)
        mask = batch.get(("collector", "mask"), torch.ones(batch.shape))
        return out.set("loss_critic", out["loss_critic"] + (batch["action"].sum(-1) * mask).sum())


@caught_by("terminal", r"terminated rows, loss_critic is nan(.|\n)*1 - terminated")
class BootstrapByProduct(Sound):
    def target(self, ctx, q):
        following = self.critic(ctx["next", "observation"], ctx["action"])
        return stop_gradient(ctx["next", "reward"] + ~ctx["next", "terminated"] * following)


@caught_by("terminal", "its gradient for critic")
class FinalObservationSelectedTooLate(Sound):
    reads_final_observation = True

    def penalty(self, ctx, error):
        following = self.critic(ctx["next", "observation"], ctx["action"])
        return torch.where(following.isfinite(), following, 0.0)


@caught_by("reduction", "reductions disagree: with 'sum', loss_actor")
class SumThatAverages(Sound):
    def context(self, batch):
        ctx = super().context(batch)
        ctx.reduction = ctx.reduction.replace("sum", "mean")
        return ctx

    def terms(self, ctx):
        return {"loss_actor": super().terms(ctx)["loss_actor"]}


@caught_by("metrics", "metric spread is not detached")
class MetricWithAGraph(Sound):
    def forward(self, batch):
        out = super().forward(batch)
        return out.set("spread", 2 * out["loss_actor"])


@caught_by("keys", "Given only its in_keys(.|\n)*no key 'advantage'")
class UndeclaredKey(Sound):
    def penalty(self, ctx, error):
        return error.square() * ctx["advantage"]


@caught_by("renaming", "the key 'observation' written out")
class HardCodedKey(Sound):
    def state(self, ctx):
        return ctx["observation"]


@caught_by("batch", "changed the batch's entry 'value_target'")
class MutatedBatch(Sound):
    def target(self, ctx, q):
        return ctx[self.tensor_keys.value_target].mul_(0.1)


@caught_by("batch", "wrote 'scratch' into the batch")
class LitteredBatch(Sound):
    def forward(self, batch):
        return super().forward(batch.set("scratch", torch.zeros(batch.shape)))


@caught_by("parameters", r"changed requires_grad of the parameter critic\.0\.weight")
class FrozenForGood(Sound):
    def judge(self, ctx, action):
        return self.critic.requires_grad_(False)(self.state(ctx), action)

    def trains(self):
        return {"loss_actor": [self.actor]}

    def terms(self, ctx):
        return {"loss_actor": self.judge(ctx, self.act(ctx))}


@caught_by("parameters", r"changed the value of the parameter actor\.0\.weight")
class WeightsClippedInTheCall(Sound):
    def act(self, ctx):
        self.actor[0].weight.data.clamp_(-0.1, 0.1)
        return super().act(ctx)


@caught_by("parameters", "switched the training mode of critic")
class LeftInEvaluationMode(Sound):
    def judge(self, ctx, action):
        self.critic.eval()
        return super().judge(ctx, action)


@caught_by("copies", "After load_state_dict(.|\n)*loss_critic is(.|\n)*buffer")
class StateMissingFromCheckpoints(Sound):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def penalty(self, ctx, error):
        self.calls += 1
        return error.square() / self.calls


@caught_by("copies", "In pickling(.|\n)*lambda")
class LambdaAttribute(Sound):
    def __init__(self):
        super().__init__()
        self.penalty = lambda ctx, error: error.abs()


@caught_by("float64", "cast to torch.float32")
class HiddenFloat32(Sound):
    def penalty(self, ctx, error):
        return error.float().square().to(error.dtype)


@caught_by("device", r"waits for the device to read a value(.|\n)*test_planted_bugs.py:\d+: .*\.item\(\)")
class HiddenItem(Sound):
    def penalty(self, ctx, error):
        return error.square() if error.abs().max().item() < 100 else error.abs()


@caught_by("device", "data-dependent shape")
class BooleanIndexing(Sound):
    def penalty(self, ctx, error):
        return error.square() + 0 * error[error > 0].sum()


@caught_by("device", r"tensor of shape \[1\] on another device")
class TensorThatStaysBehind(Sound):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(1)

    def penalty(self, ctx, error):
        return error.square() * self.scale


@caught_by("episodes", "reward crosses the end of an episode")
class RecursionThatIgnoresEnds(rlloss.Estimator):
    def estimate(self, rows):
        reward, _, gamma = self.transition(rows, self.next_value(rows))
        return discounted_scan(reward, gamma, time_dim=len(rows.shape) - 1)


@caught_by("finite_differences", "value_estimate for (value|the entry .'next', 'observation'.).* is wrong")
class EstimatorThatDetaches(rlloss.OneStepBootstrap):
    def next_value(self, rows):
        return super().next_value(rows).detach()


@caught_by("outputs", r"target has shape \[2, 6\]")
class SqueezedTarget(rlloss.OneStepBootstrap):
    def estimate(self, rows):
        return super().estimate(rows).squeeze(-1)


@caught_by("batch", "value_estimate wrote 'value_target'")
class EstimateThatWrites(rlloss.OneStepBootstrap):
    def value_estimate(self, batch):
        return batch.set("value_target", super().value_estimate(batch))["value_target"]


def test_the_loss_that_the_bugs_are_planted_in_passes():
    check_loss(Sound(), make_batch())


@pytest.mark.parametrize(("kind", "check", "message"), BUGS)
def test_planted_bug_is_caught_and_named(kind, check, message):
    is_loss = issubclass(kind, rlloss.Loss)
    module, run = (kind(), check_loss) if is_loss else (kind(value_net()), check_estimator)
    batch = make_batch() if is_loss else make_batch().exclude("value_target")

    with pytest.raises(AssertionError) as caught:
        run(module, batch, only=check)

    assert f"[{check}]" in str(caught.value)
    assert re.search(message, str(caught.value)), str(caught.value)
    assert "Usual cause" in str(caught.value)


@pytest.mark.parametrize(("kind", "check", "message"), [bug for bug in BUGS if issubclass(bug.values[0], rlloss.Loss)])
def test_planted_bug_is_still_named_when_every_check_runs(kind, check, message):
    with pytest.raises(AssertionError, match=rf"\[{check}\]"):
        check_loss(kind(), make_batch())


def test_a_skipped_check_no_longer_fails():
    check_loss(HiddenItem(), make_batch(), skip="device")
