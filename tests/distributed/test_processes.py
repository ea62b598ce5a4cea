import pytest
import torch

from rlloss.training.processes import Processes
from tests.distributed.launch import on_two_ranks


def exchange(rank):
    processes, groups = Processes("cpu"), []
    for name in ("all_gather_object", "gather_object"):
        send = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *args, send=send: groups.append(args[-1]) or send(*args))
    found = processes.gather(rank), processes.gather_on_first(10 + rank)
    apart = [group is not torch.distributed.group.WORLD and group.name() == "gloo" for group in groups]
    processes.close()
    return *found, apart


@pytest.mark.slow
def test_objects_travel_in_a_gloo_group_of_their_own_and_large_ones_only_to_the_first():
    assert on_two_ranks(exchange) == [([0, 1], [10, 11], [True, True]), ([0, 1], [], [True, True])]
