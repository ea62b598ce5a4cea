"""TorchRL's recurrent modules in a traced update, on the device."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import GRUModule, LSTMModule, ValueOperator

import rlloss
from rlloss.compiler import cells
from rlloss.functional.kernels import cells_portable
from tests.contract.cases.core import with_starts
from tests.support import OBS, make_batch, seeded


@pytest.mark.parametrize("options", [{"compile": "replay"}, {"cudagraphs": True}], ids=["replayed", "captured"])
@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_a_traced_update_never_waits_and_equals_the_eager_one_on_the_cpu(
    kind, options, replays, simulated, monkeypatch
):
    # The stand-in runs an operator on the host, and lacks the CUDA kernels of nn.GRU that the first, eager call needs.
    monkeypatch.setattr(cells, "_kernels", lambda x: cells_portable)

    def train(device, options):
        core = kind(OBS, 8, num_layers=2, python_based=simulated, in_key="observation", out_key="hidden")
        value = TensorDictSequential(core, ValueOperator(nn.Linear(8, 1), ["hidden"])).to(device)
        loss = rlloss.FittedValueLoss(value, rlloss.LambdaReturn(rlloss.Target(value))).to(device)
        update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), 0.3, **options)
        for step in range(3):
            batch = with_starts(make_batch(3, 6 + step)[:, step:].clone()).to(device)
            try:
                torch.cuda.set_sync_debug_mode("error" if step else "default")
                update(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [x.detach().cpu() for x in loss.parameters()]

    assert_close(seeded(train, "cuda:0", options), seeded(train, "cpu", {}), atol=1e-3, rtol=1e-3)
    assert len(replays) == 2 * ("cudagraphs" in options)


@pytest.mark.parametrize("count", [3, 4], ids=["gru", "lstm"])
def test_the_loop_itself_can_be_captured(count):
    def both_passes(*tensors):
        _, weight, _, stored, starts = tensors
        after, gates = cells_portable.forward(*tensors)
        return after, *cells_portable.backward(after, weight, stored, gates, starts)

    def draw():
        shapes = [(2, 5, count, 4), (count * 4, 4), (count * 4,), (count - 2, 2, 5, 4)]
        return *map(torch.randn, shapes), (torch.rand(2, 5) < 0.3) | (torch.arange(5) == 0)

    fixed, graph, later = [x.to("cuda:0") for x in draw()], torch.cuda.CUDAGraph(), draw()
    both_passes(*fixed)
    with torch.cuda.graph(graph):
        results = both_passes(*fixed)
    for x, new in zip(fixed, later, strict=True):
        x.copy_(new)
    graph.replay()
    assert_close([x.cpu() for x in results], list(both_passes(*later)), atol=1e-4, rtol=1e-4)
