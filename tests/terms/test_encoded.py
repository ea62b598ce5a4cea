"""A shared encoder gives what the loss gives on features computed by hand."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import MultiStep

import rlloss
from rlloss.modules import RandomShift
from tests.contract.cases.control import FEATURES, FromBytes, encoder, sac_on_features, with_pixels
from tests.support import gradients, make_batch, mlp, seeded


def by_hand(batch, network):
    batch = batch.clone()
    return network(batch).set("next", network(batch["next"]))


@pytest.mark.parametrize("trained_by", [["sac.qvalue"], ["sac.actor", "cloning"], ["sac"], []], ids=str)
def test_only_the_named_parts_train_the_encoder(trained_by):
    sac, network, batch = sac_on_features(), encoder(), make_batch()
    loss = rlloss.Compose({"sac": sac, "cloning": rlloss.BehaviorCloningLoss(sac["actor"].actor)}, weights={"sac": 0.5})
    sac.weights["actor"] = 3.0
    encoded = rlloss.Encoded(loss, network, trained_by)

    found, expected = seeded(encoded, batch), seeded(loss, plain := by_hand(batch, network))

    assert_close(found.to_dict(), expected.to_dict())
    assert_close(batch["td_error"], plain["td_error"])
    for name in loss.out_keys:
        trains = any(name.startswith(f"loss_{path.replace('.', '_')}") for path in trained_by)
        theirs = [x * trains for x in gradients(expected[name], network.parameters())]
        assert_close(gradients(found[name], network.parameters()), theirs)
        assert (network in encoded.trains()[name]) == trains
    # The temperature draws an action of its own if the actor's part alone trains the encoder.
    networks = [*sac["actor"].actor.parameters(), *sac["qvalue"].critics.parameters()]
    assert_close(*(gradients(rlloss.total(out), networks) for out in (found, expected)))


def test_the_encoder_runs_once_on_the_rows_and_once_on_their_successors_if_a_part_reads_those():
    sac, network, calls = sac_on_features(), encoder(), []
    network.module.register_forward_hook(lambda *_: calls.append(1))
    rlloss.Encoded(sac, network)(make_batch())
    assert len(calls) == 2
    rlloss.Encoded(rlloss.Compose({"actor": sac["actor"]}), network, ["actor"])(make_batch().exclude("next"))
    assert len(calls) == 3


def test_a_part_can_rest():
    loss, batch = rlloss.Encoded(sac_on_features(), encoder()), make_batch()
    update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters()), every={"actor": 2})
    assert ["loss_actor" in update(batch) for _ in range(3)] == [True, False, True]


def test_a_shift_is_a_crop_of_the_padded_image_and_each_is_as_likely():
    image = torch.arange(2 * 4 * 5, dtype=torch.uint8).view(2, 4, 5)
    padded = nn.functional.pad(image.float(), (1, 1, 1, 1), mode="replicate").byte()
    crops = torch.stack([padded[:, y : y + 4, x : x + 5] for y in range(3) for x in range(3)])
    batch = TensorDict(pixels=image.expand(900, -1, -1, -1), batch_size=[900])

    matches = (seeded(RandomShift(1), batch.clone())["pixels"][:, None] == crops).flatten(2).all(-1)

    assert (matches.sum(1) == 1).all()
    assert ((matches.sum(0) - 100).abs() < 40).all()  # Four standard deviations.
    assert torch.equal(RandomShift(1).eval()(batch.clone())["pixels"], batch["pixels"])
    with pytest.raises(ValueError, match="channels first"):
        RandomShift(4)(TensorDict(pixels=torch.zeros(2, 64, 64, 3), batch_size=[2]))


def shifted(loss):
    return rlloss.Encoded(loss, TensorDictModule(FromBytes(), ["pixels"], ["features"]), augment=RandomShift(1))


def test_a_row_and_its_successor_are_shifted_apart():
    loss, batch, seen = shifted(sac_on_features()), with_pixels(make_batch()), []
    batch["next", "pixels"] = batch["pixels"]
    loss.encoder.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss(batch)
    assert not torch.equal(*seen)
    assert torch.equal(batch["next", "pixels"], batch["pixels"])


def blind_qvalue(**options):
    """Its next value is 1 whatever the features, so the target does not depend on the shifts."""
    sac = sac_on_features()
    for member in sac["qvalue"].critics.members:
        member.module[-1].weight.data.zero_(), member.module[-1].bias.data.fill_(1.0)
    estimator = rlloss.ClippedDoubleQ(sac["actor"].actor, sac["qvalue"].critics, gamma=0.5, **options)
    return shifted(rlloss.Compose({"qvalue": rlloss.QValueLoss(sac["qvalue"].critics, estimator)}))


def three_steps():
    batch = with_pixels(make_batch(3))
    for flag in ("done", "terminated"):
        batch["next", flag] = torch.tensor([[False], [False], [True]])
    batch["next", "pixels"][:2] = batch["pixels"][1:]
    return batch.set(("next", "reward"), torch.ones(3, 1)).exclude(("next", "truncated"), ("next", "state_value"))


def test_shifts_hide_neither_the_rows_order_nor_the_end_of_an_n_step_row():
    returns = torch.tensor([1.75, 1.5, 1.0])
    assert_close(blind_qvalue(lmbda=1.0)(three_steps())["qvalue/target"], returns.mean())
    assert_close(blind_qvalue()(MultiStep(0.5, 3)(three_steps()))["qvalue/target"], returns.mean())


class NextFeatures(rlloss.Loss):
    reads_final_observation = True

    def __init__(self):
        super().__init__()
        self.model = mlp(FEATURES, FEATURES)

    def reads(self):
        return ["features", ("next", "features")]

    def terms(self, ctx):
        after = ctx.following(["features"])
        return {"loss_model": rlloss.Masked((self.model(ctx["features"]) - after["features"]).square(), after.mask)}

    def trains(self):
        return {"loss_model": [self.model]}


def test_a_model_learns_from_the_final_observations_that_are_there():
    loss, network, batch = rlloss.Compose({"model": NextFeatures()}), encoder(), make_batch()
    plain = by_hand(batch, network)
    plain["next", "features"] = plain["next", "features"].index_put(
        (torch.tensor(0), torch.tensor(1)), torch.tensor(math.nan)
    )
    batch["next", "observation"][0, 1] = math.nan

    found, expected = rlloss.Encoded(loss, network, ["model"])(batch)["loss_model"], loss(plain)["loss_model"]

    assert_close(found, expected)
    assert_close(gradients(found, network.parameters()), gradients(expected, network.parameters()))


def test_set_ups_that_would_train_nothing_are_refused():
    sac = sac_on_features()
    with pytest.raises(ValueError, match=r"'qvalu'.*qvalue"):
        rlloss.Encoded(sac, encoder(), ["qvalu"])
    with pytest.raises(ValueError, match="no part reads"):
        rlloss.Encoded(sac, TensorDictModule(nn.Identity(), ["observation"], ["other"]))
    with pytest.raises(ValueError, match="Give augment those in_keys"):
        rlloss.Encoded(sac, encoder(), augment=RandomShift())
    with pytest.raises(TypeError, match="part of one"):
        rlloss.Encoded(sac["qvalue"], encoder())
