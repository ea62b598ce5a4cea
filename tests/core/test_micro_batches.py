import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives import ClipPPOLoss, SACLoss

import rlloss
from rlloss.modules import RunningMoments
from tests.splitting import one_update
from tests.support import ACT, critic, critics, gaussian_actor, make_batch, value_net

SAME = {"rtol": 1e-4, "atol": 1e-5}


class Own(rlloss.Loss):
    """``write(self, ctx, y)`` gives its terms from a network's output."""

    def __init__(self, write):
        super().__init__()
        self.net, self.write = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), write
        self.moments = RunningMoments()
        self.register_buffer("seen", torch.zeros(()))

    def terms(self, ctx):
        return self.write(self, ctx, self.net(ctx["observation"])[..., 0])

    def trains(self):
        return {"loss_a": [self.net]}


def rows():
    generator = torch.Generator().manual_seed(0)
    batch = TensorDict(observation=torch.randn(11, 3, generator=generator), batch_size=[11])
    batch["collector", "mask"] = torch.tensor([1, 1, 1, 1, 0, 0, 0, 0, 1, 0, 1]).bool()  # One piece has no row.
    return batch.set("priority_weight", torch.rand(11, generator=generator))


def updater(loss, **options):
    return rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), **{"micro_batches": 3} | options)


def with_moments(loss, ctx, y):
    loss.moments.update(y.detach(), ctx.mask)
    loss.seen += 1
    return {"loss_a": loss.moments(y).square()}


def gradient_penalty(loss, ctx, y):
    x = ctx["observation"].clone().requires_grad_()
    return {"loss_a": torch.autograd.grad(loss.net(x).sum(), x, create_graph=True)[0].square().sum(-1)}


