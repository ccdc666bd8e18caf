import subprocess
import sys

# A cluster's image has torch and pydantic, and may lack every other dependency of ours.
SCRIPT = """
import sys
import torch
from pydantic import BaseModel, Field

allowed = {name.partition(".")[0] for name in sys.modules} | set(sys.stdlib_module_names) | {"fgrpo"}
allowed -= {"numpy", "filelock", "jinja2", "sympy", "tqdm", "yaml"}  # torch imports some if it finds them

class Blocker:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in allowed and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(name)

for name in [name for name in sys.modules if name.partition(".")[0] not in allowed]:
    sys.modules[name] = None
sys.meta_path.insert(0, Blocker())

import fgrpo
from fgrpo.integrations._advantages import HostBatch, HostEstimator, host_settings

rewards = torch.tensor([1.0, 0, 0, 0])
batch = HostBatch(rewards, torch.zeros(4, dtype=int), rewards, rewards, torch.ones(4))
print(HostEstimator(host_settings(1, advantage="maxrl"), None, "")(batch).metrics["weight"])
print(round(fgrpo.advantages(rewards[None], 1)[0, 0].item(), 3))
try:
    import fgrpo.storage.folders
except ImportError:
    print("blocked")
"""


def test_the_plug_ins_advantage_code_needs_only_torch_and_pydantic():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["0.75", "1.125", "blocked"], done.stderr
