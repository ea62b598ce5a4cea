import math

import pytest
import torch
from torch.testing import assert_close

from rlloss.functional import explained_variance, gradient_norm, standardize, summary


def test_masked_statistics_equal_those_of_the_selected_rows():
    x, mask = torch.randn(9, 2), torch.arange(9) % 3 > 0
    kept, padded = x[mask], torch.where(mask[:, None], x, torch.nan)
    assert_close(
        summary(padded, mask=mask), {"mean": kept.mean(), "std": kept.std(), "min": kept.min(), "max": kept.max()}
    )
    assert_close(standardize(padded, mask)[mask], (kept - kept.mean()) / kept.std())
    assert_close(explained_variance(0.5 * padded, padded, mask), torch.tensor(0.75))


@pytest.mark.parametrize("masked", [False, True])
def test_equal_elements_standardize_to_exactly_zero(masked):
    assert not standardize(torch.full((777,), 1234.567), torch.arange(777) > 0 if masked else None).any()


def test_an_empty_selection_and_a_constant_target_give_nan():
    assert all(math.isnan(value) for value in summary(torch.ones(3), mask=torch.zeros(3, dtype=torch.bool)).values())
    assert explained_variance(torch.randn(3), torch.ones(3)).isnan()


def test_the_gradient_norm_covers_all_parameters():
    layer = torch.nn.Linear(1, 1)
    layer(torch.full((1,), 0.75)).backward()
    assert_close(gradient_norm(layer.parameters()), torch.tensor(1.25))
