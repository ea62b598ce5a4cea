import pytest
import torch
from torch import distributions as D
from torch.testing import assert_close

from rlloss.modules import Gaussian, TanhGaussian
from tests.support import seeded


def parameters():
    return torch.randn(5, 2, dtype=torch.float64), torch.rand(5, 2, dtype=torch.float64) + 0.2


def test_the_gaussian_is_pytorchs():
    p, q = parameters(), parameters()
    ours, theirs = Gaussian(*p), D.Independent(D.Normal(*p), 1)
    assert_close(seeded(ours.rsample), seeded(theirs.rsample))
    assert_close(ours.log_prob(q[0]), theirs.log_prob(q[0]))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(D.kl_divergence(ours, Gaussian(*q)), D.kl_divergence(theirs, D.Independent(D.Normal(*q), 1)))


@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_tanh_gaussian_is_pytorchs_transformed_normal(as_tensors):
    loc, scale = parameters()
    limits = (torch.full((2,), -1.0), torch.full((2,), 5.0)) if as_tensors else (-1.0, 5.0)
    ours = TanhGaussian(loc, scale, *limits)
    theirs = D.TransformedDistribution(
        D.Independent(D.Normal(loc, scale), 1), [D.TanhTransform(), D.AffineTransform(2, 3)]
    )
    action, log_prob = seeded(ours.draw)
    assert_close(action, seeded(theirs.rsample))
    assert_close(log_prob, theirs.log_prob(action))
    assert_close(ours.log_prob(action), log_prob)


def test_a_saturated_draw_keeps_its_exact_gradient():
    # Far out, -log(1 - tanh(x)^2) grows as 2|x|.
    loc = torch.tensor([50.0, -50.0], requires_grad=True)
    TanhGaussian(loc, torch.ones(2)).draw()[1].backward()
    assert_close(loc.grad, torch.tensor([2.0, -2.0]))


def test_a_divergence_between_different_bounds_is_refused():
    with pytest.raises(ValueError, match="same action bounds"):
        D.kl_divergence(TanhGaussian(*parameters()), TanhGaussian(*parameters(), high=2.0))


def test_the_listed_attributes_are_all_that_a_distribution_holds():
    for kind in (Gaussian, TanhGaussian):
        assert set(vars(kind(torch.zeros(2), torch.ones(2)))) == set(kind.attributes)
