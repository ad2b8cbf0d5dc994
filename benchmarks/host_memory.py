"""The peak memory of each process while a large model is loaded, refitted, saved and exported.

python benchmarks/host_memory.py 12 30

Each number is a count of layers of Higgs 4B's width. The run is on the CPU, with LoRA.
"""

import json
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from workloads import HIGGS_4B, text

from runtime.families import checkpoint, load_family

_WATCHED = {
    "driver": "-m antiphon train",
    "trainer": "^ray::RayTrainWorker",
    "engine": "ServeReplica:.*-policy-0",
    "weight sync": "^ray::WeightSync",
    "export": "-m antiphon export",
}


def peaks(*arguments: object) -> dict[str, float]:
    """In GiB, as the kernel counts them, mapped files included."""
    found = {}
    command = psutil.Popen([sys.executable, "-m", "antiphon", *map(str, arguments)])
    while command.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):  # A process has ended.
            for process in (command, *command.children(recursive=True)):
                for name, pattern in _WATCHED.items():
                    if re.search(pattern, " ".join(process.cmdline())):
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 2**20
                        found[name] = max(found.get(name, 0), round(peak, 1))
        time.sleep(0.2)
    assert command.returncode == 0
    return found


def measure(folder: Path, layers: int) -> dict[str, float]:
    recipe = text(folder, HIGGS_4B | {"num_hidden_layers": layers}, 2)
    family = load_family(str(folder / "model"))
    draw = checkpoint.random_weights(0, torch.device("cpu"))
    weights = ((weight.name, draw(weight).bfloat16()) for weight in family.weights)
    checkpoint.save_model(family, weights, folder / "stored")
    recipe |= {
        "model": {"path": "stored", "dtype": "bfloat16"},
        "rollout": {"prompts": 1, "group": 2, "max_length": 1},
        "train": {"lora": 8, "recompute": True},
        "device": "cpu",
        "steps": 1,
        "output": str(folder / "run"),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return {
        "model": round(2 * checkpoint.parameter_count(family) / 2**30, 1),
        **peaks("train", folder / "recipe.yaml"),
        **peaks("export", folder / "run", folder / "export"),
    }


if __name__ == "__main__":
    for given in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name:
            print(json.dumps(measure(Path(name), int(given))), flush=True)
