"""A policy whose steps are compiled."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torchrl.modules import recurrent_mode

from rlloss.compiler.graph import Groups, Options
from rlloss.compiler.traced import Traced
from rlloss.functional.ranks import alone
from rlloss.plumbing.calls import call
from rlloss.plumbing.entries import fetch, new_batch, put, scratch
from rlloss.plumbing.faults import Flag, cause_of, report


class CompiledPolicy(TensorDictModuleBase):
    """Acts as ``policy`` does, with its present weights and without gradient."""

    def __init__(self, policy: Any, *, insists: bool = True) -> None:
        super().__init__()
        self.policy, self.in_keys, self.out_keys = policy, policy.in_keys, policy.out_keys
        options = Options("the policy", compile=True, lent=("code",), insists=insists)
        self._traced = Traced(self._act, self._recorded, self._roots, options)

    def _roots(self) -> list[Any]:
        return [self.policy]

    @torch.no_grad()
    def _act(self, inputs: TensorDictBase) -> Groups:
        result = call(self.policy, scratch(inputs))
        return {"results": {key: fetch(result, key) for key in self.out_keys}}

    def _recorded(self, inputs: TensorDictBase) -> Groups:
        with Flag("The policy") as flag, alone():
            groups = self._act(inputs)
            device = next(iter(groups["results"].values())).device
            return groups | ({"code": {tuple(flag.causes): flag.code(device)}} if flag.checks else {})

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = {key: x for key in self.in_keys if (x := fetch(tensordict, key)) is not None}
        groups = self._traced(new_batch(inputs, tensordict.batch_size), (interaction_type(), recurrent_mode()))
        for causes, code in groups.get("code", {}).items():
            report(code, "The policy", causes, partial(cause_of, causes))
        for key, x in groups["results"].items():
            put(tensordict, key, x)
        return tensordict
