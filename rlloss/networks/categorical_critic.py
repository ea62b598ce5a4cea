"""Critics of continuous actions that predict a distribution of returns."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlloss.functional.shapes import widen
from rlloss.networks.ensembles import Backbone
from rlloss.plumbing.calls import read_inputs, run_network
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.entries import put
from rlloss.plumbing.keys import Key


def check_support(support: Tensor) -> Tensor:
    if support.ndim != 1 or len(support) < 2 or not (support.diff() > 0).all():
        raise ValueError(f"support must be two or more increasing numbers, not {support}.")
    return support if support.is_floating_point() else support.float()


class CategoricalCritic(TensorDictModuleBase):
    """Writes logits over a ``support`` of returns, and their mean, which any term reads as an ordinary critic's value.

    ``state_action_value`` is ``[*batch, *agents, members]``, and ``state_action_logits`` has the atoms behind that.

    Args:
        network: Takes the ``in_keys`` and returns a logit for each atom. For several critics, pass a list of such
            networks, or an ``EnsembleMLP`` with as many ``out_features`` as atoms.
        support: The atoms, in increasing order.
        in_keys: The entries that the network takes.

    >>> from tensordict import TensorDict
    >>> from torchrl.modules import MLP
    >>> critics = CategoricalCritic([MLP(4, 11), MLP(4, 11)], torch.linspace(-5, 5, 11))
    >>> out = critics(TensorDict(observation=torch.zeros(5, 3), action=torch.zeros(5, 1), batch_size=[5]))
    >>> out["state_action_value"].shape, out["state_action_logits"].shape
    (torch.Size([5, 2]), torch.Size([5, 2, 11]))
    """

    support: Tensor

    _constants = ("support",)

    def __init__(
        self,
        network: nn.Module | Sequence[nn.Module],
        support: Tensor,
        *,
        in_keys: Sequence[Key] = ("observation", "action"),
    ) -> None:
        super().__init__()
        is_one = isinstance(network, nn.Module) and not isinstance(network, nn.ModuleList)
        self.networks = nn.ModuleList([network] if is_one else network)  # type: ignore[arg-type, list-item]
        if not self.networks or any(isinstance(each, TensorDictModuleBase) for each in self.networks):
            raise TypeError("CategoricalCritic takes one or more plain networks, from tensors to logits.")
        self.in_keys = [in_keys] if isinstance(in_keys, str) else list(in_keys)
        self.out_keys = ["state_action_logits", "state_action_value"]
        self.register_buffer("support", check_support(support).to(device_of(self), copy=True))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs, members = read_inputs(self, tensordict, self.in_keys), []
        for network in self.networks:
            logits = widen(run_network(network, inputs, self.in_keys))
            if logits.shape[-1] != len(self.support):
                raise ValueError(
                    f"The network writes {list(logits.shape)}, and its last size must be the support's "
                    f"{len(self.support)}."
                )
            members.append(logits if any(isinstance(x, Backbone) for x in network.modules()) else logits.unsqueeze(-2))
        logits = torch.cat(members, -2)
        put(tensordict, "state_action_logits", logits)
        put(tensordict, "state_action_value", (logits.softmax(-1) * self.support.to(logits.dtype)).sum(-1))
        return tensordict
