import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import OneHotCategorical

from rlloss.modules import GaussianActor
from rlloss.plots import action_distribution, plot_action_distribution
from tests.support import OBS, deterministic_actor, discrete_actor


def states(*shape):
    return TensorDict(observation=torch.randn(*shape, OBS), batch_size=shape)


def test_histograms_follow_the_density_and_clip_at_the_bounds():
    actor, given = GaussianActor(nn.Identity(), OBS, log_std=-0.5), states(2)
    random = torch.get_rng_state()

    found = action_distribution(actor, given, samples=4000, bins=4, action_spec=Bounded(-1.0, 1.0, (OBS,)))

    assert torch.equal(torch.get_rng_state(), random) and list(given.keys()) == ["observation"]
    means, edges = given["observation"].cpu(), torch.tensor([-torch.inf, -0.5, 0, 0.5, torch.inf]).cpu()
    shares = torch.distributions.Normal(means[..., None], actor.log_std[0].exp().item()).cdf(edges).diff()
    torch.testing.assert_close(found.counts / 4000, shares, atol=0.03, rtol=0)
    torch.testing.assert_close(found.deterministic, means)
    assert found.edges.tolist() == [[-1, -0.5, 0, 0.5, 1]] * OBS


@pytest.mark.parametrize("kind", [torch.distributions.Categorical, OneHotCategorical])
def test_a_discrete_action_has_one_bin_for_each_choice(kind):
    actor, given = discrete_actor(kind), states()

    found = action_distribution(actor, given, samples=4000)

    probabilities = actor.get_dist(given).probs.detach().cpu()
    torch.testing.assert_close(found.counts[0] / 4000, probabilities, atol=0.03, rtol=0)
    assert found.deterministic == probabilities.argmax()


def test_a_deterministic_actor_fills_one_bin():
    found = action_distribution(deterministic_actor(), states(), samples=1, bins=5)

    assert found.counts.tolist() == [[0, 0, 1, 0, 0]] * 2


def test_figure_marks_the_deterministic_action_in_each_histogram_and_pair():
    found = action_distribution(GaussianActor(nn.Identity(), OBS), states(), samples=20)

    figure = plot_action_distribution(found)

    assert len(figure.axes) == 6
    assert figure.axes[0].lines[0].get_xdata()[0] == found.deterministic[0]
    assert figure.axes[4].lines[0].get_xydata().tolist() == [found.deterministic[1:].tolist()]
    assert figure.axes[4].collections[0].get_offsets().tolist() == found.samples[:, 1:].tolist()


def test_a_wrong_action_key_is_named():
    with pytest.raises(KeyError, match="action_key"):
        action_distribution(discrete_actor(), states(), action_key="move")