SPLITTABLE = {
    "rows": lambda _, ctx, y: {"loss_a": y.square(), "td_error": y, "size": y.abs(), "one": torch.ones(())},
    "own mask": lambda _, ctx, y: {"loss_a": rlloss.Masked(y.square(), ctx["observation"][:, 0] > 0)},
    "two masks": lambda _, ctx, y: {"loss_a": y.square(), "loss_b": rlloss.Masked(y, ctx["observation"][:, 0] > 0)},
    "mask of tokens": lambda _, ctx, y: {
        "loss_a": rlloss.Masked(y[:, None] * ctx["observation"], ctx["observation"] > 0)
    },
    "function of a mean": lambda _, ctx, y: {"loss_a": (ctx.mean(y) - 1).square()},
    "chain of means": lambda _, ctx, y: {"loss_a": y * rlloss.functional.standardize(y.detach() ** 3, ctx.mask)},
    "mean as a number": lambda _, ctx, y: {"loss_a": y * ctx.mean(y.detach() * ctx.max(y).item()).item()},
    "weights alone": lambda loss, ctx, y: {"loss_a": y.square(), "loss_decay": loss.net[0].weight.square().sum()},
    "gradient penalty": gradient_penalty,
    "statistics": with_moments,
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", SPLITTABLE)
def test_a_users_term_gets_the_gradient_of_one_backward_pass_on_the_whole_batch(kind, reduction):
    loss, batch = Own(SPLITTABLE[kind]), rows()
    loss.reduction = "mean" if kind in ("function of a mean", "weights alone") else reduction
    whole, same = copy.deepcopy(loss), rows()
    rlloss.total(expected := whole(same)).backward()

    found = updater(loss)(batch)

    assert_close(found.to_dict(), expected.detach().to_dict(), **SAME)
    assert_close([p.grad for p in loss.parameters()], [p.grad for p in whole.parameters()], **SAME)
    assert_close((batch.to_dict(), list(loss.buffers())), (same.to_dict(), list(whole.buffers())), **SAME)


def counting(loss, ctx, y):
    loss.seen += y.detach().sum()
    return {"loss_a": y}


REFUSED = {
    "contrast": (lambda _, ctx, y: {"loss_a": (y[:, None] * y[None]).logsumexp(1)}, "depends on the other rows"),
    "own standardisation": (lambda _, ctx, y: {"loss_a": y * (y - y.mean()).detach()}, "depends on the other rows"),
    "own mean": (lambda _, ctx, y: {"loss_a": y.square().mean()}, "over only the rows at hand"),
    "shuffled pairs": (lambda _, ctx, y: {"loss_a": y * y[torch.randperm(len(y))]}, "depends on the other rows"),
    "tiny": (lambda _, ctx, y: {"loss_a": 1e-9 * (y - y.mean()).square()}, "depends on the other rows"),
    "behind noise": (lambda _, ctx, y: {"loss_a": y.softmax(0) + nn.RReLU()(y)}, "depends on the other rows"),
    "by the rows' number": (lambda _, ctx, y: {"loss_a": y / len(y)}, "depends on the other rows"),
    "gradient through a mean": (lambda _, ctx, y: {"loss_a": (y - ctx.mean(y)).abs()}, "Detach that mean"),
    "own statistic": (counting, "moves a buffer"),
}


@pytest.mark.parametrize("compile", [False, "replay"])
@pytest.mark.parametrize("kind", REFUSED)
def test_rows_that_affect_each_other_are_refused_before_anything_changes(kind, compile):
    write, cause = REFUSED[kind]
    loss = Own(write)
    update, before = updater(loss, compile=compile), copy.deepcopy(loss.state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match=f"cannot be split.*{cause}"):
            update(rows())
    assert_close(loss.state_dict(), before, rtol=0, atol=0)


def test_an_effect_between_rows_is_found_in_half_precision_and_after_a_batch_without_rows():
    update = updater(Own(REFUSED["own standardisation"][0]), autocast=torch.bfloat16)
    batch = TensorDict(observation=torch.randn(2048, 3), batch_size=[2048])
    for _ in range(3):
        update(batch.clone().set(("collector", "mask"), torch.zeros(2048, dtype=torch.bool)))
    with pytest.raises(ValueError, match="depends on the other rows"):
        update(batch)


def test_a_metric_of_the_rows_at_hand_does_not_pass_for_the_whole_batchs():
    out = updater(Own(lambda _, ctx, y: {"loss_a": y, "own": y.max(), "largest": ctx.max(y)}))(rows())
    assert set(out.keys()) == {"loss_a", "own/mean_of_pieces", "largest"}


def test_batch_norm_is_refused_only_in_training_mode():
    loss = Own(SPLITTABLE["rows"])
    loss.net.insert(1, nn.BatchNorm1d(4))
    update = updater(loss.eval())
    assert update(rows())["loss_a"] > 0
    loss.train()
    with pytest.raises(ValueError, match="BatchNorm1d takes its statistics from all rows"):
        update(rows())


def test_more_pieces_than_rows_are_refused():
    with pytest.raises(ValueError, match=r"is 12.*\[11\]"):
        updater(Own(SPLITTABLE["rows"]), micro_batches=12)(rows())


@pytest.mark.parametrize("time_first", [False, True])
def test_a_recursion_is_never_cut_by_the_split(time_first):
    value = value_net()
    batch = make_batch(2, 6).transpose(0, 1).refine_names("time", None) if time_first else make_batch(12)
    with pytest.raises(ValueError, match=r"first dimension, which is time.*\[sequences, time\]"):
        updater(rlloss.ValueLoss(value, rlloss.LambdaReturn(value)))(batch)


def test_an_n_step_row_finds_its_termination_in_the_next_piece():
    def update(pieces):
        torch.manual_seed(0)
        batch = make_batch(1, 14)
        ends = torch.arange(14).reshape(1, 14, 1) == 4
        batch["next"].update({"done": ends, "terminated": ends, "truncated": ends & False})
        batch = MultiStepTransform(3, 0.99).inv(batch).reshape(-1)
        assert batch["steps_to_next_obs"][3] == 2 and not batch["next", "terminated"][3]
        return one_update(rlloss.ValueLoss(value := value_net(), rlloss.OneStepBootstrap(value)), batch, pieces)

    assert_close(update(3), update(1), **SAME)


def test_a_flat_batch_of_marked_trajectories_is_split_for_a_one_step_target():
    def update(pieces):
        torch.manual_seed(0)
        batch = make_batch(12).set(("collector", "traj_ids"), torch.arange(12) // 6)
        return one_update(rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-ACT), batch, pieces)

    assert_close(update(4), update(1), **SAME)


@pytest.mark.parametrize("kind", ["weighs rows", "ignores weights"])
def test_torchrls_loss_is_split_with_its_own_mask_and_weights(kind):
    def update(pieces):
        torch.manual_seed(0)
        actor, value = gaussian_actor(), value_net()
        part = SACLoss(actor, critic(), target_entropy=-1.0) if kind == "weighs rows" else ClipPPOLoss(actor, value)
        batch = rlloss.GAE(value)(make_batch(12, actor=actor)).set("priority_weight", torch.rand(12))
        return one_update(
            rlloss.Compose({"x": part}), batch.set(("collector", "mask"), torch.arange(12) % 5 < 2), pieces
        )

    assert_close(update(3)[1:], update(1)[1:], **SAME)


def test_torchrls_own_standardisation_is_refused():
    actor, value = gaussian_actor(), value_net()
    loss = rlloss.Compose({"ppo": ClipPPOLoss(actor, value, normalize_advantage=True)})
    with pytest.raises(ValueError, match="normalize_advantage sees only"):
        updater(loss)(rlloss.GAE(value)(make_batch(12, actor=actor)))


@pytest.mark.parametrize("kind", ["rows", "chain of means"])
def test_an_encoder_applied_before_adds_the_whole_gradient_to_its_own(kind):
    def gradients(pieces):
        torch.manual_seed(0)
        encoder, batch = nn.Linear(3, 3), rows()
        encoder.weight.grad = torch.ones(3, 3)
        updater(Own(SPLITTABLE[kind]), micro_batches=pieces)(
            batch.set("observation", encoder(batch["observation"]).tanh())
        )
        return encoder.weight.grad, encoder.bias.grad

    assert_close(gradients(3), gradients(1), **SAME)


@pytest.mark.parametrize("compile", [False, "replay"])
def test_every_pass_sees_the_same_draws(compile):
    def write(loss, ctx, y):
        noise = torch.randn_like(y)
        return {"loss_a": y, "centred": noise - ctx.mean(noise)}

    update = updater(Own(write), compile=compile)
    assert all(update(rows())["centred"].abs() < 1e-6 for _ in range(3))


def test_checkpointed_dropout_is_recomputed_with_its_own_mask():
    def gradients(wrap):
        def write(loss, ctx, y):
            y = wrap(lambda x: nn.functional.dropout(loss.net(x), 0.5).square(), ctx["observation"])
            return {"loss_a": ctx.mean(y)}

        torch.manual_seed(0)
        updater(loss := Own(write))(rows())
        return [p.grad for p in loss.parameters()]

    assert_close(gradients(lambda f, x: checkpoint(f, x, use_reentrant=False)), gradients(lambda f, x: f(x)))


def test_ppo_runs_each_row_through_its_actor_once():
    actor, value, sizes = gaussian_actor(), value_net(), []
    batch = rlloss.GAE(value)(make_batch(12, actor=actor))
    update = updater(rlloss.PPOLoss(actor, value))
    update.many([batch, batch])
    layer = next(x for x in actor.modules() if isinstance(x, nn.Linear))
    layer.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    update(batch)
    assert sizes == [4, 4, 4]


def test_a_refusal_names_the_row_of_the_whole_batch():
    batch = rows()
    batch["observation"][10] = torch.nan
    with pytest.raises(rlloss.BatchError, match=r"row \[10\]"):
        updater(Own(SPLITTABLE["rows"]))(batch)
