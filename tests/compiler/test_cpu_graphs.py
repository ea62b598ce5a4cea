import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlloss.compiler import arena, cpu_graphs

pytestmark = pytest.mark.skipif("config.getoption('--device') != 'cpu'", reason="a GPU has CUDA graphs")


def step(x, total):
    noisy = (x + torch.randn(3, 2)).relu()
    total.add_(noisy.T @ noisy)
    return [noisy.sum(0), *total.max(0), torch.rand_like(x)]


def test_a_capture_repeats_its_function_on_new_values_and_draws():
    x, total, expected_total = torch.randn(3, 2), torch.zeros(2, 2), torch.zeros(2, 2)
    state = torch.get_rng_state()
    captured = cpu_graphs.capture(step, [x, total])
    assert not total.any() and torch.get_rng_state().equal(state)
    for seed in range(3):
        x.normal_()
        torch.manual_seed(seed)
        expected = step(x, expected_total)
        torch.manual_seed(seed)
        captured.replay()
        assert_close([*captured.outputs, total], [*expected, expected_total], atol=0, rtol=0)


def test_autograd_notices_what_a_replay_changes():
    total, weight = torch.zeros(2, 2), torch.ones(2, 2, requires_grad=True)
    captured = cpu_graphs.capture(step, [torch.randn(3, 2), total])
    product = (weight * total).sum()
    captured.replay()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_work_that_a_capture_cannot_hear_leaves_the_function_as_it_is():
    x = torch.ones(3)
    array = x.numpy()

    def hidden(x):
        array[0] += 1
        return [x * 2]

    assert cpu_graphs.capture(hidden, [x]) is None
    assert cpu_graphs.capture(lambda x: [x * x.sum().item()], [x]) is None
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_INPUT_BYTES"])
def test_a_large_function_is_not_captured(limit, monkeypatch):
    monkeypatch.setattr(cpu_graphs, limit, 1000)
    assert cpu_graphs.capture(lambda x: [x * 2], [torch.ones(250)]) is not None
    assert cpu_graphs.capture(lambda x: [x * 2], [torch.ones(251)]) is None


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_tensors_that_are_alive_together_share_no_memory(described):
    tensors = [torch.empty(size + 1)[1:] for size, *_ in described]
    uses = [[x for x, (_, *times) in zip(tensors, described, strict=True) if time in times] for time in range(6)]
    arena.pack(uses, set(map(arena.address, tensors)))
    for (a, (_, *first)), (b, (_, *second)) in itertools.combinations(zip(tensors, described, strict=True), 2):
        if min(first) <= max(second) and min(second) <= max(first):
            a.fill_(1), b.fill_(2)
            assert (a == 1).all()


def test_a_chain_needs_the_memory_of_two_links():
    links = [torch.empty(64) for _ in range(9)]
    assert len(arena.pack([list(pair) for pair in itertools.pairwise(links)], set(map(arena.address, links)))) == 512
