"""What a user's own terms and estimators can rely on."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss import extending, functional, modules
from rlloss.testing import check_loss
from tests.support import OBS, gaussian_actor, make_batch, mlp, value_net

PACKAGE = Path(rlloss.__file__).parent
WRITTEN_AS_A_USER_COULD = [
    *(f"algorithms/{name}" for name in ("fql", "mpo", "pqn", "qmix", "xqc")),
    *(f"algorithms/{name}" for name in ("cql", "crossq", "discrete_sac", "dqn", "impala", "iql", "td3_bc", "tqc")),
    *(f"estimators/{name}" for name in ("discrete", "projected", "quantiles", "traces")),
    *(f"terms/{name}" for name in ("discrete", "distributional", "joint_batch", "offline", "policy_gradient")),
]


@pytest.mark.parametrize("path", WRITTEN_AS_A_USER_COULD)
def test_it_uses_only_public_names(path):
    public = [getattr(module, name) for module in (rlloss, extending, functional, modules) for name in module.__all__]
    nodes = list(ast.walk(ast.parse((PACKAGE / f"{path}.py").read_text())))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_AcceptedKeys", "__init__", "__name__"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlloss"):
            for name in node.names:
                imported = getattr(importlib.import_module(node.module), name.name)
                assert any(imported is each for each in public), name.name
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert node.attr in own


class Weighted(rlloss.Loss):
    class _AcceptedKeys:
        importance = "importance"

    def __init__(self, value):
        super().__init__()
        self.value = value

    def terms(self, ctx):
        value = ctx.run(self.value)["state_value"]
        return {"loss_weighted": ctx.column(self.tensor_keys.importance) * value.square()}

    def reads(self):
        return [self.tensor_keys.importance]

    def trains(self):
        return {"loss_weighted": [self.value]}


def test_plainly_declared_keys_join_those_of_the_base():
    loss, batch = Weighted(value_net()), make_batch(5).set("mine", torch.rand(5, 1))
    loss.set_keys(importance="mine")
    assert loss.tensor_keys.priority_weight == "priority_weight"
    expected = (batch["mine"] * loss.value.module(batch["observation"]).square()).mean()
    assert_close(loss(batch)["loss_weighted"], expected)
    check_loss(loss, batch)


class WithItsOwnNetwork(rlloss.Estimator):
    def __init__(self, network):
        super().__init__(None, gamma=0.5)
        self.network = network

    def next_keys(self):
        return ["observation"]

    def estimate(self, rows):
        value = self.network(self.successors(rows)["observation"]).amax(-1, keepdim=True)
        reward, terminated, gamma = self.transition(rows, value)
        return functional.one_step_return(reward, value, terminated=terminated, gamma=gamma)

    def outputs(self, rows):
        return {**super().outputs(rows), "extra": torch.ones(*rows.shape, 1)}


def test_an_estimator_reads_and_writes_entries_of_its_own():
    estimator, batch = WithItsOwnNetwork(mlp(OBS, 4)), make_batch()
    after = batch["next"]
    expected = after["reward"] + 0.5 * ~after["terminated"] * estimator.network(after["observation"]).amax(-1, True)
    assert ("next", "observation") in estimator.in_keys
    assert_close(estimator(batch)["value_target"], expected)
    assert batch["extra"].all()


def test_reward_streams_take_any_estimator_that_writes_an_advantage():
    actor = gaussian_actor()
    estimators = {"a": rlloss.VTrace(value_net(), actor), "b": rlloss.GAE(value_net())}
    batch = make_batch(actor=actor)
    a, b = (estimator(batch.clone())["advantage"] for estimator in estimators.values())
    assert_close(rlloss.RewardStreams(estimators, weights={"b": 0.5})(batch)["advantage"], a + 0.5 * b)
    with pytest.raises(TypeError, match="writes an advantage"):
        rlloss.RewardStreams({"a": rlloss.OneStepBootstrap(value_net())})
