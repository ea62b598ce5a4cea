import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Categorical, LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, InitTracker, StepCounter, TransformedEnv, set_exploration_type

import rlloss
from rlloss.algorithms.dreamer.observations import ObservationScales
from rlloss.functional import symexp, symlog
from rlloss.modules import DreamerActor, RunningMoments
from tests import dreamer_support as tiny
from tests.dreamer_support import BELIEF, LATENT, WIDTH, transitions, two_episodes, world_model
from tests.support import ACT, OBS, seeded


def observed(posterior):
    return symexp(posterior.observations["observation"][..., 0]).round()[posterior.layout.mask].tolist()


def test_each_step_pairs_an_observation_with_the_action_and_reward_that_led_to_it():
    posterior = world_model(max_starts=2).observe(two_episodes())

    assert observed(posterior) == [1, 2, 3, 11, 12, 13]  # Both final observations are there.
    assert posterior.layout.first.tolist() == [1, 0, 0, 1, 0, 0]
    assert_close(posterior.action[:, 0], torch.tensor([0, 0.02, 0.03, 0, 0.12, 0.13]))  # Zeros, not ones.
    assert_close(posterior.reward[:, 0], torch.tensor([0, 0.2, 0.3, 0, 1.2, 1.3]))
    assert posterior.terminated.tolist() == [0, 0, 1, 0, 0, 0]  # The time limit is no termination.


@pytest.mark.parametrize("version", ["2023", "2025"])
def test_the_posterior_follows_the_recursion_and_restarts_with_each_episode(version):
    model = world_model(version=version, max_starts=2)
    posterior, rssm = model.observe(two_episodes()), model.rssm

    for step, n in enumerate([1, 2, 3, 11, 12, 13]):
        before = posterior.latent[step - 1]
        h = rssm.first_belief() if n % 10 == 1 else rssm(before[:BELIEF], before[BELIEF:], torch.full((ACT,), n / 100))
        assert_close(posterior.latent[step, :BELIEF], h)
        assert_close(posterior.probs[step], rssm.posterior(h, model.encoder.module(symlog(torch.full((OBS,), n / 1)))))


def test_each_window_resets_at_its_own_place_and_no_gradient_crosses():
    batch = transitions(2, 3)
    for key in ("terminated", "done"):
        batch["next", key] = torch.tensor([[True, False, False], [False, False, False]])
    batch["next", "observation"] = batch["observation"].roll(-1, 1)
    start = batch["observation"].requires_grad_()

    last = world_model().observe(batch).probs[:, 3, 0, 0]

    reaches = torch.autograd.grad(last.sum(), start)[0][:, 0].any(-1)
    assert reaches.tolist() == [False, True]


def test_the_callers_batch_gets_no_first_flag():
    batch = transitions().set("is_init", torch.zeros(2, 5, 1, dtype=torch.bool))
    before = batch.clone()
    assert world_model().observe(batch).layout.first[:, 0].all()
    assert_close(batch.to_dict(), before.to_dict())


def test_steps_that_do_not_fit_get_room_or_are_refused():
    model = world_model(max_starts=1)
    assert observed(model.observe(two_episodes())) == [1, 2, 3, 11, 12, 13]
    loss = rlloss.RewardLoss(model)
    update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters()), compile="replay")
    update(two_episodes())
    with pytest.raises(rlloss.BatchError, match="max_starts=1"):
        update(two_episodes())


def test_a_masked_row_gives_no_step_and_restarts_the_sequence():
    batch = two_episodes().set(("collector", "mask"), torch.tensor([True, False, True, True]))
    assert observed(world_model().observe(batch)) == [1, 2, 11, 12, 13]


def test_a_first_reward_counts_only_at_the_true_start_of_an_episode():
    model, batch = world_model(max_starts=2), two_episodes()
    assert model.observe(batch).reward_known.tolist() == [0, 1, 1, 0, 1, 1]
    batch["step_count"] = torch.tensor([7, 8, 0, 1])
    assert model.observe(batch).reward_known.tolist() == [0, 1, 1, 1, 1, 1]


def test_an_ending_without_a_final_observation_still_teaches_its_reward():
    model, batch = world_model(max_starts=2), two_episodes().clone()
    batch["next", "observation"][1] = torch.nan
    posterior = model.observe(batch)
    assert posterior.seen.tolist() == [1, 1, 0, 1, 1, 1]
    assert posterior.terminated[2] and posterior.reward_known[2] and posterior.latent.isfinite().all()


def test_index_and_one_hot_actions_give_the_same_posterior():
    model, batch = world_model(Categorical(3)), transitions(discrete=True)
    expected = seeded(model.observe, batch).latent
    for action in (batch["action"].unsqueeze(-1), nn.functional.one_hot(batch["action"], 3).bool()):
        assert_close(seeded(model.observe, batch.clone().set("action", action)).latent, expected)


