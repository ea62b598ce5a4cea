"""State on the CPU beside networks on the device, and changes after a capture."""

import copy
import gc
import weakref
from unittest.mock import Mock

import pytest
import torch
from tensordict.nn import CudaGraphModule
from torch.testing import assert_close
from torchrl.data import Bounded

import rlloss
from rlloss.functional import ranks, scan
from rlloss.modules import DeterministicActor, DreamerActor, GaussianActor, TanhGaussianActor
from rlloss.optim import LaProp
from tests.cuda import simulation
from tests.support import ACT, OBS, critics, deterministic_actor, gaussian_actor, make_batch, mlp, seeded, value_net

WIDE = Bounded(-2.0, 2.0, (ACT,))


def network(outputs):
    return mlp(OBS, outputs).to("cuda")


def captured(function, batch):
    graph = CudaGraphModule(function)
    for _ in range(3):
        graph(batch.clone())
    return graph


def stepping(loss, optimizer):
    def update(batch):
        optimizer.zero_grad()
        out = loss(batch)
        rlloss.total(out).backward()
        optimizer.step()
        return out.detach()

    return update


def moved_afterwards(actor):
    actor.network.to("cuda")
    return actor


ACTORS = {
    "gaussian": lambda: GaussianActor(network(ACT), ACT),
    "tanh": lambda: TanhGaussianActor(network(2 * ACT), WIDE),
    "tanh, moved afterwards": lambda: moved_afterwards(TanhGaussianActor(mlp(OBS, 2 * ACT), WIDE)),
    "deterministic": lambda: DeterministicActor(network(ACT), WIDE),
    "deterministic, moved afterwards": lambda: moved_afterwards(DeterministicActor(mlp(OBS, ACT), WIDE)),
    "dreamer": lambda: DreamerActor(network(2 * ACT), WIDE, in_keys=["observation"]),
    "TorchRL's": lambda: gaussian_actor(low=WIDE.low, high=WIDE.high).to("cuda"),
}


@pytest.mark.parametrize("kind", ACTORS)
def test_an_actor_with_bounds_on_the_cpu_trains_in_a_graph(kind, replays):
    actor, q, batch = ACTORS[kind](), critics().to("cuda"), make_batch().to("cuda:0")
    if "deterministic" in kind:
        loss = rlloss.TD3Loss(actor, q, action_spec=WIDE)
    else:
        sac = rlloss.SACLoss(actor, q, target_entropy=-2.0)
        loss = rlloss.Compose({"sac": sac, "fixed": rlloss.QPolicyLoss(actor, q, temperature=0.2)})
    graph = captured(stepping(loss, torch.optim.Adam(loss.trained_parameters(), capturable=True)), batch)
    before = [p.clone() for p in actor.parameters()]
    graph(batch)
    assert replays
    assert all((p != x).any() for p, x in zip(actor.parameters(), before, strict=True))


def targets(estimator):
    return lambda batch: estimator(batch).select("value_target")


def test_a_coefficient_on_the_cpu_is_refused_and_one_on_the_device_is_followed():
    estimator, batch = rlloss.OneStepBootstrap(None), make_batch().to("cuda:0")
    with pytest.raises(RuntimeError, match=r"'gamma' is on the CPU.*\.to\(device\)"):
        captured(targets(estimator), batch)
    graph = captured(targets(estimator.to("cuda")), batch)
    estimator.gamma = 0.5
    after = batch["next"].cpu()
    assert_close(
        graph(batch)["value_target"].cpu(), after["reward"] + 0.5 * ~after["terminated"] * after["state_value"]
    )


