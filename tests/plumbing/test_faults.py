"""The fault flag on the CPU."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rlloss
from rlloss.modules import CategoricalActor, RunningMoments
from tests.faults import SPOILERS, learner, state_of
from tests.support import OBS, discrete_actor, make_batch, seeded, value_net

# Adam steps inside a graph, and Adagrad after it.
MODES = [(compile, kind) for compile in (False, "replay") for kind in (torch.optim.Adam, torch.optim.Adagrad)]


@pytest.mark.parametrize(("compile", "kind"), [*MODES, pytest.param(True, torch.optim.Adam, marks=pytest.mark.slow)])
def test_a_bad_tenth_batch_changes_nothing_and_training_goes_on(compile, kind):
    (loss, batch), (twin, _) = seeded(learner), seeded(learner)
    update, clean = (rlloss.Update(x, kind(x.trained_parameters()), compile=compile) for x in (loss, twin))
    for call in range(10):
        for spoil in SPOILERS.values() if call == 9 else ():
            before = state_of(update)
            with pytest.raises(rlloss.BatchError, match=spoil.cause):
                update(spoil(batch))
            assert_close(state_of(update), before, rtol=0, atol=0)
        for each in (update, clean):
            seeded(each, batch.clone(), seed=call)
    assert_close(state_of(update), state_of(clean), rtol=0, atol=0)


class Root(rlloss.Loss):
    def __init__(self):
        super().__init__()
        self.network, self.mean = nn.Linear(OBS, 1, bias=False), torch.zeros(())

    def terms(self, ctx):
        ctx.refuse(ctx["observation"] > 99, "An observation is too large. Scale it.")
        return {"loss_root": self.network(ctx["observation"]).abs().sqrt()}

    def trains(self):
        return {"loss_root": [self.network]}


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("compile", [False, "replay"])
def test_a_users_term_is_refused_for_its_gradient_and_by_its_own_check(compile, max_grad_norm):
    loss, batch = Root(), make_batch(4).set(("collector", "mask"), torch.tensor([True, True, True, False]))
    update = rlloss.Update(loss, torch.optim.SGD(loss.parameters()), max_grad_norm=max_grad_norm, compile=compile)
    batch["observation"][3] = 100
    update(batch)
    batch["observation"][1] = 0
    with pytest.raises(
        rlloss.BatchError, match=r"gradient of loss_root is not finite for network\.weight.*square root"
    ):
        update(batch)
    batch["observation"][1] = 100
    with pytest.raises(rlloss.BatchError, match=r"too large\. Scale it\. See row \[1\] \(1 of 4 rows\)"):
        update(batch)


def test_a_statistic_in_a_plain_attribute_is_put_back():
    class Centred(Root):
        def terms(self, ctx):
            self.mean = 0.5 * (self.mean + ctx["observation"].mean())
            return super().terms(ctx)

    loss, batch = Centred(), TensorDict(observation=torch.full((4, OBS), math.nan), batch_size=[4])
    with pytest.raises(rlloss.BatchError):
        rlloss.Update(loss, torch.optim.SGD(loss.parameters()))(batch)
    assert loss.mean == 0


def test_a_distribution_that_refuses_nan_gets_the_key_and_the_row():
    loss = rlloss.EntropyLoss(discrete_actor(torch.distributions.Bernoulli))
    batch = make_batch(4)
    batch["observation"][2] = math.nan
    with pytest.raises(rlloss.BatchError, match=r"'observation' holds nan in row \[2\]"):
        rlloss.Update(loss, torch.optim.SGD(loss.parameters()))(batch)


@pytest.mark.parametrize("action", [-1, 3, 0.5])
def test_an_action_that_is_no_index_is_refused(action):
    batch = make_batch(4).set("action", torch.tensor([0, 2, action, 1]))
    with pytest.raises(rlloss.BatchError, match=r"from 0 to 2.*row \[2\]"):
        rlloss.BehaviorCloningLoss(CategoricalActor(nn.Linear(OBS, 3)))(batch)


def test_running_moments_refuse_nan_and_stay_as_they_were():
    moments = RunningMoments()
    moments.update(torch.tensor([1.0, 3.0, math.nan]), torch.tensor([True, True, False]))
    with pytest.raises(rlloss.BatchError, match="NaN"):
        moments.update(torch.tensor([math.nan]))
    assert moments.mean.item() == pytest.approx(2, abs=1e-3)


@pytest.mark.slow
def test_torch_compile_refuses_in_one_graph():
    estimator, batch = rlloss.LambdaReturn(value_net()), make_batch(12)
    compiled = torch.compile(rlloss.ValueLoss(value_net(), estimator), fullgraph=True, backend="aot_eager")
    compiled(batch.clone())
    with pytest.raises(rlloss.BatchError, match="unrelated rows"):
        compiled(SPOILERS["shuffled"](batch))


def test_under_vmap_only_the_refused_batch_is_nan():
    estimator, batch = rlloss.LambdaReturn(value_net()), make_batch(12)
    found = torch.vmap(estimator.value_estimate)(torch.stack([batch, SPOILERS["shuffled"](batch)]))
    assert_close(found[0], estimator.value_estimate(batch))
    assert found[1].isnan().all()
