"""DreamerV3: learn a world model from replayed windows, and an actor and a critic in its dreams."""

from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import SliceSampler, TensorDictReplayBuffer

import rlloss
from rlloss.optim import LaProp
from rlloss.plots import plot_dream
from rlloss.recipes.parts.dreamer import Config, make_networks
from rlloss.training import GymBatch, MissingExtraError, PictureBuffer, Pixels, Run, RunError, Spaces

__all__ = ["Config", "train"]


def acting(model: rlloss.WorldModel, actor: nn.Module, config: Config, spaces: Spaces) -> nn.Module:
    return model.policy(actor, sample_state=config.sample_state, mask_key="action_mask" if spaces.masked else None)


def make_policy(config: Config, spaces: Spaces) -> nn.Module:
    model, actor, _ = make_networks(config, spaces)
    return acting(model, actor, config, spaces)


def make_buffer(run: Run, config: Config) -> TensorDictReplayBuffer:
    # Each environment is one long "stream", so windows run across episode ends. Slices within episodes would miss
    # the short ones, and hold a final step only when they happen to end on it.
    return (PictureBuffer if run.spaces.pixels else TensorDictReplayBuffer)(
        storage=run.storage(config.buffer_size, ndim=2),
        sampler=SliceSampler(slice_len=config.length, traj_key="stream", cache_values=True),
        batch_size=config.batch_size * config.length,
    )


def make_optimizers(run: Run, config: Config, groups: dict[str, list[nn.Parameter]]) -> dict[str, Any]:
    rates = {name: getattr(config, f"{name}_lr") for name in groups}
    if config.optimizer == "laprop":
        return {
            name: LaProp([{"name": name, "params": groups[name]}], rates[name], warmup=config.warmup) for name in groups
        }
    return {name: run.adam({name: groups[name]}, rates[name], eps=1e-8 if name == "model" else 1e-5) for name in groups}


def make_updates(run: Run, config: Config, loss: rlloss.DreamerV3Loss, optimizers: dict[str, Any]) -> list[Any]:
    """One update of everything, or one of the model and then one of the actor and the critic."""

    def update(terms: rlloss.Loss, *names: str) -> Any:
        limits = {name: getattr(config, f"{name}_clip") for name in names}
        tau, every = config.tau if "critic" in names else None, {"targets": config.slow_every}
        return run.update(terms, [optimizers[name] for name in names], tau=tau, max_grad_norm=limits, every=every)

    if config.model_first:
        return [update(loss.model_terms(), "model"), update(loss.dream_terms(), "actor", "critic")]
    return [update(loss, *optimizers)]


def most_starts(run: Run, buffer: TensorDictReplayBuffer, length: int) -> int:
    """The most episodes that a window of the buffer touches, in any process."""
    starts = buffer.storage[:]["is_init"].flatten(1).long()
    counts = torch.cat([starts, starts[:length]]).cumsum(0)
    return max(run.processes.gather(1 + int((counts[length - 1 :] - counts[: len(counts) - length + 1]).max())))


def draw_dream(run: Run, model: rlloss.WorldModel, policy: nn.Module, env: GymBatch) -> None:
    """Save ``dream.png``: the start of a new episode, its reconstruction, and a dream from its first five steps."""
    with torch.no_grad():
        state, steps = env.reset(), []
        for _ in range(20):
            step, state = env.step_and_maybe_reset(policy(state))
            steps.append(step[0])
    episodes: Any = torch.stack(steps)
    model.max_starts = 1 + int(episodes["next", "done"].sum())
    plot_dream(model.predict(episodes, context=5)).savefig(run.folder / "dream.png")


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with Run("dreamer-v3", config) as run:
        form = Pixels(config.image_size)
        env = run.make_env(config.envs, pixels=form if config.pixels else None, images=form)
        if run.spaces.factors:
            raise RunError(f"dreamer-v3 takes no multi-discrete actions, and {config.env} has them. Try ppo.")
        model, actor, critic = make_networks(config, run.spaces)
        for network in (model, actor, critic):
            network.to(run.device)
        loss = rlloss.DreamerV3Loss(
            model,
            actor,
            critic,
            version=config.version,
            horizon=config.horizon,
            harmonize=config.harmonize,
            gamma=config.gamma,
            lmbda=config.lmbda,
            gradient=config.gradient,
            continuation=config.continuation,
            entropy_coeff=config.entropy_coeff,
            kl_weights=config.kl_weights,
            free_nats=config.free_nats,
            normalize_returns=config.normalize_returns,
            sample=config.sample_dreams,
        )
        groups = {"actor": list(actor.parameters()), "critic": list(critic.parameters())}
        behavior = {*groups["actor"], *groups["critic"]}
        groups["model"] = [p for p in loss.trained_parameters() if p not in behavior]  # The harmonizers too.
        optimizers, buffer = make_optimizers(run, config, groups), make_buffer(run, config)
        run.track(loss=loss, buffer=buffer, **{f"{name}_optimizer": x for name, x in optimizers.items()})
        stages = make_updates(run, config, loss, optimizers)
        policy = acting(model, actor, config, run.spaces)

        def windows() -> TensorDictBase:
            return buffer.sample().reshape(config.batch_size, config.length)

        for rollout in run.collect(env, policy, config.steps):
            rollout = rollout.select(*model.in_keys, "is_init")
            buffer.extend(rollout.set("stream", torch.zeros(rollout.shape, dtype=torch.long, device=run.device)))
            for moments in model.scales.normalizers:
                moments.update(rollout[run.spaces.observation_key])
            if config.anneal:
                for name, optimizer in optimizers.items():
                    run.anneal(optimizer, getattr(config, f"{name}_lr"))
            updates = config.update_numbers(run.frames // run.processes.count)
            if updates:
                model.max_starts = max(model.max_starts, most_starts(run, buffer, config.length))
            for _ in updates:
                batch = windows()
                for update in stages:
                    update(batch)
                if config.carry:
                    buffer.storage[:]["belief"][batch["index"].unbind(-1)] = batch["fresh_belief"]
            if updates and run.logging:
                run.record(loss.diagnostics(batch))
        summary = run.finish(policy, eval_samples_state=config.sample_state)
        if run.writes:
            with suppress(MissingExtraError):
                draw_dream(run, model, policy, env)
        return summary
