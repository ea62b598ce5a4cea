import dataclasses

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

import rlloss
from rlloss.cli import main
from rlloss.recipes import dreamer_v3, evaluate_run, load_policy
from rlloss.recipes.dreamer_v3 import Config, train
from rlloss.recipes.parts.dreamer.networks import make_networks
from rlloss.training import Callback
from rlloss.training.config import RunError
from rlloss.training.envs.gym_batch import Spaces

pytestmark = pytest.mark.slow

TINY = {"width": 8, "belief_size": 8, "groups": 2, "classes": 2, "bins": 9, "channels": 1, "image_size": 16}
TINY |= {"envs": 2, "steps": 6, "batch_size": 2, "length": 4, "horizon": 2, "warmup_frames": 0, "frames": 24}
TINY |= {"updates_per_frame": 0.25, "eval_episodes": 1, "progress": False, "buffer_size": 32}


def tiny(folder, device, **settings):
    return Config(**{**TINY, "env": "CartPole-v1", "out": folder, "device": str(device), **settings})


def stored(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def log_scales(folder):
    return torch.stack([x for name, x in stored(folder)["shared"]["loss"].items() if name.endswith("log_scale")])


def test_a_run_of_the_current_version_resumes_with_all_its_state(tmp_path, device):
    config = tiny(tmp_path, device, version="2025", optimizer="laprop", carry=True, harmonize=True)
    train(config)
    summary = train(dataclasses.replace(config, frames=48, resume=True))

    shared = stored(tmp_path)["shared"]
    assert summary["frames"] == 48
    for name in ("model", "actor", "critic"):
        assert shared[f"{name}_optimizer"]["state"][0]["step"] == (48 - 8) / 4
    assert stored(tmp_path)["ranks"][0]["buffer"]["rows"]["belief"].any()
    assert log_scales(tmp_path).all()
    assert (tmp_path / "dream.png").exists()
    start = TensorDict(observation=torch.zeros(4), is_init=torch.ones(1, dtype=torch.bool))
    assert load_policy(tmp_path, device=device)(start)["action"].item() in (0, 1)


def test_updates_write_fresh_beliefs_back_to_the_rows_they_came_from(tmp_path, device, monkeypatch):
    by_row = "rlloss.algorithms.dreamer.world_model._by_row"
    monkeypatch.setattr(by_row, lambda rows, *_: rows["observation"].repeat(1, 1, 2))
    monkeypatch.setattr(dreamer_v3, "draw_dream", lambda *_: None)
    train(tiny(tmp_path, device, frames=12, batch_size=1))
    rows = stored(tmp_path)["ranks"][0]["buffer"]["rows"]
    assert (rows["belief"][..., :4] == rows["observation"]).all(-1).sum() == TINY["length"]


def test_the_model_can_step_before_the_dream(tmp_path, device):
    seen = []

    class Watch(Callback):
        def before_update(self, run, loss, batch):
            seen.append((set(loss), next(iter(loss.parts.values())).world_model.rssm.from_belief.weight.sum().item()))

    train(tiny(tmp_path, device, model_first=True, harmonize=False, frames=12, callbacks=(Watch,)))
    (first, before), (second, after) = seen
    assert (first, second) == ({"reconstruction", "reward", "kl", "continuation"}, {"actor", "critic"})
    assert before != after


@pytest.mark.parametrize(("frames", "in_step"), [(12, True), (24, False)])
def test_the_slow_critic_can_move_now_and_then(tmp_path, device, frames, in_step):
    train(tiny(tmp_path, device, slow_every=5, tau=1.0, frames=frames))  # The first of 1 or 4 updates copies.
    state = stored(tmp_path)["shared"]["loss"]
    slow, fast = (state[f"parts.critic.{name}.network.layers.3.weight"] for name in ("slow.module", "critic"))
    assert slow.any() and torch.equal(slow, fast) == in_step


@pytest.mark.parametrize("sampled", [False, True])
def test_evaluation_takes_the_mode_of_the_latent_state_or_says_that_it_samples(sampled, tmp_path, device, capsys):
    summary = train(tiny(tmp_path, device, env="Pendulum-v1", frames=12, **{"sample_state": True} if sampled else {}))
    start = TensorDict(observation=torch.ones(64, 3), is_init=torch.ones(64, 1, dtype=torch.bool), batch_size=[64])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert (load_policy(tmp_path)(start)["action"].std() > 1e-6) == sampled == summary["eval_samples_state"]
    assert main(["evaluate", str(tmp_path), "--episodes", "1"]) == 0
    assert ("sampled latent state" in capsys.readouterr().out) == sampled
    assert evaluate_run(tmp_path, episodes=1) == evaluate_run(tmp_path, episodes=1)


def test_new_convolutions_start_near_the_mean_image_with_tame_gradients():
    torch.manual_seed(0)
    model = make_networks(Config(pixels=True, channels=8), Spaces((3, 32, 32), choices=2))[0]
    pixels = torch.full((4, 5, 3, 32, 32), 255, dtype=torch.uint8)
    pixels[..., 10:20, 15] = torch.randint(256, (4, 5, 3, 1))
    model.scales.normalizers[0].update(pixels)
    never = torch.zeros(4, 4, 1, dtype=torch.bool)
    after = {"pixels": pixels[:, 1:], "reward": 0.0 * never, "done": never, "terminated": never}
    rows = {"pixels": pixels[:, :-1], "action": never[..., 0].long(), "belief": torch.zeros(4, 4, 64), "next": after}
    error = rlloss.ReconstructionLoss(model)(TensorDict(rows, [4, 4]))["loss_reconstruction"]
    error.backward()
    assert error < 1.5 * (pixels / 255).var((0, 1)).sum()
    assert model.encoder.module.layers[0].bias.grad.norm() < 1
    assert model.decoder.module.initial_shape[1:] == (4, 4)


def test_each_network_has_its_own_rate_and_clip_and_the_harmonizers_share_the_models(tmp_path, device):
    rates = {"model_lr": 0.1, "actor_lr": 0.2, "critic_lr": 0.3}
    train(tiny(tmp_path, device, harmonize=True, anneal=False, frames=12, model_clip=1e-3, critic_clip=2e-3, **rates))

    shared = stored(tmp_path)["shared"]
    assert {
        f"{name}_lr": shared[f"{name}_optimizer"]["param_groups"][0]["lr"] for name in ("model", "actor", "critic")
    } == rates
    for name, clip in (("model", 1e-3), ("critic", 2e-3)):
        # After one step, Adam's momentum is a tenth of the gradient that it was given.
        momenta = [state["exp_avg"] for state in shared[f"{name}_optimizer"]["state"].values()]
        assert torch.nn.utils.get_total_norm(momenta).item() == pytest.approx(clip / 10, rel=1e-3)
        assert sum(momentum.ndim == 0 for momentum in momenta) == (3 if name == "model" else 0)
    logged = (tmp_path / "metrics/scalars/gradient_norm/model.csv").read_text()
    assert float(logged.split(",")[1]) > 0.1  # The norm from before the clipping.


@pytest.mark.parametrize("channels", [0, 1], ids=["dense", "convolutional"])
def test_a_run_from_pixels_learns_from_rendered_frames(tmp_path, device, channels):
    train(tiny(tmp_path, device, pixels=True, frames=12, channels=channels))
    assert stored(tmp_path)["ranks"][0]["buffer"]["rows"]["pixels"].shape[-3:] == (3, 16, 16)
    assert (tmp_path / "dream.png").exists()


def test_the_12m_preset_has_about_twelve_million_parameters():
    with torch.device("meta"):
        networks = make_networks(Config.preset("12m"), Spaces((3, 64, 64), choices=4))
    assert 9e6 < sum(p.numel() for network in networks for p in network.parameters()) < 15e6


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"pixels": True, "image_size": 20}, "--image-size"),
        ({"version": "2025", "belief_size": 12}, "--belief-size"),
        ({"buffer_size": 4}, "--buffer-size"),
        ({"bins": 1}, "--bins"),
    ],
)
def test_impossible_settings_name_their_flag(tmp_path, device, settings, flag):
    with pytest.raises(RunError, match=flag):
        train(tiny(tmp_path, device, **settings))


def test_the_kl_weights_set_the_balance_under_harmonizers(tmp_path, device):
    train(tiny(tmp_path, device, kl_weights=(3.0, 1.0)))
    state = stored(tmp_path)["shared"]["loss"]
    assert [float(x) for name, x in state.items() if name.endswith((".dynamics", ".representation"))] == [0.75, 0.25]


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_windows_get_room_for_the_shortest_episodes(steps, tmp_path, device, monkeypatch):
    monkeypatch.setattr("rlloss.algorithms.dreamer.world_model.can_read", lambda _: False)  # As on a GPU.
    train(tiny(tmp_path, device, env_kwargs=f'{{"max_episode_steps": {steps}}}'))
    (path,) = (tmp_path / "metrics").rglob("dropped_steps.csv")
    assert {float(line.split(",")[1]) for line in path.read_text().split()} == {0}