def test_images_and_vectors_are_read_together_each_on_its_own_scale():
    pixels, speed = ("camera", "pixels"), "speed"
    batch = transitions(2, 2)
    for prefix in ((), ("next",)):
        batch[(*prefix, *pixels)] = torch.full((2, 2, 1, 2, 2), 51, dtype=torch.uint8)
        batch[(*prefix, speed)] = torch.full((2, 2), torch.e**3 - 1)
    image_head, speed_head = nn.Linear(LATENT, 4), nn.Linear(LATENT, 1)
    for parameter in (*image_head.parameters(), *speed_head.parameters()):
        nn.init.zeros_(parameter)
    encoder = TensorDictSequential(
        TensorDictModule(nn.Flatten(-3), [pixels], [("embedding", "image")]),
        TensorDictModule(nn.Linear(1, 2), [speed], [("embedding", "speed")]),
    )
    decoder = TensorDictSequential(
        TensorDictModule(nn.Sequential(image_head, nn.Unflatten(-1, (1, 2, 2))), ["latent"], [pixels]),
        TensorDictModule(speed_head, ["latent"], [speed]),
    )
    loss = rlloss.ReconstructionLoss(rlloss.WorldModel(encoder, tiny.rssm(), decoder, tiny.two_hot_head()))

    metrics = loss.diagnostics(batch)

    assert metrics["error_camera_pixels"].item() == pytest.approx(4 * 0.2**2)
    assert metrics["loss_reconstruction"].item() == pytest.approx(4 * 0.2**2 + 3**2)


def test_a_normalizer_standardises_before_symlog_and_predictions_come_back_in_real_units():
    moments, batch = RunningMoments(OBS), two_episodes()
    moments.mean.fill_(7.0), moments.var.fill_(4.0)
    model, real = world_model(max_starts=2, normalizers={"observation": moments}), torch.tensor([1.0, 2, 3, 11, 12, 13])

    assert_close(model.observe(batch).observations["observation"][:, 0], symlog((real - 7) / 2))
    assert_close(model.predict(batch, context=1)["real", "observation"][:, 0], real)
    assert any(module is moments for module in model.policy(tiny.networks()[1]).modules())
    with pytest.raises(ValueError, match="normalizers for"):
        world_model(normalizers={"pixels": moments})


def test_a_normalizer_moves_the_mean_image_to_mid_grey_and_back():
    moments, images = RunningMoments((1, 1, 2)), torch.tensor([[[[255, 0]]], [[[255, 102]]]], dtype=torch.uint8)
    moments.update(images)
    scales = ObservationScales({"pixels": moments})
    scaled = scales("pixels", images, 1, torch.float32)
    assert_close(scaled.flatten(), torch.tensor([0.5, 0.3, 0.5, 0.7]), atol=1e-4, rtol=0)
    assert_close(scales.invert("pixels", scaled, images, 1), images / 255)


def test_a_window_resumes_from_a_stored_belief_which_can_be_refreshed():
    model, batch = world_model(max_starts=2, keys={"belief": "belief"}), two_episodes()
    stored = batch["belief"] = torch.randn(4, BELIEF) * torch.tensor([[1.0], [1.0], [0.0], [1.0]])

    belief = seeded(model.observe, batch).belief

    assert_close(belief[0], stored[0])
    assert_close(belief[3], model.rssm.first_belief())
    assert_close(seeded(model.beliefs, batch), torch.stack([stored[0], belief[1], stored[2], belief[4]]))


def test_a_prediction_is_blind_to_observations_after_its_context():
    model, batch = world_model(max_starts=1), two_episodes()[2:].clone()
    before = seeded(lambda: model.predict(batch, context=2))
    batch["next", "observation"][1] = -40.0
    after = seeded(lambda: model.predict(batch, context=2))

    assert_close(after["real", "observation"][:, 0], torch.tensor([11.0, 12.0, -40.0]))
    assert after["sees"].tolist() == [True, True, False]
    assert_close(after["imagined", "observation"], before["imagined", "observation"])
    assert_close(after["imagined", "observation"][:2], after["reconstructed", "observation"][:2])


