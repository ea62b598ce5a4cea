"""Two ranks under FSDP2, with unequal counts of tokens, make the update of one process."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss import language
from rlloss.functional import across_ranks
from rlloss.recipes import RunError, grpo
from rlloss.training.files import read_tensors
from tests.distributed.launch import on_two_ranks
from tests.language.support import LAYOUTS, hugging_face, rollout, write_task

SHARES = [slice(0, 3), slice(3, None)]
SETTINGS = {
    "tied weights": {"name": "gpt2"},
    "micro-batches": {"name": "gemma2", "micro_batches": 3, "checkpointing": True},
    "own output layer": {"name": "llama", "micro_batches": 2, "aggregate": "sequence"},
    "adapter": {"name": "llama", "lora": True, "micro_batches": 2},
}


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    units = [x for x in model.modules() if type(x).__name__.endswith(("Block", "DecoderLayer"))]
    units += [] if model.config.tie_word_embeddings else [model.get_output_embeddings()]
    for module in [*units, model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


def build(rank, name, micro_batches=1, aggregate="token", checkpointing=False, lora=False):
    import peft

    torch.manual_seed(0)
    model, reference = hugging_face(name), None if lora else hugging_face(name)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    batch = rollout(language.TokenPolicy(model), ["ppp.....", "pppc....", "pp......", *LAYOUTS])
    for each in () if rank is None else filter(None, (model, reference)):
        shard(each)
    policy = language.TokenPolicy(model, chunk_size=4)
    loss = language.GRPOLoss(policy, reference or policy.reference(), beta=0.2, aggregate=aggregate)
    optimizer = torch.optim.SGD(loss.trained_parameters(), 0.1)
    update = rlloss.Update(loss, optimizer, max_grad_norm=0.5, micro_batches=1 if rank is None else micro_batches)
    return update, batch if rank is None else batch[SHARES[rank]].clone()


def trained(update, batch):
    outputs = [update(batch).to_dict() for _ in range(2)]
    return outputs, [p.detach() if type(p) is torch.nn.Parameter else p.full_tensor() for p in update.loss.parameters()]


def on_rank(rank):
    with across_ranks():
        found = {case: trained(*build(rank, **settings)) for case, settings in SETTINGS.items()}
        update, batch = build(rank, "gpt2")
        spoilt = batch.clone()
        spoilt["completion_mask"][0, -1] |= rank == 0
        with pytest.raises(rlloss.BatchError, match="Another rank" if rank else "calls padding"):
            update(spoilt)
        spoilt = batch.clone()
        spoilt["advantage"][1] = 1.0 if rank else torch.nan
        with pytest.raises(rlloss.BatchError, match="not finite" if rank else "'advantage' holds nan"):
            update(spoilt)
        assert_close(trained(update, batch), found["tied weights"])
    with pytest.raises(RuntimeError, match="across_ranks"):
        update(batch)
    return found


@pytest.mark.slow
def test_fsdp_with_unequal_token_counts_makes_the_update_of_one_process():
    with torch.device("cpu"):
        expected = {case: trained(*build(None, **settings)) for case, settings in SETTINGS.items()}
    assert all(outputs[0]["gradient_norm"] > 0.5 for outputs, _ in list(expected.values())[:2])
    for found in on_two_ranks(on_rank):
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


def run_on_rank(settings, rank):
    prompts = []

    def reward(completion, example):
        prompts.append(example["prompt"])
        return 1 / 0 if rank and len(prompts) == 20 else len(completion)

    with pytest.raises(RunError, match=r"ZeroDivisionError.*after frame 32"):
        grpo.train(grpo.Config(**settings, reward=reward))
    assert read_tensors(settings["out"] / "checkpoint.pt")["frames"] == 32
    assert grpo.train(grpo.Config(**settings, reward=reward, resume=True))["frames"] == 48
    return set(prompts[2:-2])


@pytest.mark.slow
def test_the_recipes_ranks_share_out_the_prompts_and_stop_together(tmp_path):
    model, prompts = write_task(tmp_path)
    settings = {"model": str(model), "prompts": prompts, "out": tmp_path / "run", "progress": False}
    settings |= {"frames": 48, "groups": 2, "group_size": 4, "eval_episodes": 2, "max_new_tokens": 4}
    first, second = on_two_ranks(partial(run_on_rank, settings))
    assert len(first) == len(second) == 6 and first.isdisjoint(second)
