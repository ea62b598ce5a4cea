"""QMIX, FQL and TD-MPC2 give TorchRL's values and gradients on the same weights and draws, except where it is wrong."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MultiAgentMLP, QValueModule, SafeSequential, TdMpc2Planner, VDNMixer
from torchrl.modules.models.tdmpc2 import _TdMpc2PolicyPrior
from torchrl.objectives.multiagent import QMixerLoss

import rlloss
from rlloss.modules import PlanningPolicy
from rlloss.plumbing.constant_draws import ConstantDraws
from tests.algorithms.test_torchrl_parity import by_name, stacked, stock_gradients
from tests.contract.cases.control import AGENTS, CHOICES, flow_networks, latent_networks, team_batch, team_networks
from tests.contract.test_refusals import one_walk
from tests.peers import _with_weights_of
from tests.support import ACT, OBS, gradients, make_batch, mlp, seeded

MASK = ("collector", "mask")


def team(vdn):
    network = MultiAgentMLP(OBS, CHOICES, AGENTS, centralized=False, share_params=False, num_cells=8, depth=1)
    written = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    choice = QValueModule("categorical", written[1], ("agents", "action_mask"), written)
    q = SafeSequential(TensorDictModule(network, [("agents", "observation")], written[1:2]), choice)
    added = TensorDictModule(VDNMixer(AGENTS, "cpu"), written[2:], ["chosen_action_value"])
    mixer = added if vdn else team_networks()[1]
    stock = QMixerLoss(*copy.deepcopy((q, mixer)), action_space="categorical")
    stock._has_update_associated = dict.fromkeys(stock._has_update_associated, True)
    stock.make_value_estimator(gamma=0.9)
    return rlloss.QMixLoss(q, None if vdn else mixer, gamma=0.9), stock


@pytest.mark.parametrize("vdn", [False, True], ids=["qmix", "vdn"])
def test_qmix(vdn):
    (ours, stock), batch = team(vdn), team_batch()
    pairs = [(ours["qvalue"].critics, stock.local_value_network_params)]
    pairs += [] if vdn else [(ours["qvalue"].mixer, stock.mixer_network_params)]
    for network, params in pairs:  # So that the targets differ.
        for p in (*network.parameters(), *params.values(True, True)):
            p.data *= 1.5

    found, expected = ours(batch.clone())["loss_qvalue"], stock(batch.clone())["loss"]

    assert_close(found, expected)
    for network, params in pairs:
        assert_close(gradients(found, by_name(network)), stock_gradients(expected, params))


def test_torchrls_qmix_counts_masked_rows():
    (ours, stock), batch = team(vdn=False), team_batch(8)
    padded, expected = batch.clone().set(MASK, torch.arange(8) < 5), stock(batch[:5].clone())["loss"]
    assert_close(ours(padded.clone())["loss_qvalue"], expected)
    assert_close(stock(padded)["loss"], stock(batch)["loss"])
    assert not torch.isclose(stock(padded)["loss"], expected)


def test_qmix_refuses_a_mask_of_single_agents():
    batch = team_batch(3).set(MASK, torch.tensor([[True, True], [True, False], [False, False]]))
    with pytest.raises(rlloss.BatchError, match=r"single agents.*row \[1\]"):
        rlloss.QMixLoss(*team_networks())(batch)


def fql(encoded=False, aggregate="mean", normalize=False, **bounds):
    flow, actor, twins = flow_networks(**bounds)
    if encoded:
        flow.in_keys[0] = actor.in_keys[0] = "features"
        flow, actor = (
            TensorDictSequential(TensorDictModule(mlp(OBS, OBS), ["observation"], ["features"]), x)
            for x in (flow, actor)
        )
    networks = copy.deepcopy((flow, actor, twins.members[0]))
    stock = objectives.FQLLoss(*networks, q_aggregation=aggregate, normalize_q_loss=normalize)
    ours = rlloss.FQLLoss(flow, actor, twins, aggregate=aggregate, normalize=normalize)
    return ours, _with_weights_of(stock, twins.members), (flow, actor, twins)


@pytest.mark.parametrize("options", [{}, {"aggregate": "min", "normalize": True, "encoded": True}], ids=str)
def test_fql(options):
    (ours, stock, (flow, actor, twins)), batch = fql(**options), make_batch()
    batch["noise"] = batch["next", "noise"] = torch.ones_like(batch["action"])  # Neither may read it.

    found, expected = seeded(ours, batch.clone()), seeded(stock, batch.clone())

    assert_close(found.select(*ours.out_keys).to_dict(), expected.select(*stock.out_keys).to_dict())
    for name, mine, params in (
        ("loss_flow", gradients(found["loss_flow"], by_name(flow)), stock.flow_policy_params),
        ("loss_actor", gradients(found["loss_actor"], by_name(actor)), stock.actor_network_params),
        ("loss_qvalue", stacked(found["loss_qvalue"], twins.members), stock.qvalue_network_params),
    ):
        assert_close(list(mine), list(stock_gradients(expected[name], params)))


def test_fql_refuses_a_log_beyond_its_policies_bounds():
    with pytest.raises(rlloss.BatchError, match="outside the bounds"):
        fql(low=-0.1, high=0.1)[0](make_batch())


def test_torchrls_fql_clamps_to_one_whatever_the_actors_bounds():
    (ours, stock, (_, actor, twins)), batch = fql(low=-3.0, high=3.0), make_batch()
    for last in (actor.module.network[-1], stock.actor_network.module.network[-1]):
        last.weight.data.zero_(), last.bias.data.fill_(2.0)

    def value_at(action):
        return twins(batch.clone().set("action", torch.full((2, 6, ACT), action)))["state_action_value"].mean()

    assert_close(ours(batch.clone())["actor/q"], value_at(2.0))
    assert_close(-stock(batch.clone())["q_loss"].mean(), value_at(1.0))


def tdmpc2(kind=objectives.TdMpc2Loss):
    model, prior, ensemble = latent_networks()
    # Values far enough apart to move their scale, and unlike their targets.
    for p in (*ensemble.q_params.parameters(), *model.encoder.parameters()):
        p.data *= 6
    theirs = TensorDictModule(_TdMpc2PolicyPrior(prior.module.network, -10.0, 2.0), prior.in_keys, prior.out_keys)
    ours = rlloss.TDMPC2Loss(model, prior, ensemble, gamma=0.9, entropy_coeff=0.1)
    return ours, kind(model, theirs, ensemble, discount=0.9, entropy_coef=0.1)


def sequences(count=8):
    batch = one_walk(make_batch(count, 3))
    batch["next", "terminated"][0, -1] = batch["next", "done"][0, -1] = True
    return batch


def test_tdmpc2s_model_terms():
    (ours, stock), batch = tdmpc2(), sequences()
    found, expected = seeded(ours, batch.clone()), seeded(stock, batch.clone())
    for name in stock.out_keys:
        assert_close(found[name], expected[name])
        assert_close(*(gradients(out[name], ours.trained_parameters()) for out in (found, expected)))


def test_tdmpc2s_actor_and_its_scale():
    (ours, stock), batch = tdmpc2(), sequences()
    for _ in range(2):
        with ConstantDraws():  # It draws for its states in another layout.
            found = ours(batch.clone())
            expected, metrics = stock.actor_loss_from_latents(stock.model_loss(batch)[1]["actor_latents"])
    assert metrics["pi_scale"] > 1
    assert_close([found["loss_actor"], found["actor/scale"]], [expected, metrics["pi_scale"][0]])
    assert_close(*(gradients(x, ours.trained_parameters()) for x in (found["loss_actor"], expected)))


def test_the_prior_is_torchrls():
    ours, stock = tdmpc2()
    rows = TensorDict(latent=torch.randn(5, 4), batch_size=[5])
    priors = ours["actor"].unroll.estimator.prior, stock.policy_prior
    assert_close(*(seeded(prior, rows.clone()).to_dict() for prior in priors))


def test_an_unroll_restarts_at_a_cut_and_torchrls_runs_into_the_next_episode():
    (ours, stock), batch = tdmpc2(), one_walk(make_batch(4, 3))
    batch["next", "truncated"][:, 0] = batch["next", "done"][:, 0] = True
    batch["next", "observation"][:, 0] = torch.randn(4, OBS)

    def theirs(rows):
        stock.horizon = rows.shape[-1]
        return stock(rows)["loss_consistency"] * rows.shape[-1] / 3

    expected = theirs(batch[:, :1]) + theirs(batch[:, 1:])
    assert_close(ours(batch.clone())["loss_consistency"], expected)
    assert not torch.isclose(theirs(batch), expected, rtol=0.01)


def test_long_sequences_are_unrolled_a_horizon_at_a_time():
    (ours, stock), batch = tdmpc2(), one_walk(make_batch(2, 6))
    assert_close(ours(batch.clone())["loss_consistency"], stock(batch.reshape(4, 3))["loss_consistency"])


def test_update_targets_moves_the_ensembles_own_targets():
    ours, stock = tdmpc2()
    expected = copy.deepcopy(stock.q_ensemble)
    expected.soft_update_target(0.25)
    ours.update_targets(0.25)
    assert_close(stock.q_ensemble.state_dict(), expected.state_dict())


def test_tdmpc2_refuses_what_its_planner_could_not_use():
    loss, batch = tdmpc2()[0], sequences()
    with pytest.raises(rlloss.BatchError, match="Rescale the actions"):
        loss(batch.clone().set("action", 2 * batch["action"]))
    with pytest.raises(ValueError, match="span several steps"):
        loss(batch.clone().set("steps_to_next_obs", torch.full(batch.shape, 2)))
    model, prior, ensemble = latent_networks()
    model.done_head = TensorDictModule(nn.Identity(), ["latent"], ["done"])
    with pytest.raises(ValueError, match="done_head"):
        rlloss.TDMPC2Loss(model, prior, ensemble)


@pytest.mark.parametrize("exploration", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
def test_the_planning_policy_acts_as_the_planner(exploration):
    planner = TdMpc2Planner(*latent_networks(), num_samples=12, num_elites=3, num_pi_trajs=2, iterations=2)
    rows = TensorDict(observation=torch.randn(2, OBS), is_init=torch.tensor([[True], [False]]), batch_size=[2])
    before = torch.rand(2, 3, ACT)
    with set_exploration_type(exploration):
        found = seeded(PlanningPolicy(planner), rows.clone().set("plan", before))
        expected = seeded(planner, rows.clone().set(planner.prev_mean_key, before))
    assert_close([found["action"], found["next", "plan"]], [expected["action"], expected[planner.next_prev_mean_key]])
