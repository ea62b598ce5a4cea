import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from rlloss.functional.categorical import categorical_entropy, categorical_kl, draw_one_hot, mixed_softmax
from tests.support import gradients


@pytest.mark.parametrize("classes", [3, 32])
def test_one_percent_of_the_probability_is_uniform(classes):
    logits = torch.randn(2, 4, classes) * 30
    assert_close(mixed_softmax(logits, 0.01), 0.99 * logits.softmax(-1) + 0.01 / classes)


def test_samples_are_one_hot_with_the_right_frequencies():
    probs = torch.tensor([0.0, 0.1, 0.6, 0.3])
    samples = draw_one_hot(probs.expand(20_000, 4))
    assert ((samples == 0) | (samples == 1)).all() and (samples.sum(-1) == 1).all()
    assert_close(samples.mean(0), probs, atol=0.012, rtol=0)
    assert draw_one_hot(probs, mode=True).tolist() == [0, 0, 1, 0]


def test_a_sample_has_the_gradient_of_its_probabilities():
    probs, weights = torch.rand(5, 3).softmax(-1).requires_grad_(), torch.randn(5, 3)
    assert_close(gradients((draw_one_hot(probs) * weights).sum(), [probs])[0], weights)
    assert not draw_one_hot(probs, straight_through=False).requires_grad


def test_divergence_and_entropy_are_summed_over_the_groups():
    p, q = torch.randn(2, 5, 4, 3).softmax(-1)
    p[0, 0] = torch.tensor([1.0, 0.0, 0.0])
    assert_close(categorical_kl(p, q), kl_divergence(Categorical(p), Categorical(q)).sum(-1))
    assert_close(categorical_entropy(p), Categorical(p).entropy().sum(-1))