CHANGES = {
    "lmbda leave zero": lambda estimator: setattr(estimator, "lmbda", 0.5),
    "target_noise leave zero": lambda estimator: setattr(estimator, "target_noise", 0.2),
    "a new subset": lambda estimator: setattr(estimator, "subset", 1),
    "a new key for 'reward'": lambda estimator: estimator.set_keys(reward="bonus"),
    "lmbda leave": lambda estimator: estimator.load_state_dict(estimator.state_dict() | {"lmbda": torch.tensor(0.5)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_the_graph_would_miss_is_refused(change):
    estimator = rlloss.ClippedDoubleQ(deterministic_actor(), critics(), action_spec=WIDE).to("cuda")
    captured(targets(estimator), make_batch().to("cuda:0"))
    CHANGES[change](copy.deepcopy(estimator))
    with pytest.raises(RuntimeError, match=change):
        CHANGES[change](estimator)
    assert (estimator.lmbda, estimator.target_noise, estimator.subset) == (0, 0, None)


@pytest.mark.parametrize("rate", [float, lambda x: torch.tensor(x, device="cuda")], ids=["number", "tensor"])
def test_a_captured_laprop_follows_its_rate_and_refuses_other_changes(rate):
    loss, batch = rlloss.ValueLoss(value_net()).to("cuda"), make_batch().to("cuda:0")
    optimizer = LaProp(loss.trained_parameters(), rate(0.1), warmup=0)
    graph = captured(stepping(loss, optimizer), batch)
    assert graph(batch)["loss_value"] != graph(batch)["loss_value"]
    optimizer.param_groups[0]["lr"] = 0.0
    assert graph(batch)["loss_value"] == graph(batch)["loss_value"]
    with pytest.raises(RuntimeError, match="new eps"):
        optimizer.param_groups[0].update(eps=1.0)


def test_a_captured_intrinsic_reward_carries_its_running_return():
    def rewards(wrap):
        torch.manual_seed(0)
        intrinsic = rlloss.IntrinsicReward(rlloss.RNDLoss(network(4), network(4)))
        call = wrap(lambda batch: intrinsic(batch)["next"].select("intrinsic_reward"))
        return [call(make_batch().to("cuda:0"))["intrinsic_reward"].cpu() for _ in range(5)]

    assert_close(rewards(CudaGraphModule), rewards(lambda call: call))


def test_a_call_frees_its_graph_without_the_garbage_collector():
    seen = []

    class Term(rlloss.QPolicyLoss):
        def terms(self, ctx):
            seen.append(weakref.ref(ctx.once(lambda: ctx.sample(self.actor)[0])))
            return super().terms(ctx)

    loss, batch = Term(gaussian_actor(), critics()).to("cuda"), make_batch().to("cuda:0")
    gc.disable()
    try:
        rlloss.total(loss(batch)).backward()
        seen.append(weakref.ref(loss.context(batch).sample(loss.actor)[0]))
        assert [action() for action in seen] == [None, None]
    finally:
        gc.enable()


class Scaled(rlloss.ValueLoss):
    """It reads scalars and bounds on the CPU, which eager CUDA code accepts."""

    def __init__(self):
        super().__init__(value_net())
        self.beta, self.bounds = torch.tensor(1.0), torch.ones(1)

    def terms(self, ctx):
        error = super().terms(ctx)["loss_value"]
        return {"loss_value": error * self.beta.exp() * torch.tensor(0.5) * self.bounds.to(error.device)}


def captured_update(loss, cudagraphs=True):
    optimizer = torch.optim.SGD(loss.to("cuda").parameters(), 0.01)
    return rlloss.Update(loss, optimizer, cudagraphs=cudagraphs), make_batch().to("cuda:0")


def test_a_captured_update_follows_tensors_on_the_cpu(replays):
    def train(cudagraphs):
        update, batch = captured_update(loss := Scaled(), cudagraphs)
        losses = []
        for step in range(4):
            loss.beta.fill_(-step), loss.bounds.add_(1)
            losses.append(update(batch.clone())["loss_value"].cpu())
        return losses, [p.grad.cpu() for p in loss.parameters()]

    assert_close(seeded(train, True), seeded(train, False))
    assert len(replays) == 3


def test_a_captured_update_refuses_to_change_a_tensor_on_the_cpu():
    class Counting(Scaled):
        def terms(self, ctx):
            self.beta.mul_(0.9)
            return super().terms(ctx)

    update, batch = captured_update(Counting())
    with pytest.raises(rlloss.TraceError, match="on the CPU"):
        update(batch)


def test_a_capture_is_on_the_batchs_device_and_lets_no_garbage_be_collected(simulated, monkeypatch):
    if not simulated:
        pytest.skip("it needs the stand-in's second device and its note of collections")
    update, batch = captured_update(rlloss.ValueLoss(value_net()))
    monkeypatch.setattr(simulation.state, "current_device", 1)
    threshold = gc.get_threshold()
    gc.set_threshold(10, 10**6)
    try:
        update(batch)
    finally:
        gc.set_threshold(*threshold)
    assert not update._traced.traced.graphs[0].captured.graph.has_collected
    assert gc.isenabled() and torch.cuda.current_device() == 1


def test_the_run_before_a_capture_exchanges_nothing_with_other_ranks(monkeypatch):
    exchanges = []

    def exchange(x, op):
        exchanges.append(torch.cuda.is_current_stream_capturing())
        return x.clone()

    monkeypatch.setattr(ranks, "_reduce", exchange)
    monkeypatch.setattr(ranks._thread, "group", object())
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    update, batch = captured_update(rlloss.ValueLoss(value_net()))
    update(batch)
    # A rank that replays its graph in this call makes as many exchanges as this one's eager call did.
    assert exchanges.count(False) == exchanges.count(True) > 0
    rlloss.check_faults()


def test_without_a_compiler_for_triton_the_scan_is_plain_pytorch(monkeypatch):
    monkeypatch.setattr(scan, "_triton_works", True)
    monkeypatch.setattr(
        "rlloss.functional.kernels.cuda.scan", Mock(side_effect=RuntimeError("Failed to find C compiler."))
    )
    x = torch.ones(1, 3, 1).to("cuda")
    with pytest.warns(UserWarning, match="Failed to find C compiler") as caught:
        results = [scan._cuda_scan(x, x / 2, False).flatten().tolist() for _ in range(2)]
    assert results == [[1.75, 1.5, 1]] * 2 and len(caught) == 1
