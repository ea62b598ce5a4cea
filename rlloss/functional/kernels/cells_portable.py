"""A GRU's or an LSTM's loop over time in plain PyTorch, for any device. ``rlloss.compiler.cells`` has the shapes."""

import torch
from torch import Tensor


def _gru(inputs: Tensor, hidden: Tensor, state: Tensor, gates: Tensor) -> Tensor:
    reset, update = torch.sigmoid(inputs[:, :2] + hidden[:, :2]).unbind(1)
    new = torch.addcmul(inputs[:, 2], reset, hidden[:, 2]).tanh()
    gates.copy_(torch.stack([reset, update, new, hidden[:, 2]], 1))
    return torch.lerp(new, state, update)


def _lstm(inputs: Tensor, hidden: Tensor, state: Tensor, gates: Tensor) -> Tensor:
    sums = inputs + hidden
    (write, keep, _, show), new = sums.sigmoid().unbind(1), sums[:, 2].tanh()
    cell = torch.addcmul(keep * state[1], write, new)
    squashed = cell.tanh()
    gates.copy_(torch.stack([write, keep, new, show, squashed], 1))
    return torch.stack([show * squashed, cell])


def forward(inputs: Tensor, weight: Tensor, bias: Tensor, stored: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    rows, steps, count, width = inputs.shape
    gates, cell = inputs.new_empty(rows, steps, count + 1, width), _gru if count == 3 else _lstm
    state, states = stored[:, :, 0], []
    for t in range(steps):
        state = torch.where(starts[:, t, None], stored[:, :, t], state)
        hidden = torch.addmm(bias, state[0], weight.T).unflatten(1, (count, width))
        states.append(state := cell(inputs[:, t], hidden, state, gates[:, t]))
    return torch.stack(states, 2), gates


def _gru_backward(grad: Tensor, weight: Tensor, before: Tensor, gates: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    reset, update, new, hidden = gates.unbind(2)
    to_new = (1 - update) * (1 - new * new)
    to_reset, to_update = to_new * hidden * reset * (1 - reset), (before[0] - new) * update * (1 - update)
    factors = torch.stack([to_reset, to_update, to_new, to_reset, to_update, to_new * reset], 2)
    carry, earlier = torch.zeros_like(grad[0, :, 0]), []
    for t in reversed(range(grad.shape[2])):
        total = grad[0, :, t] + carry
        sums = factors[:, t].mul_(total[:, None])
        earlier.append(torch.addmm(total * update[:, t], sums[:, 3:].flatten(1), weight))
        carry = earlier[-1].masked_fill(starts[:, t, None], 0)
    return factors, torch.stack(earlier[::-1], 1)[None]


def _lstm_backward(
    grad: Tensor, weight: Tensor, before: Tensor, gates: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    write, keep, new, show, squashed = gates.unbind(2)
    to_cell = show * (1 - squashed * squashed)
    to_write, to_keep = new * write * (1 - write), before[1] * keep * (1 - keep)
    factors = torch.stack([to_write, to_keep, write * (1 - new * new), squashed * show * (1 - show)], 2)
    carry, earlier = torch.zeros_like(grad[:, :, 0]), []
    for t in reversed(range(grad.shape[2])):
        output, cell = grad[:, :, t] + carry
        cell = torch.addcmul(cell, output, to_cell[:, t])
        sums = factors[:, t].mul_(torch.stack([cell, cell, cell, output], 1))
        earlier.append(torch.stack([sums.flatten(1) @ weight, cell * keep[:, t]]))
        carry = earlier[-1].masked_fill(starts[:, t, None], 0)
    return factors, torch.stack(earlier[::-1], 2)


def backward(grad: Tensor, weight: Tensor, before: Tensor, gates: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    return (_gru_backward if len(grad) == 1 else _lstm_backward)(grad, weight, before, gates, starts)
