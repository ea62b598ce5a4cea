"""Hugging Face's models built from tiny configs, PEFT, and TorchRL's wrapper."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

import rlloss
from rlloss import language
from rlloss.testing import check_loss
from tests.language.support import (
    LAYOUTS,
    aggregated,
    alone,
    hugging_face,
    log_probs,
    pairs,
    rollout,
    sequences,
    tokenizer,
    with_gradients,
)

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def assert_scores_as_the_model_alone(model, policy=None, **close):
    policy, batch = policy or language.TokenPolicy(model, 0.7, chunk_size=4), sequences()
    model.train()
    found = with_gradients(language.SFTLoss(policy)(batch)["loss_likelihood"], model)
    expected = with_gradients(aggregated([-log_probs(model, row, 0.7) for row in batch]), model)
    assert_close(found, expected, **close or CLOSE)


def with_lora(model, **options):
    import peft

    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "lora_dropout": 0.5} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))


@pytest.mark.parametrize("name", ["gpt2", "opt", "llama", "gemma2", "cohere", "granite"])
def test_each_architecture_gives_its_own_numbers_with_its_scale_or_cap(name):
    assert_scores_as_the_model_alone(hugging_face(name))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapt", [False, True], ids=["full", "lora"])
def test_gradient_checkpointing_repeats_each_layer_without_dropout(adapt, reentrant):
    model, calls = with_lora(hugging_face("opt")) if adapt else hugging_face("opt"), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_scores_as_the_model_alone(model)

    loss = language.SFTLoss(language.TokenPolicy(model))
    layer = next(x for name, x in model.named_modules() if name.endswith("layers.1.self_attn"))
    layer.register_forward_pre_hook(lambda *_: calls.append(None))
    rlloss.total(loss(sequences())).backward()
    assert len(calls) == 2


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft_without_its_adapter_is_the_reference_and_no_copy(saved):
    base = hugging_face("llama")
    original = copy.deepcopy(base)
    policy = language.TokenPolicy(with_lora(base, modules_to_save=saved), 0.7, chunk_size=4)
    loss, batch = language.GRPOLoss(policy, policy.reference(), beta=0.5), rollout(policy)
    trained = {name for name, p in policy.named_parameters() if p.requires_grad}
    update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters(), 0.05), micro_batches=2)
    for _ in range(2):
        update(batch)

    assert set(loss.parameters()) == set(policy.model.parameters())
    assert {name for name, p in policy.named_parameters() if p.requires_grad} == trained
    expected = language.GRPOLoss(policy, original, beta=0.5)
    assert_close(*(with_gradients(rlloss.total(each(batch)), policy) for each in (loss, expected)), **CLOSE)
    assert loss(batch)["loss_kl"] > 0.01
    assert_scores_as_the_model_alone(policy.model, policy)


@pytest.mark.filterwarnings("ignore")
def test_peft_that_trains_the_base_or_adapts_the_output_layer_is_refused():
    with pytest.raises(ValueError, match="would drift"):
        language.TokenPolicy(with_lora(hugging_face("opt"), bias="all")).reference()
    model = with_lora(hugging_face("llama"), target_modules=["lm_head"])
    with pytest.raises(TypeError, match="chunk_size=None"):
        language.TokenPolicy(model)
    assert_scores_as_the_model_alone(model, language.TokenPolicy(model, 0.7, chunk_size=None))


def test_a_soft_prompt_shifts_nothing():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, batch = peft.get_peft_model(hugging_face("llama"), config), sequences(["ppccc"])
    expected = model.eval()(batch["input_ids"], labels=batch["input_ids"].masked_fill(~batch["completion_mask"], -100))
    assert_close(language.SFTLoss(language.TokenPolicy(model))(batch)["loss_likelihood"], expected.loss)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_gives_float32_near_the_exact_numbers(autocast):
    exact = hugging_face("llama")
    model, batch = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16), sequences()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        value = language.SFTLoss(language.TokenPolicy(model, chunk_size=4))(batch)["loss_likelihood"]
    expected = with_gradients(aggregated([-log_probs(exact, row) for row in batch]), exact)
    found = with_gradients(value, model)
    ours, theirs = (torch.cat([x.float().flatten() for x in each[1]]) for each in (found, expected))
    assert_close(found[0], expected[0], rtol=0.02, atol=0)
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()


def test_generated_completions_have_the_probabilities_that_they_were_sampled_with():
    model = hugging_face("gpt2")
    policy = language.TokenPolicy(model, 0.7)
    prompts = {"input_ids": torch.tensor([[2, 2, 5], [4, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1], [1] * 3])}
    settings = {"do_sample": True, "top_k": 0, "temperature": 0.7, "eos_token_id": [2, 3], "pad_token_id": 2}
    model.generation_config.update(**settings, max_new_tokens=6, num_return_sequences=8)
    output = model.generate(**prompts, return_dict_in_generate=True, output_scores=True)

    batch = language.from_generate(prompts, output, model.generation_config)

    sampled = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    assert_close(policy.log_probs(batch)[:, 3:], sampled * batch["completion_mask"][:, 3:], **CLOSE)
    assert {2, 3} <= set(batch["input_ids"][batch["completion_mask"]].tolist())


def test_a_value_model():
    model, batch = hugging_face("gpt2", "AutoModelForTokenClassification", num_labels=1), sequences()
    found = language.TokenValue(model).values(batch)[batch["completion_mask"]]
    assert_close(found, torch.cat([alone(model, row)[0].squeeze(-1) for row in batch]), **CLOSE)
    with pytest.raises(TypeError, match="sees the tokens that follow"):
        language.TokenValue(hugging_face("bert", "AutoModelForTokenClassification", num_labels=1))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_reward_model_gives_what_it_gives_each_sequence_alone(name):
    model, batch = hugging_face(name, "AutoModelForSequenceClassification", num_labels=1, pad_token_id=2), pairs()
    loss = language.RewardModelLoss(model)
    chosen, rejected = (
        torch.cat([model(row["input_ids"][row["attention_mask"]][None]).logits for row in batch[side]])
        for side in ("chosen", "rejected")
    )
    expected = with_gradients(-logsigmoid(chosen - rejected).mean(), model)
    assert_close(with_gradients(loss(batch)["loss_preference"], model), expected, **CLOSE)


@pytest.mark.filterwarnings("ignore")
def test_torchrls_wrapper_and_its_padded_output():
    from torchrl.modules.llm import TransformersWrapper
    from torchrl.modules.llm.policies.common import Tokens

    model = hugging_face("gpt2", pad_token_id=0)
    settings = {"do_sample": True, "max_new_tokens": 6, "eos_token_id": [2, 3]}
    wrapper = TransformersWrapper(
        model, tokenizer=tokenizer(), input_mode="tokens", pad_output=True, generate_kwargs=settings
    )
    policy, prompts = language.TokenPolicy(wrapper), torch.tensor([[0, 0, 5], [4, 5, 6]] * 4)
    output = wrapper(TensorDict(tokens=Tokens(prompt=prompts, batch_size=[8]), batch_size=[8]))

    batch = language.from_torchrl(output, [2, 3])

    assert batch["attention_mask"][:, :3].equal(prompts != 0) and batch["input_ids"].equal(output["tokens", "full"])
    own = batch["completion_mask"][:, 3:]
    # The wrapper stores zero for a response's first token.
    assert_close(policy.log_probs(batch)[:, 4:], (output["log_probs", "response"] * own)[:, 1:], **CLOSE)
    assert not own.all()


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_took_weights_from_its_base_has_a_copy_as_its_reference(start):
    base, batch = hugging_face("llama"), sequences()
    expected = language.TokenPolicy(base).log_probs(batch)
    policy = language.TokenPolicy(with_lora(base, init_lora_weights=start))
    with pytest.raises(ValueError, match=f"{start}.*deepcopy"):
        policy.reference()
    reference = language.TokenKLLoss(policy, copy.deepcopy(policy.model)).reference
    assert_close(reference.log_probs(batch), expected, **CLOSE)


@pytest.mark.parametrize("name", ["gpt2", "opt", "llama"])
def test_only_a_table_of_positions_limits_the_length(name):
    model = hugging_face(name, max_position_embeddings=6)
    policy, fits, longer = language.TokenPolicy(model), sequences(["..ppccccc"]), sequences([".pppccccc"])
    if name == "llama":
        assert_close(policy.log_probs(longer)[0, 4:], log_probs(model, longer[0]), **CLOSE)
        return
    expected = model(fits["input_ids"][:, 2:-1]).logits[0, 1:].log_softmax(-1).gather(1, fits["input_ids"][:, 4:].T)
    assert_close(policy.log_probs(fits)[0, 4:], expected[:, 0], **CLOSE)
    with pytest.raises(ValueError, match="longer than the model's 6 positions"):
        policy.log_probs(longer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_real_architecture_reads_no_value_and_its_traced_update_is_the_eager_one(name):
    first, weights = hugging_face(name), []
    batches = [rollout(language.TokenPolicy(first), layouts) for layouts in (LAYOUTS, LAYOUTS[::-1], LAYOUTS)]
    for compile in (False, "replay"):
        policy = language.TokenPolicy(copy.deepcopy(first))
        loss = language.GRPOLoss(policy, policy.reference(), beta=0.1)
        check_loss(loss, batches[0], only=["device"])
        update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), compile=compile)
        for batch in batches:
            update(batch)
        weights.append(policy.state_dict())
    assert_close(*weights, **CLOSE)
    assert [graph.calls for graph in update._traced.traced.graphs] == [2]
