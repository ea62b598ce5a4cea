import gc
import weakref

from torch import nn

from rlloss.plumbing.selections import Selection


def test_a_selection_follows_the_tree_and_keeps_no_module_alive():
    select = Selection(lambda module: isinstance(module, nn.Linear))
    root = nn.Sequential(nn.Sequential(first := nn.Linear(1, 1)))
    assert select(root) == select(root) == [first]
    root[0].append(second := nn.Linear(1, 1))
    del root[0][0]
    assert select(root) == [second]
    alive = weakref.ref(root)
    del root
    gc.collect()
    assert alive() is None