def short_episodes(name, primer):
    env = TransformedEnv(GymEnv(name), InitTracker()).append_transform(StepCounter(max_steps=3))
    size, actions = env.observation_spec["observation"].shape[0], env.action_spec
    model = rlloss.WorldModel(
        TensorDictModule(tiny.mlp(size, WIDTH), ["observation"], ["embedding"]),
        tiny.rssm(actions),
        TensorDictModule(tiny.mlp(LATENT, size), ["latent"], ["observation"]),
        tiny.two_hot_head(),
        max_starts=4,
    )
    model.rssm.posterior_head[-1].weight.data *= 1e4  # With no mixing either, the posterior's samples are certain.
    model.rssm.unimix = 0.0
    policy = model.policy(DreamerActor(tiny.mlp(LATENT, 2), actions))
    if primer:
        env.append_transform(policy.make_tensordict_primer())
    env.set_seed(0)
    collector = Collector(env, policy, frames_per_batch=4, total_frames=12, auto_register_policy_transforms=not primer)
    batch = torch.cat([rollout.clone() for rollout in collector])
    collector.shutdown()
    return model, batch, actions


@pytest.mark.parametrize(("name", "primer"), [("Pendulum-v1", True), ("CartPole-v1", False)])
def test_the_policy_in_a_stock_collector_carries_the_belief_that_training_computes(name, primer):
    model, batch, actions = short_episodes(name, primer)

    posterior = model.observe(batch)

    assert actions.is_in(batch["action"])
    assert posterior.layout.first.sum() == 4 and posterior.layout.mask.all()
    assert_close(batch["next", "belief"], posterior.belief[~posterior.layout.first])
    assert (batch["belief"].any(-1) == ~batch["is_init"].squeeze(-1)).all()


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("padded", [False, True], ids=["flat", "padded"])
def test_slices_of_episodes_shorter_than_the_window_are_learned_whole(padded):
    model, batch, _ = short_episodes("Pendulum-v1", primer=True)
    sampler = SliceSampler(num_slices=2, strict_length=False, output_layout="batch_time" if padded else "flat")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler, batch_size=10)
    buffer.extend(batch)
    sample = buffer.sample()

    posterior = model.observe(sample)

    assert posterior.layout.first[posterior.layout.mask].tolist() == [1, 0, 0, 0] * 2
    assert not posterior.terminated.any() and not posterior.layout.dropped.any()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("action", torch.zeros(2, 5, 3), r"'action' has shape \[2, 5, 3\]"),
        (("next", "observation"), torch.zeros(2, 5, 1), "the shape of 'observation'"),
        (("next", "reward"), torch.zeros(2, 5, 2), "reward"),
        ("steps_to_next_obs", torch.ones(2, 5), "MultiStep"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_by_name(key, value, message):
    with pytest.raises(ValueError, match=message):
        world_model().observe(transitions().set(key, value))


def test_a_decoder_of_something_unobserved_and_a_policy_without_resets_are_refused():
    model, actor, _ = tiny.networks()
    with pytest.raises(ValueError, match="The decoder writes"):
        rlloss.WorldModel(model.encoder, model.rssm, model.continuation, model.reward)
    with pytest.raises(KeyError, match="InitTracker"):
        model.policy(actor)(transitions())


@pytest.mark.parametrize("max_starts", [1, 2, 4])
def test_beliefs_across_several_ends_are_each_episodes_own_or_stay_as_stored(max_starts):
    model, batch = (
        world_model(max_starts=max_starts, keys={"belief": "belief", "fresh_belief": "fresh"}),
        transitions(1, 9),
    )
    step = torch.arange(9).reshape(1, 9, 1)
    batch["next"].update({"done": step % 2 == 1, "terminated": step % 2 == 1, "truncated": step < 0})
    batch["next", "observation"] = batch["observation"].roll(-1, 1)
    batch["belief"] = torch.where(step % 2 == 0, 0.0, 7.0).expand(1, 9, model.rssm.belief_size).clone()

    found = seeded(model.beliefs, batch)
    seeded(rlloss.RewardLoss(model), batch)

    assert (found != batch["belief"]).any(-1)[0].nonzero().flatten().tolist() == [1, 3, 5, 7]
    assert_close(batch["fresh"], found)


@pytest.mark.parametrize("kind", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
def test_the_policy_draws_from_the_actor_among_the_allowed_actions(kind):
    spec = Categorical(3)
    model = world_model(spec)
    layer = nn.Linear(model.rssm.latent_size, 3)
    nn.init.zeros_(layer.weight)
    layer.bias.data = torch.tensor([0.1, 0.6, 0.3]).log()
    state = transitions(4000, 1)[:, 0].select("observation").set("is_init", torch.ones(4000, 1, dtype=torch.bool))
    state["action_mask"] = torch.tensor([True, False, True]).expand(4000, 3)
    with set_exploration_type(kind):
        action = model.policy(DreamerActor(layer, spec, unimix=0.0))(state)["action"]
    expected = [0.25, 0, 0.75] if kind == ExplorationType.RANDOM else [0, 0, 1]
    assert (action.bincount(minlength=3) / 4000).tolist() == pytest.approx(expected, abs=0.03)
    assert not (action == 1).any()
