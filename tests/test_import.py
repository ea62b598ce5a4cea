import subprocess
import sys

PROBE = """
import random, sys, warnings
import numpy, torch, torchrl.objectives, torchrl.modules, torchrl.data, torchrl.envs

def settings():
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_rng_state().tolist(),
        torch.distributions.Distribution._validate_args, random.getstate(), list(warnings.filters),
    )

loaded, before = set(sys.modules), settings()
import rlloss
heavy = {"numba", "triton", "gymnasium", "matplotlib", "hypothesis", "pytest", "h5py", "minari", "tyro", "torchmetrics"}
print(sorted(heavy & {name.partition(".")[0] for name in set(sys.modules) - loaded}), settings() == before)
"""


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    result = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[] True"
