"""GRPO on distilgpt2 beside TRL's GRPOTrainer at equal settings: an update, and whole runs. It needs pip install trl.

Finished runs are kept in runs/trl.
"""

import importlib.util
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

import rlloss
from rlloss import language
from rlloss.recipes import grpo
from rlloss.recipes.parts.language import names_the_answer, prompts
from tests.benchmarks.harness import peak_memory, race, report

OUT, SEEDS = Path("runs/trl"), range(3)
# The curves are compared while they rise.
UPDATES = 12


def answer_reward(completions, answer, **_):
    return [names_the_answer(text, {"answer": each}) for text, each in zip(completions, answer, strict=True)]


def their_trainer(config):
    """With the recipe's settings, and the prompts that it trains on."""
    import datasets
    import transformers
    import trl
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # The trainer would report each start.

    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    task = prompts.tokenized(prompts.built_in_examples(), tokenizer, 100)
    bound, size = prompts.held_out_bound(task, config.held_out), config.groups * config.group_size
    settings = trl.GRPOConfig(
        output_dir=str(OUT / "trainer"),
        per_device_train_batch_size=size,
        num_generations=config.group_size,
        max_completion_length=config.longest_completion,
        max_steps=config.frames // size,
        learning_rate=config.lr,
        beta=config.beta,
        seed=config.seed,
        use_cpu=config.device == "cpu",
        optim="adamw_torch_fused",
        bf16=False,
        disable_dropout=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list([x.example for x in task if x.rank >= bound])
    trainer = trl.GRPOTrainer(config.model, answer_reward, settings, data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def updates(config):
    """Both on the completions that TRL sampled. Each runs the reference, the loss, clipping and Adam."""
    trainer, policy = their_trainer(config), grpo.make_policy(config).to(config.device)
    model, optimizer, trainer.current_gradient_accumulation_steps = trainer.model.train(), trainer.create_optimizer(), 1
    examples = [trainer.train_dataset[i] for i in range(config.groups) for _ in range(config.group_size)]
    inputs = trainer._generate_and_score_completions(examples)
    inputs["advantages"] = torch.randn_like(inputs["advantages"])
    ids, real = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
    length = inputs["completion_ids"].shape[1]
    own = real.bool() & (torch.arange(ids.shape[1], device=ids.device) >= ids.shape[1] - length)
    entries = {"input_ids": ids, "attention_mask": real.bool(), "completion_mask": own}
    batch = TensorDict(entries, [len(ids)]).set("advantage", inputs["advantages"])
    loss = language.GRPOLoss(policy, policy.reference(), beta=config.beta)
    update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters(), config.lr, fused=True), max_grad_norm=1.0)

    def theirs():
        with torch.no_grad():
            scores = trainer._get_per_token_logps_and_entropies(trainer.ref_model, ids, real, length)
        trainer.compute_loss(model, inputs | {"ref_per_token_logps": scores[0]}).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    def ours():
        norm = update(batch)["gradient_norm"]
        policy.zero_grad()
        return norm

    for _ in range(2):  # The second has a KL.
        torch.testing.assert_close(ours(), theirs(), rtol=1e-2, atol=0)
    return {"TRL": theirs, "rlloss": ours}, list(ids.shape)


def with_positions(model, args, kwargs):
    """TRL scores without position ids, so GPT-2 counts the left padding that it did not count when it sampled."""
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = (kwargs["attention_mask"].cumsum(-1) - 1).clamp_min(0)
    return args, kwargs


def their_curve(config, positions=False):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= UPDATES

    if not (path := OUT / f"trl{'-positions' * positions}-seed{config.seed}.json").exists():
        (trainer := their_trainer(config)).add_callback(Stop())
        if positions:
            trainer.model.base_model.register_forward_pre_hook(with_positions, with_kwargs=True)
        trainer.train()
        path.write_text(json.dumps([x["reward"] for x in trainer.state.log_history if "reward" in x]))
    return json.loads(path.read_text())


def our_curve(config):
    if not (config.out / "summary.json").exists():
        grpo.train(config)
    return np.loadtxt(config.out / "metrics" / "scalars" / "return.csv", delimiter=",")[:, 1]


def compare_updates(device):
    for settings in ({}, {"groups": 1, "max_new_tokens": 96}):
        steps, shape = updates(grpo.Config(beta=0.04, lr=1e-6, device=device, **settings))
        clock = time.process_time if device == "cpu" else time.perf_counter
        times = race(steps, device, rounds=3, warmup=0, clock=clock)
        memory = {name: peak_memory(step, device) for name, step in steps.items()}
        report(f"An update on {shape} tokens", times, "TRL", targets={"rlloss": 1.0}, memory=memory)


def compare_curves(device):
    print(f"\nThe mean reward in each half of the first {UPDATES} updates")
    curves = {"rlloss": our_curve, "TRL with position ids": partial(their_curve, positions=True), "TRL": their_curve}
    for seed in SEEDS:
        config = grpo.Config(seed=seed, device=device, out=OUT / f"seed{seed}", progress=False)
        for name, curve in curves.items():
            means = " ".join(f"{x.mean():.3f}" for x in np.array_split(np.array(curve(config))[:UPDATES], 2))
            print(f"  {name:<24}seed {seed}  {means}", flush=True)


def run(device):
    if importlib.util.find_spec("trl") is None:
        print("Skipped: pip install trl")
        return
    compare_updates(device)
    compare_curves(device)
