"""The recipe for language models, on a model of eleven words."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

from rlloss.cli import main
from rlloss.language import GRPOLoss
from rlloss.recipes import RunError, grpo
from rlloss.recipes.parts.language import models, names_the_answer
from rlloss.training.files import read_json, read_tensors
from tests.language.support import saved_weights, tokenizer, write_task

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path):
    model, prompts = write_task(tmp_path)
    settings = {"model": str(model), "prompts": prompts, "out": tmp_path / "run", "progress": False}
    settings |= {"frames": 16, "groups": 2, "group_size": 4, "eval_episodes": 8, "lr": 0.01, "max_new_tokens": 4}
    return lambda **changes: grpo.Config(**settings | changes)


def rewrite(path, change):
    path.write_text("\n".join(change(path.read_text().splitlines())))


def says_a(completion, example):
    return completion.split().count("a")


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4, "lr": 0.03}], ids=["whole", "adapter"])
def test_it_learns_and_from_pretrained_opens_what_has_learned(config, options, capsys):
    import transformers

    settings = config(frames=320, group_size=8, eval_episodes=64, reward=says_a, beta=0.01, **options)
    summary = grpo.train(settings)

    assert summary["eval_return_mean"] > 2 * summary["initial_return_mean"] > 0
    model, words = (
        kind.from_pretrained(settings.out / "model")
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    policy, ids = grpo.make_policy(settings), torch.tensor([words.encode("b c a")])
    loss = GRPOLoss(policy, policy.reference())
    loss.load_state_dict(read_tensors(settings.out / "checkpoint.pt")["shared"]["loss"])
    assert_close(model(ids).logits, policy.model(ids).logits)
    lines = [json.loads(line) for line in (settings.out / "completions.jsonl").read_text().splitlines()]
    assert sum(says_a(x["completion"], {}) for x in lines) / 64 == summary["eval_return_mean"]
    assert main(["compare", str(settings.out), "--picture", str(settings.out / "all.png")]) == 0
    assert "1 of 1" in capsys.readouterr().out
    assert main(["evaluate", str(settings.out)]) == 1
    assert "from_pretrained" in capsys.readouterr().err


def test_pieces_and_checkpointing_change_nothing(config, tmp_path):
    shared = {"reward": says_a, "epochs": 2, "beta": 0.1, "frames": 8, "lr": 0.03}
    grpo.train(config(**shared))
    grpo.train(config(**shared, micro_batches=3, gradient_checkpointing=True, out=tmp_path / "pieces"))
    for name in ("gradient_norm", "objective/clip_fraction"):
        whole, pieces = (
            float((tmp_path / run / f"metrics/scalars/{name}.csv").read_text().split(",")[1])
            for run in ("run", "pieces")
        )
        assert whole > 0 and pieces == pytest.approx(whole, rel=1e-3)


def test_sampling_ignores_the_models_own_settings_and_honours_all_its_stops(config):
    policy = grpo.make_policy(config(temperature=2.0))
    policy.model.lm_head.weight.data *= 5  # So that the temperature matters.
    policy.model.generation_config.update(do_sample=True, top_p=0.1, repetition_penalty=9.0, eos_token_id=[3, 4])
    stops = models.stop_tokens(policy.model, tokenizer())
    batch = models.sample(policy, [[5]] * 4000 + [[5, 6]], stops, 2)[:-1]

    first, expected = batch["input_ids"][:, 2], (policy.model(torch.tensor([[5]])).logits[0, 0] / 2).softmax(-1)
    assert_close(first.bincount(minlength=11) / 4000, expected, atol=0.03, rtol=0)
    assert batch["completion_mask"][:, 3].equal((first < 2) | (first > 4))
    assert policy.model.generation_config.top_p == 0.1


class Watching:
    """A reward that notes its prompts, and fails at one call."""

    def __init__(self, fails_at=None, failure=None):
        self.prompts, self.fails_at, self.failure = [], fails_at, failure

    def __call__(self, completion, example):
        self.prompts.append(example.pop("prompt"))
        return self.failure() if len(self.prompts) == self.fails_at else says_a(completion, example)


@pytest.mark.parametrize(
    ("call", "kept", "failure", "words"),
    [
        (27, 16, lambda: 1 / 0, "raised ZeroDivisionError"),
        (20, 8, lambda: math.nan, "one finite number, and is nan"),
        (35, 24, lambda: None, "one finite number, and is None"),  # In the final score.
    ],
)
def test_a_reward_that_fails_is_named_and_loses_no_work(config, call, kept, failure, words):
    settings = config(frames=24, reward=Watching(call, failure))
    with pytest.raises(RunError, match=rf"{words}.* of line \d+ of .*prompts.jsonl.*--resume") as caught:
        grpo.train(settings)
    line = int(str(caught.value).split(" of line ")[1].split()[0])
    assert json.loads(settings.prompts.read_text().splitlines()[line - 1])["prompt"] == settings.reward.prompts[-1]
    stored = read_tensors(settings.out / "checkpoint.pt")
    assert stored["frames"] == kept
    assert not saved_weights(settings.out / "model").equal(saved_weights(settings.model))

    summary = grpo.train(config(frames=24, reward=(mended := Watching()), resume=True))

    assert len(mended.prompts) == 24 - kept + 8
    assert kept == 24 or mended.prompts[0] == settings.reward.prompts[8 + kept]
    assert summary["initial_return_mean"] == stored["shared"]["task"]["initial"]
    assert read_tensors(settings.out / "checkpoint.pt")["shared"]["optimizer"]["state"][0]["step"] == 3


def test_a_held_out_prompt_is_never_trained_on_though_the_file_repeats_it_or_changes(config):
    settings = config(frames=8, groups=4, group_size=2, reward=Watching(), held_out=0.25, eval_episodes=32)
    rewrite(settings.prompts, lambda lines: lines * 2)
    grpo.train(settings)
    held_out = set(settings.reward.prompts[:32])
    assert len(held_out) == 16

    rewrite(settings.prompts, lambda lines: [x for x in lines[:64] if json.loads(x)["prompt"] in held_out] + lines[:8])
    vars(settings).update(frames=40, resume=True, reward=Watching())
    grpo.train(settings)
    assert held_out.isdisjoint(settings.reward.prompts[:32]) and held_out == set(settings.reward.prompts[32:])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a", "answer": ', "as one JSON object"),
        ('["a"]', 'no "prompt"'),
        ('{"text": "a", "answer": "a"}', 'no "prompt"'),
        ('{"prompt": "a"}', 'no "answer"'),
        ('{"prompt": "", "answer": "a"}', "is empty"),
        (json.dumps({"prompt": "a " * 29, "answer": "a"}), "29 tokens.*room for 28"),
        ('{"prompt": [{"role": "user", "content": "a"}], "answer": "a"}', "chat.template"),
        ('{"prompt": [{"role": "user", "text": "a"}], "answer": "a"}', 'no "content"'),
    ],
)
def test_a_bad_line_is_named_before_anything_is_written(config, line, words):
    settings = config()
    rewrite(settings.prompts, lambda lines: [*lines[:5], "", line, *lines[5:]])
    with pytest.raises(RunError, match=words) as caught:
        grpo.train(settings)
    assert "line 7 of" in str(caught.value) and not settings.out.exists()


@pytest.mark.parametrize("form", ["utf-8-sig", "utf-16", "chat"])
def test_the_same_prompts_in_another_form_give_the_same_model(config, form, tmp_path):
    grpo.train(settings := config(reward=says_a))
    examples = [json.loads(line) | {"note": "\u2028é"} for line in settings.prompts.read_text().splitlines()]
    if form == "chat":
        template = "{{ messages[0].content }}{% if add_generation_prompt %} {{ messages[1].content }}{% endif %}"
        (tmp_path / "start" / "chat_template.jinja").write_text(template)
        examples = [{"prompt": [{"role": "user", "content": y} for y in x["prompt"].split()]} for x in examples]
    text = "".join(json.dumps(x, ensure_ascii=False) + "\r\n" for x in examples) + " \r\n"
    settings.prompts.write_bytes(text.encode("utf-8" if form == "chat" else form))
    grpo.train(config(reward=says_a, out=tmp_path / "other"))
    found = saved_weights(tmp_path / "other/model")
    assert found.equal(saved_weights(tmp_path / "run/model")) and not found.equal(saved_weights(settings.model))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": "CartPole-v1"}, "--env is for environments"),
        ({"compile": True}, "differ in length"),
        ({"group_size": 1}, "--group-size must be 2 or more"),
        ({"frames": 7}, "less than one batch"),
        ({"micro_batches": 9}, "more than a batch"),
        ({"reward": "tests.recipes.test_grpo:absent"}, "cannot be imported"),
        ({"reward": lambda completion: 1}, "raised TypeError"),
        ({"prompts": "absent.jsonl"}, "is not a file"),
    ],
)
def test_a_mistake_leaves_nothing_behind(config, settings, words, tmp_path):
    with pytest.raises(RunError, match=words):
        grpo.train(config(**settings))
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_no_model_or_that_holds_one_already_is_refused(config, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(RunError, match="cannot be loaded"):
        grpo.train(config(model=str(tmp_path / "model")))
    with pytest.raises(RunError, match="no such folder"):
        grpo.train(config(model=str(tmp_path / "absent")))
    with pytest.raises(RunError, match="would be overwritten"):
        grpo.train(config(out=tmp_path))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_bfloat16_trains_weights_in_float32(config, lora_rank):
    grpo.train(settings := config(reward=says_a, bfloat16=True, lora_rank=lora_rank, epochs=2, eval_every=8))
    state = read_tensors(settings.out / "checkpoint.pt")["shared"]["optimizer"]["state"].values()
    assert all(x["exp_avg"].dtype == torch.float32 for x in state) and any(x["exp_avg"].any() for x in state)
    scores = (settings.out / "metrics/scalars/eval_return.csv").read_text().split()
    assert sorted({int(x.split(",")[0]) for x in scores}) == [0, 8, 16]
    assert float(scores[-1].split(",")[1]) == read_json(settings.out / "summary.json")["eval_return_mean"]


def test_the_default_reward_wants_the_whole_answer():
    rewards = [names_the_answer(text, {"answer": "Rome"}) for text in (" in Rome.", "-Rome", " Romeo", " in rome")]
    assert rewards == [1, 1, 0, 0]
