"""The laws on each of TorchRL's losses and estimators, and what they find there, shown again without the kit."""

import copy

import pytest
import torch
from torch.func import functional_call, stack_module_state
from torch.testing import assert_close
from torchrl import objectives
from torchrl.objectives import llm, multiagent, value

from rlloss.testing import as_loss, check_estimator, check_loss
from tests.support import ACT, OBS, gradients
from tests.testing.stock_losses import ESTIMATORS, LOSSES, Net, estimator, trains, transitions

pytestmark = pytest.mark.filterwarnings("ignore:.*(as_list=True|enable_nested_tensor|part of the annotations)")

BUILDERS = LOSSES | ESTIMATORS
QUICK = {"ClipPPOLoss", "DQNLoss", "GAE", "SACLoss", "TD3Loss"}
#: The one law that each of these breaks. A test below shows the fault.
FAULTS = {
    "CISPOLoss": "ratios",
    "GRPOLoss-kl": "padding",
    "TD1Estimator": "discount",
    "TDLambdaEstimator": "discount",
    "VTrace": "ratios",
}
NOT_COVERED = {
    "LossModule": "an abstract class",
    "ValueEstimatorBase": "an abstract class",
    "TD0Estimate": "a deprecated name of TD0Estimator",
    "TD1Estimate": "a deprecated name of TD1Estimator",
    "TDLambdaEstimate": "a deprecated name of TDLambdaEstimator",
}

GRADIENTS = {"finite", "finite_differences", "slope", "broadcast", "repeat"}
TD = GRADIENTS | {"constants", "order", "termination", "time_limit", "bootstrap", "episodes", "extremes"}
TWINS = TD | {"routes", "pessimism"}
SOFT = TWINS | {"entropy", "multipliers", "density"}
SCORED = GRADIENTS | {"constants", "improvement", "extremes"}
ACTOR_CRITIC = SCORED | {"routes", "order", "value_target"}
RETURNS = {"finite", "episodes", "termination", "truncation", "rewards", "discount", "shift", "cuts"}
#: The laws that must have found something to look at. For every other loss, those are ``GRADIENTS``.
APPLY = {
    **dict.fromkeys(["DQNLoss", "DistributionalDQNLoss", "DiscreteCQLLoss", "QMixerLoss", "DDPGLoss"], TD),
    **dict.fromkeys(["TdMpc2Loss", "IQLLoss", "DiscreteIQLLoss"], TD),
    **dict.fromkeys(["SACLoss", "SACLoss-value", "CrossQLoss", "REDQLoss", "CQLLoss", "CQLLoss-lagrange"], SOFT),
    **dict.fromkeys(["TD3Loss", "TD3BCLoss"], TWINS | {"noise", "bounds"}),
    **dict.fromkeys(["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"], ACTOR_CRITIC | {"ratios", "entropy"}),
    **dict.fromkeys(["MAPPOLoss", "IPPOLoss"], ACTOR_CRITIC | {"ratios", "entropy"}),
    **dict.fromkeys(["GRPOLoss", "GRPOLoss-kl", "DAPO", "CISPOLoss"], SCORED | {"ratios", "entropy", "padding"}),
    **dict.fromkeys(["DreamerActorLoss", "DreamerV3ActorLoss"], GRADIENTS | {"entropy", "density"}),
    **dict.fromkeys(ESTIMATORS, RETURNS | {"fixed_point"}),
    "A2CLoss": ACTOR_CRITIC | {"entropy"},
    "DQNLoss-double-masked": TD | {"action_mask"},
    "DiscreteSACLoss": TWINS | {"multipliers"},
    "DistillationLoss": GRADIENTS | {"regularizers"},
    "DreamerV3Loss": TD - {"order"},
    "ExponentialQuadraticCost": {"finite", "broadcast", "order"},  # It has no parameters.
    "FQLLoss": TD - {"repeat", "order"},  # The draws in a scan cannot be made constant.
    "OnlineDTLoss": GRADIENTS | {"entropy", "multipliers", "density"},
    "ReinforceLoss": ACTOR_CRITIC,
    "TQCLoss": SOFT - {"pessimism"},  # It drops quantiles, and takes no minimum.
    "VTrace": RETURNS | {"ratios"},
}


def checked(name, **options):
    torch.manual_seed(0)
    module, batch = BUILDERS[name]()
    if name in ESTIMATORS:
        return check_estimator(module, batch, **options)
    return check_loss(module, batch, trains=trains(module), **options)


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in BUILDERS])
def test_it_keeps_the_laws_but_for_its_known_fault(name):
    broken = [FAULTS[name]] if name in FAULTS else []
    for law in broken:
        with pytest.raises(AssertionError, match=f"fails {law}:"):
            checked(name, only=law)
    assert APPLY.get(name, GRADIENTS) - set(checked(name, skip=broken).held) == set(broken)


def test_every_class_is_covered():
    bases = (objectives.LossModule, value.ValueEstimatorBase)
    exported = {name: x for package in (objectives, multiagent, llm, value) for name, x in vars(package).items()}
    classes = {name for name, x in exported.items() if isinstance(x, type) and issubclass(x, bases)}

    assert classes == {name.partition("-")[0] for name in BUILDERS} | NOT_COVERED.keys()
    assert APPLY.keys() | FAULTS.keys() | QUICK <= BUILDERS.keys()


