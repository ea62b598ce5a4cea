import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.modules import MLP, ValueOperator

import rlloss
from rlloss.plumbing.calls import call
from rlloss.plumbing.mlps import run_perceptrons
from tests.support import ACT, OBS, make_batch

KEY = "state_action_value"


def member(width=8, **options):
    return ValueOperator(MLP(OBS + ACT, 1, num_cells=[width], **options), ["observation", "action"])


MEMBERS = {
    "one": lambda: [member()],
    "two": lambda: [member(), member(5)],
    "five alike": lambda: [member() for _ in range(5)],
    "no last bias": lambda: [member(bias_last_layer=False) for _ in range(4)],
    "other slopes": lambda: [
        member(activation_class=nn.LeakyReLU, activation_kwargs={"negative_slope": i / 4}) for i in range(4)
    ],
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", MEMBERS)
def test_perceptrons_give_the_values_and_gradients_of_their_own_calls(name, frozen):
    members, batch = MEMBERS[name](), make_batch(2, 3)
    critics = rlloss.Ensemble(members) if len(members) > 1 else members[0]
    inputs = [batch["action"].requires_grad_(), *critics.parameters()]
    assert run_perceptrons(members, batch) is not None

    def gradients(values):
        return torch.autograd.grad(values.sin().sum(), inputs, materialize_grads=True)

    expected = torch.cat([each(batch.copy())[KEY] for each in members], -1)
    found = call(rlloss.frozen(critics) if frozen else critics, batch.copy())[KEY]
    assert_close(found, expected)
    action, *weights = gradients(expected)
    assert_close(gradients(found), (action, *(torch.zeros_like(x) if frozen else x for x in weights)))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("where", ["members.1", "members.1.module", "members.1.module.0", "members.1.module.1", ""])
def test_a_hook_anywhere_in_a_frozen_ensemble_runs(where, count):
    critics, calls = rlloss.Ensemble(member() for _ in range(count)), []
    critics.get_submodule(where).register_forward_hook(lambda *_: calls.append(where))
    call(rlloss.frozen(critics), make_batch())
    assert calls == [where]


@pytest.mark.parametrize("count", [2, 4])
def test_an_ensemble_uses_the_weights_that_a_functional_call_lends_it(count):
    critics, other = (rlloss.Ensemble(member() for _ in range(count)) for _ in range(2))
    with TensorDict.from_module(other).data.to_module(critics, preserve_module_state=False):
        found = critics(batch := make_batch())[KEY]
    assert_close(found, torch.cat([each(batch.copy())[KEY] for each in other.members], -1))
