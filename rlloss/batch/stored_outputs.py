"""What a policy wrote into a batch is data, also if it still carries the graph of the rollout."""

from torch import nn

from rlloss.batch.rows import Rows
from rlloss.plumbing.calls import memory_keys
from rlloss.plumbing.entries import has_graph, map_leaves
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, accepted, as_path
from rlloss.plumbing.torchrl_internals import declared_in_keys, networks_of

_NAMES = {"action": "action", "sample_log_prob": "action_log_prob", "advantage": "advantage"}
_NAMES |= {"value_target": "value_target", "value": "state_value"}


def detach_stored(rows: Rows, loss: nn.Module) -> None:
    """Detach the actions, log-probabilities, values and states. An observation keeps its graph, for an encoder."""
    if not has_graph(rows.batch):
        return
    modules = walk(loss)
    modules += [x for module in modules for network in networks_of(module) for x in walk(network)]
    keys: list[Key] = list(_NAMES.values())
    for module in modules:
        keys += [getattr(module.tensor_keys, name) for name in accepted(module) if name in _NAMES]
        keys += getattr(module, "dist_sample_keys", ()) if declared_in_keys(module) else ()
        keys += memory_keys(module) if declared_in_keys(module) else ()
    paths = [as_path(key) for key in keys if isinstance(key, str | tuple)]

    def is_stored(path: tuple[str, ...]) -> bool:
        return path[-1].endswith("_log_prob") or any(path[: len(each)] == each for each in paths)

    rows.batch = map_leaves(lambda key, x: x.detach() if is_stored(as_path(key)) else x, rows.batch)
