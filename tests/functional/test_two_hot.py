import pytest
import torch
from torch.testing import assert_close
from torchrl.modules.models import model_based as peer

from rlloss.functional import symexp, symlog, two_hot, two_hot_cross_entropy
from rlloss.functional.two_hot import symmetric_bins, symmetric_mean

BINS = symmetric_bins(255, 20.0)


def test_symexp_inverts_symlog_at_every_scale():
    x = torch.tensor([-1e8, -3.0, -1e-9, 0.0, 1e-9, 0.5, 1e8], dtype=torch.float64)
    assert_close(symlog(x), x.sign() * (1 + x.abs()).log())
    assert_close(symexp(symlog(x)), x, atol=0, rtol=1e-12)


@pytest.mark.parametrize("transform", [symlog, symexp])
def test_the_slope_at_zero_is_one(transform):
    x = torch.tensor([0.0, -0.0], requires_grad=True)
    assert torch.autograd.grad(transform(x).sum(), x)[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("y", "bins", "weights"),
    [(symlog(torch.tensor(1.0)), BINS, [0.5985, 0.4015]), (torch.tensor(1.0), symexp(BINS), [0.6173, 0.3827])],
    ids=["2023", "2025"],
)
def test_one_falls_on_bins_131_and_132(y, bins, weights):
    encoded = two_hot(y, bins.to(y.device))
    assert encoded.nonzero().flatten().tolist() == [131, 132]
    assert_close(encoded[131:133], torch.tensor(weights), atol=1e-4, rtol=0)


def test_beyond_the_range_all_mass_is_on_the_end_bin():
    encoded = two_hot(torch.tensor([-torch.inf, -5.0, 1.0, 5.0]), torch.tensor([-1.0, 0.0, 1.0]))
    assert encoded.tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]]


def test_cross_entropy_and_its_gradient_agree_with_torchrl():
    bins = peer.SymExpTwoHot().bins
    logits = torch.randn(4, 5, 255, requires_grad=True)
    targets = (torch.randn(4, 5, 2) * 10).sinh().requires_grad_()

    ours = two_hot_cross_entropy(logits, targets, bins)
    theirs = torch.stack([peer.two_hot_cross_entropy(logits, y.detach(), bins) for y in targets.unbind(-1)], -1)

    assert_close(ours, theirs)
    gradient, to_targets = torch.autograd.grad(ours.sum(), [logits, targets], allow_unused=True)
    assert_close(gradient, torch.autograd.grad(theirs.sum(), logits)[0])
    assert to_targets is None


def test_a_nan_target_spoils_its_own_row_only():
    errors = two_hot_cross_entropy(torch.zeros(2, 3), torch.tensor([[torch.nan], [0.5]]), torch.arange(3.0))
    assert errors.isnan().flatten().tolist() == [True, False]


def test_targets_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="same leading dimensions"):
        two_hot_cross_entropy(torch.zeros(4, 3), torch.zeros(4), torch.arange(3.0))


@pytest.mark.parametrize("count", [254, 255])
def test_a_uniform_distribution_over_huge_bins_has_mean_exactly_zero(count):
    bins, probs = symexp(symmetric_bins(count, 20.0)), torch.rand(3, count, dtype=torch.float64)
    assert symmetric_mean(torch.full((count,), 1 / count), bins) == 0
    assert_close(symmetric_mean(probs, bins), probs @ bins)
