"""``describe``, ``gradient_report``, signatures and nearest names."""

import copy
import inspect
import itertools

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import SACLoss

import rlloss
from rlloss.plots import plot_gradients
from tests.cases import one_case_each, one_quick_per_family
from tests.contract.registry import build
from tests.faults import learner
from tests.support import critic, critics, gaussian_actor, make_batch, seeded, value_net


class Pull(rlloss.Loss):
    """Its gradient on the weight is the batch's mean ``x``."""

    def __init__(self, network, detach=False):
        super().__init__()
        self.network, self.detach = network, detach

    def terms(self, ctx):
        y = self.network(ctx["x"])
        return {"loss_pull": y.detach() if self.detach else y}

    def trains(self):
        return {"loss_pull": [self.network]}


def pulls(**weights):
    network = nn.Linear(2, 1, bias=False)
    loss = rlloss.Compose({name: Pull(network, name == "cut") for name in weights}, weights=weights)
    return loss, TensorDict(x=torch.tensor([[3.0, 4.0]]), batch_size=[1])


@pytest.mark.parametrize("case", one_quick_per_family(one_case_each(rlloss.Loss), "report"))
def test_norms_and_cosines_are_those_of_separate_backward_passes(case):
    loss, batch = build(case)
    report, vectors = seeded(rlloss.gradient_report, loss, batch, {"all": loss}), {}
    for name in report.norms:
        twin = build(case)[0]
        seeded(twin, batch.clone())[name].backward()
        vectors[name] = torch.cat([(p * 0 if p.grad is None else p.grad).flatten() for p in twin.parameters()]).detach()
    assert set(report.norms) == set(loss.out_keys)
    for a, b in itertools.product(vectors, repeat=2):
        assert report.norms[a]["all"] == pytest.approx(vectors[a].norm().item(), rel=1e-4)
        assert report.cosines[a, b] == pytest.approx(
            torch.cosine_similarity(vectors[a], vectors[b], 0).item(), abs=1e-4
        )
    assert all(name in loss.describe() for name in loss.out_keys)


def test_the_report_changes_nothing():
    loss, batch = learner()
    rlloss.total(loss(batch.clone())).backward()

    def everything():
        return loss.state_dict(), [p.grad for p in loss.parameters()], batch.to_dict(), torch.get_rng_state()

    before = copy.deepcopy(everything())
    with torch.no_grad():
        report = rlloss.gradient_report(loss, batch)
    assert_close(everything(), before, rtol=0, atol=0)
    assert [name for name, norm in report.norms["loss_sac_actor"].items() if norm] == ["sac.actor.actor"]
    assert rlloss.gradient_report(loss, batch, {"only": loss["own"].network}).findings == []


def test_it_says_in_words_what_is_wrong():
    report = rlloss.gradient_report(*pulls(main=1, cut=1, tiny=0.001, against=-0.5))
    assert report.norms["loss_against"] == {"main.network": 2.5}
    assert [x.split(".")[0].split(",")[0] for x in report.findings] == [
        "loss_cut has no gradient",
        "loss_tiny is 1",
        "loss_main opposes loss_against on main",
        "loss_tiny opposes loss_against on main",
    ]
    assert "1,000 times smaller than loss_main" in str(report)
    assert rlloss.gradient_report(*pulls(main=1, bonus=0.01)).findings == []


def test_torchrls_loss_is_reported_alone_and_as_a_part():
    theirs = SACLoss(gaussian_actor(), critic(), target_entropy=-1.0)
    alone = seeded(rlloss.gradient_report, theirs, batch := make_batch(8))
    loss = rlloss.Compose({"sac": theirs}, weights={"sac": 2})
    norms = seeded(rlloss.gradient_report, loss, batch).norms
    assert norms["loss_sac_alpha"]["sac.log_alpha"] == pytest.approx(2 * alone.norms["loss_alpha"]["log_alpha"])
    assert norms["loss_sac_actor"]["sac.qvalue_network_params"] == 0
    assert "TorchRL's SACLoss" in loss.describe() and "gamma=0.99" in loss.describe()


def test_describe_has_parts_weights_coefficients_estimators_routes_and_keys():
    value = value_net()
    parts = {
        "sac": rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-2.5, gamma=0.9),
        "value": rlloss.ValueLoss(value, rlloss.LambdaReturn(rlloss.Target(value, tau=1, every=7))),
    }
    text = " ".join(rlloss.Compose(parts, weights={"value": 0.25}).describe().split())
    size = sum(p.numel() for p in value.parameters())
    for words in (
        "value ValueLoss 0.25 LambdaReturn(gamma=0.99, lmbda=0.95)",
        "sac.alpha TemperatureLoss 1 target_entropy=-2.5",
        "ClippedDoubleQ(gamma=0.9,",
        f"loss_value value.value ({size})",
        "value.value (tau=1, every=7)",
        "('next', 'reward')",
    ):
        assert words in text


def test_names_stay_text_in_html_and_in_the_picture():
    loss, batch = pulls(**{"<b>$\\x$&": 1.0, "cut": 1.0})
    report = rlloss.gradient_report(loss, batch, {"_<i>$\\y$": loss["cut"].network})
    for page in (loss.describe()._repr_html_(), report._repr_html_()):
        assert "&lt;b&gt;$\\x$&amp;" in page and "<b>" not in page and "<i>" not in page
    figure = plot_gradients(report)
    assert figure._repr_png_() and [bar.get_width() for bar in figure.axes[0].patches] == [5.0]
    assert [text.get_text() for text in figure.axes[0].texts] == ["no gradient"]


def test_each_class_shows_its_own_arguments():
    for kind in (getattr(rlloss, name) for name in rlloss.__all__):
        if inspect.isclass(kind) and issubclass(kind, nn.Module):
            assert list(inspect.signature(kind).parameters) == list(inspect.signature(kind.__init__).parameters)[1:]
    assert inspect.signature(rlloss.SACLoss).parameters["gamma"].default == 0.99


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        (lambda loss: rlloss.PPOLoss(gaussian_actor(), value_net(), clip_eps=0.1), "clip_epsilon"),
        (lambda loss: rlloss.GAE(value_net(), lamda=0.9), "lmbda"),
        (lambda loss: rlloss.Target(value_net(), evry=2), "every"),
        (lambda loss: Pull(None, detatch=True), "detach"),
        (lambda loss: loss["q_value"], "qvalue"),
        (lambda loss: rlloss.Compose({"sac": loss}, weights={"SAC_": 1, "sacc": 2}), None),
        (lambda loss: loss.weights.__setitem__("actr", 2), "actor"),
        (lambda loss: loss.set_keys(rewards="r"), "reward"),
        (lambda loss: setattr(loss, "gama", 0.9), "gamma"),
    ],
)
def test_a_mistyped_name_gets_the_nearest_one(slip, meant):
    with pytest.raises(Exception, match=f"Did you mean .{meant}." if meant else "The parts are"):
        slip(rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-1.0))
