"""Each option of ``Update`` equals a loop by hand, eagerly and traced."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim
from torch.testing import assert_close
from torchrl.modules import ValueOperator
from torchrl.objectives import SoftUpdate

import rlloss
from rlloss.core import loss_scale
from rlloss.modules import EnsembleMLP
from rlloss.optim import unit_rows
from tests.faults import SPOILERS, learner, state_of
from tests.support import ACT, action_spec, critics, deterministic_actor, gaussian_actor, make_batch, seeded, value_net

SAME = {"rtol": 1e-4, "atol": 1e-5}
WAYS = pytest.mark.parametrize("compile", [False, "replay"])


def td3():
    torch.manual_seed(0)
    return rlloss.TD3Loss(deterministic_actor(), critics(), action_spec=action_spec())


def adam(loss):
    return optim.Adam(loss.trained_parameters(), 0.01, eps=1e-3)


def graph_calls(update):
    return sum(graph.calls for graph in update._traced.traced.graphs)


@pytest.mark.parametrize("compile", [False, "replay", pytest.param(True, marks=pytest.mark.slow)])
def test_a_delayed_actor_with_projected_weights_equals_a_loop_with_two_optimisers(compile):
    loss, batches = td3(), [make_batch(8) for _ in range(7)]
    actors, values = adam(loss["actor"]), adam(loss["qvalue"])
    for step, batch in enumerate(batches):
        loss.zero_grad()
        rlloss.total((loss["qvalue"] if step % 2 else loss)(batch.clone())).backward()
        for optimizer in (values,) if step % 2 else (values, actors):
            optimizer.step()
        for layer in (x for x in loss["qvalue"].critics.modules() if isinstance(x, nn.Linear)):
            layer.weight.data = nn.functional.normalize(layer.weight.data, dim=1)
        if step % 3 == 0:
            loss.update_targets(0.2)
    states = [{**actors.state, **values.state}[p] for p in loss.trained_parameters()]

    ours, batches = td3(), [make_batch(8) for _ in range(7)]
    options = {"every": {"actor": 2, "targets": 3}, "after_step": [unit_rows(ours["qvalue"].critics)]}
    update = rlloss.Update(ours, optimizer := adam(ours), tau=0.2, compile=compile, **options)
    outputs = [update(batch) for batch in batches]

    assert_close(ours.state_dict(), loss.state_dict(), **SAME)
    assert_close([optimizer.state[p] for p in ours.trained_parameters()], states, **SAME)
    assert ["loss_actor" in out for out in outputs] == [step % 2 == 0 for step in range(7)]
    assert not compile or graph_calls(update) == 3


@WAYS
def test_inner_parts_rest_and_the_others_keep_their_names(compile):
    actor, calls = gaussian_actor(), []
    sac = rlloss.SACLoss(actor, critics(), target_entropy=-ACT)
    loss = rlloss.Compose({"outer": rlloss.Compose({"sac": sac})})
    update = rlloss.Update(loss, adam(loss), every={"outer.sac.actor": 2, "outer.sac.alpha": 2}, compile=compile)
    for _ in range(4):
        before = copy.deepcopy(actor.state_dict())
        out = update(make_batch(8))
        calls.append((set(out.keys()), all(x.equal(before[name]) for name, x in actor.state_dict().items())))
    assert calls[1] == calls[3] == ({"loss_outer_sac_qvalue", "outer/sac/qvalue/target"}, True)
    assert calls[0] == calls[2] and calls[0][0] > calls[1][0] and not calls[0][1]
    assert "loss_outer_sac_actor" in loss(make_batch(8))


@WAYS
def test_the_count_survives_a_state_dict_and_ignores_a_refused_batch(compile):
    loss = td3()
    first, second = (rlloss.Update(loss, adam(loss), every={"actor": 2}, compile=compile) for _ in range(2))
    for _ in range(3):
        first(make_batch(8))
    with pytest.raises(rlloss.BatchError):
        first(SPOILERS["nan reward"](make_batch(8)))
    second.load_state_dict(first.state_dict())
    assert first.state_dict() == {"calls": 3}
    assert ["loss_actor" in second(make_batch(8)) for _ in range(5)] == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": {"actr": 2}}, "Did you mean 'actor'"),
        ({"every": {"actor": 0}}, "whole number"),
        ({"every": 2}, "takes a dictionary"),
        ({"every": {"actor": 2, "qvalue": 3}}, "no part to train"),
        ({"after_step": [unit_rows]}, "functions of no arguments"),
        ({"after_step": [None]}, "functions of no arguments"),
        ({"micro_batches": 0.5}, "whole number"),
        ({"autocast": True}, "torch.bfloat16"),
        ({"nonfinite": "ignore"}, "'raise' or 'skip'"),
        ({"microbatches": 2}, "Did you mean 'micro_batches'"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rlloss.Update(loss := td3(), adam(loss), **options)


@WAYS
@pytest.mark.parametrize("as_list", [False, True])
def test_many_equals_as_many_calls(compile, as_list):
    def run(at_once):
        loss, batches = td3(), make_batch(5, 8)
        update = rlloss.Update(loss, adam(loss), every={"actor": 2}, compile=compile)
        each = [batch.clone() for batch in batches]
        if at_once:
            out = update.many(each if as_list else batches).to_dict()
        else:
            outputs = [update(batch) for batch in each]
            out = {name: torch.stack([x[name] for x in outputs if name in x]).mean() for name in outputs[0].keys()}  # noqa: SIM118
        errors = batches["td_error"] if at_once and not as_list else torch.stack(each)["td_error"]
        return out, errors, state_of(update), update.state_dict(), torch.rand(1)

    assert_close(run(True), run(False))


def test_many_refuses_a_single_batch_and_names_the_bad_one():
    update, batches = rlloss.Update(loss := td3(), adam(loss)), make_batch(3, 8)
    with pytest.raises(ValueError, match=r"\[updates, \*batch\]"):
        update.many(batches[0])
    batches["next", "reward"][2, 1] = math.nan
    with pytest.raises(rlloss.BatchError, match="at batch 2 of 3"):
        update.many(batches)
    assert update.calls == 2


@WAYS
@pytest.mark.parametrize("make", [optim.Adam, optim.RMSprop])
@pytest.mark.parametrize("spoilt_call", [0, 3])
def test_a_step_that_is_not_finite_is_skipped_and_other_faults_still_raise(compile, make, spoilt_call):
    def run(skipping):
        loss, batch = seeded(learner)
        update = rlloss.Update(loss, make(loss.trained_parameters()), nonfinite="skip", compile=compile)
        for call in range(5):
            for key in [("next", "reward"), "observation"] if skipping and call == spoilt_call else ():
                (bad := batch.clone())[key][4] = math.nan
                assert update(bad)["skipped"] == 1 and bad.get("td_error", torch.zeros(())).isfinite().all()
            assert seeded(update, batch.clone(), seed=call)["skipped"] == 0
        with pytest.raises(rlloss.BatchError, match="unrelated rows"):
            update(SPOILERS["shuffled"](batch))
        return state_of(update)

    assert_close(run(True), run(False), rtol=1e-3, atol=1e-4)


def test_many_leaves_skipped_steps_out_of_its_means():
    update, batches = rlloss.Update(loss := td3(), adam(loss), nonfinite="skip"), make_batch(4, 8)
    batches["next", "reward"][2, 1] = math.nan
    out = update.many(batches)
    assert out["skipped"] == 0.25 and out["loss_qvalue"].isfinite()


def regression(size=1.0):
    torch.manual_seed(0)
    return rlloss.ValueLoss(value_net()), make_batch(8).set("value_target", size * torch.randn(8, 1))


@WAYS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_equals_a_loop_with_pytorchs_scaler(compile, dtype, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    loss, batch = regression(30.0)
    optimizer, scales = adam(loss), []
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=dtype is torch.float16)
    for _ in range(16):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            objective = rlloss.total(loss(batch))
        scaler.scale(objective).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())

    ours, batch = regression(30.0)
    update, found = rlloss.Update(ours, adam(ours), max_grad_norm=1.0, autocast=dtype, compile=compile), []
    for _ in range(16):
        update(batch)
        found.append(update.state_dict().get("scale", 1.0))

    assert_close(ours.state_dict(), loss.state_dict(), **SAME)
    assert found == scales and (dtype is torch.bfloat16 or scales != sorted(scales, reverse=True))
    assert not compile or graph_calls(update) > 6


def test_float16_refuses_a_loss_that_is_not_finite_and_keeps_its_scale():
    loss, batch = regression(math.nan)
    update = rlloss.Update(loss, adam(loss), autocast=torch.float16)
    with pytest.raises(rlloss.BatchError, match="'value_target' holds nan"):
        update(batch)
    assert update.state_dict() == {"calls": 0, "scale": 65536.0, "good_steps": 0}


@WAYS
def test_all_options_together_equal_the_same_without_the_split(compile):
    def run(**options):
        torch.manual_seed(0)
        actor, value = gaussian_actor(), value_net()
        loss, batches = rlloss.PPOLoss(actor, value), rlloss.GAE(value)(make_batch(12, 8, actor=actor))
        batches["advantage"][9, 0] = math.nan
        options |= {"every": {"critic": 2}, "after_step": unit_rows(value), "nonfinite": "skip"}
        update = rlloss.Update(loss, optim.SGD(loss.trained_parameters(), 0.01), autocast=torch.float16, **options)
        update.load_state_dict({"calls": 0, "scale": 256.0, "good_steps": 0})
        return update.many(batches)["skipped"], loss.state_dict()

    assert_close(run(micro_batches=3, compile=compile), run(), rtol=0.01, atol=1e-3)


class Paces(rlloss.Loss):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 1, bias=False)
        self.net.weight.data.zero_()
        self.net.register_buffer("count", torch.zeros((), dtype=torch.int64))
        paces = [{}, {"tau": 0.25}, {"tau": 0}, {"tau": 1, "every": 3}, {"every": 2}]
        self.targets = nn.ModuleList(rlloss.Target(self.net, **pace) for pace in paces)

    def terms(self, ctx):
        self.net.count.add_(1)
        return {"loss": -self.net(ctx["x"])}

    def trains(self):
        return {"loss": [self.net]}


@WAYS
def test_each_target_keeps_its_own_pace_and_resumes_it(compile):
    loss, batch = Paces(), TensorDict(x=torch.ones(2, 1), batch_size=[2])
    for calls in (2, 3):  # The weight is 1, 2, 3, 4 and 5 after the steps.
        state, loss = loss.state_dict(), Paces()
        loss.load_state_dict(state)
        update = rlloss.Update(loss, optim.SGD(loss.trained_parameters(), 1.0), tau=0.5, compile=compile)
        for _ in range(calls):
            update(batch)

    def average(tau, weights):
        return sum(tau * (1 - tau) ** age * x for age, x in enumerate(reversed(weights)))

    expected = [average(0.5, range(1, 6)), average(0.25, range(1, 6)), 0, 4, average(0.5, [1, 3, 5])]
    assert [x.weight.item() for x in loss.targets] == pytest.approx(expected)
    assert [x.count.item() for x in loss.targets] == [5, 5, 0, 4, 5]


def test_torchrls_updater_spares_a_fixed_target_and_refuses_another_pace():
    loss = Paces()
    with pytest.raises(ValueError, match="its own tau or every"):
        SoftUpdate(loss, tau=0.5)
    loss.targets = loss.targets[0:3:2]
    updater = SoftUpdate(loss, tau=0.5)
    loss.net.weight.data.fill_(1.0)
    updater.step()
    assert [x.weight.item() for x in loss.targets] == [0.5, 0.0]


def test_unit_rows_scales_what_leads_into_each_unit():
    convolution, members = nn.Conv2d(2, 3, 2), EnsembleMLP(4, members=2, hidden=(5,))
    network = nn.ModuleList([convolution, ValueOperator(members), norm := nn.LayerNorm(3), rlloss.Target(convolution)])
    before = convolution.weight.clone()
    unit_rows(network)()
    assert_close(convolution.weight, before / before.flatten(1).norm(dim=1).view(3, 1, 1, 1))
    assert_close(members.layers[0].weight.norm(dim=1), torch.ones(2, 5))
    assert norm.weight.eq(1).all() and network[3].weight.equal(before)
    with pytest.raises(ValueError, match="linear layer"):
        unit_rows(norm)
