import math

import pytest
from torch.testing import assert_close

from rlloss.cli import main
from rlloss.training.files import read_json
from tests import plant
from tests.compatibility.runs import has_trained, tiny_run, weights
from tests.recipes.test_compiled import COMPARABLE

SHORT = ["--env-kwargs", '{"max_episode_steps": 8}']
PLANT = f"{plant.COLUMNS} --reward tests.plant:reward --history 2 --env= --double-validation --episode-length 5"
VARIANTS = [*COMPARABLE, ("ppo", "--env CartPole-v1")]


@pytest.mark.parametrize(("recipe", "flags"), VARIANTS)
def test_a_recipe_trains_and_ends_with_the_same_weights_when_captured(recipe, flags, tmp_path, replays):
    def train(name, *more):
        # Long enough for each graph to be replayed after its warm-up.
        frames = "12" if recipe in ("offline-sac", "iql") else "100"
        settings = [*flags.split(), *SHORT, "--frames", frames, "--device", "cuda", *more]
        assert main([*tiny_run(recipe, tmp_path / name), *settings]) == 0
        assert math.isfinite(read_json(tmp_path / name / "summary.json")["eval_return_mean"])
        assert has_trained(tmp_path / name)
        return weights(tmp_path / name)

    eager = train("eager")
    if recipe != "acktr":  # K-FAC reads each layer through hooks.
        captured = train("captured", "--cudagraphs")
        assert replays
        if recipe != "impala":  # Its workers lag by chance.
            assert_close(captured, eager, rtol=1e-3, atol=1e-5)


def test_a_plants_log_trains_on_the_device(tmp_path):
    plant.write_log(tmp_path / "plant.csv", days=2)
    flags = f"{PLANT} --data {tmp_path / 'plant.csv'} --frames 2 --model-updates 2 --cloning-updates 2 --device cuda"
    assert main([*tiny_run("offline-sac", tmp_path / "run"), *flags.split()]) == 0
    assert has_trained(tmp_path / "run")


@pytest.mark.parametrize("recipe", ["sac", "dreamer-v3"])
def test_a_run_moves_between_the_cpu_and_the_device(recipe, tmp_path):
    assert main([*tiny_run(recipe, tmp_path), *SHORT]) == 0
    for frames, flags in ((100, "--device cuda --cudagraphs"), (140, "--device cpu --no-cudagraphs")):
        before = weights(tmp_path)
        assert main(f"train {recipe} --resume --out {tmp_path} --frames {frames} {flags}".split()) == 0
        assert (weights(tmp_path) != before).any()


def test_a_language_model_trains_on_the_device_and_resumes_on_the_cpu(tmp_path):
    run = tmp_path / "run"
    assert main([*tiny_run("grpo", run), "--frames", "20", "--epochs", "2", "--device", "cuda"]) == 0
    assert has_trained(run)
    assert main(["train", "grpo", "--resume", "--out", str(run), "--frames", "30", "--device", "cpu"]) == 0