def own_log_probs(loss, batch):
    return loss.actor_network(batch.copy())["log_probs", "full"]


@pytest.mark.parametrize("ratio", [0.5, 2.0])
def test_cispo_learns_nothing_from_a_clipped_token(ratio):
    loss, batch = LOSSES["CISPOLoss"]()
    log_probs = own_log_probs(loss, batch)
    batch["token_log_prob"] = log_probs.detach() - torch.tensor(ratio).log()
    # The paper clips a constant weight of the log-probability, so that every token keeps a gradient.
    paper = -(min(max(ratio, 0.8), 1.2) * batch["advantage"][..., 0] * log_probs)[batch["completion_mask"]].mean()

    assert all(x.any() for x in gradients(paper, loss.parameters()))
    assert not any(x.any() for x in gradients(loss(batch).loss_objective, loss.parameters()))


def test_grpo_divides_its_divergence_by_the_prompts_and_the_padding_too():
    loss, batch = LOSSES["GRPOLoss-kl"]()
    counts = batch["completion_mask"]
    gap = (batch["ref_log_prob"] - own_log_probs(loss, batch))[counts]
    per_token = (gap.exp() - 1 - gap).mean()

    assert counts.float().mean() < 0.5
    assert_close(loss(batch).kl_to_ref, per_token * counts.float().mean())


def test_vtrace_scores_a_new_sample():
    vtrace, batch = ESTIMATORS["VTrace"]()
    with torch.no_grad():
        batch["action_log_prob"] = vtrace.actor_network.get_dist(batch.copy()).log_prob(batch["action"])
        returns = value.TD1Estimator(gamma=0.9, value_network=vtrace.value_network)(batch.clone())["value_target"]

    def target(batch):
        torch.manual_seed(0)
        return vtrace(batch.clone())["value_target"]

    # On the policy's own data every ratio is 1, and V-trace is the plain return.
    assert (target(batch) - returns).abs().max() > 0.1
    assert torch.equal(target(batch), target(batch.clone().set("action", -batch["action"])))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (value.TD1Estimator, {"gamma": 0.0}),
        (value.TDLambdaEstimator, {"gamma": 0.0, "lmbda": 0.8}),
        (value.TDLambdaEstimator, {"gamma": 0.9, "lmbda": 0.0}),
    ],
)
def test_the_vectorized_returns_raise_at_a_decay_of_zero(kind, options):
    one_step, batch = estimator(value.TD0Estimator)
    with pytest.raises(IndexError):
        kind(value_network=one_step.value_network, **options)(batch)


def test_redq_s_objectives_are_connected_to_weights_that_they_do_not_move():
    loss, batch = LOSSES["REDQLoss"]()
    found = loss(batch)
    for name, others in (("loss_qvalue", loss.actor_network_params), ("loss_actor", loss.qvalue_network_params)):
        # Without a connection, this would raise.
        connected = torch.autograd.grad(found[name], list(others.values(True, True)), retain_graph=True)
        assert not any(x.any() for x in connected)


@pytest.mark.parametrize(("limit", "rises"), [(-100.0, True), (100.0, False)])
def test_cql_s_multiplier_rises_when_its_limit_is_broken(limit, rises):
    loss, batch = LOSSES["CQLLoss-lagrange"]()
    loss.target_action_gap = limit
    (gradient,) = gradients(loss(batch)["loss_alpha_prime"], [loss.log_alpha_prime])

    assert (gradient < 0) == rises


@pytest.mark.parametrize("place", ["target", "actor"])
def test_optimism_is_found_in_critics_under_vmap(place):
    actor, members = Net(OBS, ACT), [Net(OBS + ACT, 1) for _ in range(2)]
    weights, template = stack_module_state(members)[0], copy.deepcopy(members[0])

    def values(*inputs):
        return torch.vmap(lambda own: functional_call(template, own, inputs))(weights)

    def ddpg(batch, hopeful):
        def choose(states, here):
            found = values(states, actor(states))
            return found.amax(0) if here == hopeful else found.amin(0)

        after = batch["next"]
        target = after["reward"] + 0.9 * ~after["terminated"] * choose(after["observation"], "target").detach()
        error = values(batch["observation"], batch["action"]) - target
        return {"loss_qvalue": error.square().mean(), "loss_actor": -choose(batch["observation"], "actor").mean()}

    def check(hopeful):
        loss = as_loss(lambda batch: ddpg(batch, hopeful), [actor, *weights.values()])
        return check_loss(loss, transitions(), only="pessimism")

    assert check(None).held == ["pessimism"]
    with pytest.raises(AssertionError, match="fails pessimism"):
        check(place)


def test_dreamer_v3_sees_the_next_observation_through_a_discrete_state():
    loss, batch = LOSSES["DreamerV3ModelLoss"]()

    def state(observation):
        torch.manual_seed(0)
        return loss(batch.clone().set(("next", "observation"), observation))[1]["next", "state"].round()

    observation = batch["next", "observation"]
    assert torch.equal(state(observation), state(observation + 0.01))
    assert not torch.equal(state(observation), state(-30 * observation))
