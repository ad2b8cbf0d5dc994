"""Times steady steps through `antiphon train`: generation, rewards, ledger, training and refit.

python benchmarks/step_time.py text
python benchmarks/step_time.py smol --trl other-environment/bin/python
python benchmarks/step_time.py speech --backbone '{"num_hidden_layers": 18}' rollout.group=16
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import yaml
from workloads import WORKLOADS

WARM_UP_STEPS = 2


def gpu_gib() -> float:
    """What all processes together hold, as the driver counts it."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) / 1024


def start(command: list[str]) -> subprocess.Popen[bytes]:
    """SIGINT stops it with no checkpoint. In the background it would inherit that as ignored."""
    return subprocess.Popen(
        command, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    )


def trl_seconds(arguments: argparse.Namespace, folder: Path) -> float:
    """TRL is given the settings that the run ended up with, overrides included."""
    settings = yaml.safe_load((folder / "run/config.yaml").read_text())
    (folder / "resolved.json").write_text(json.dumps(settings))
    script, steps = Path(__file__).with_name("trl_step.py"), 1 + arguments.steps
    printed = subprocess.check_output([arguments.trl, script, folder / "resolved.json", str(steps)])
    return median(json.loads(printed.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after the warm-up")
    parser.add_argument("--backbone", type=json.loads, default={}, help="config keys to change")
    parser.add_argument("--prompt-tokens", type=int)
    parser.add_argument("--trl", metavar="PYTHON", help="then times TRL too, with this interpreter")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = WORKLOADS[arguments.workload](folder, arguments.backbone, arguments.prompt_tokens)
        # The run is stopped in its stride, so that no step is a last one, with less to overlap.
        recipe |= {"output": str(folder / "run"), "steps": 10**6, "checkpoint": {"every": 10**6}}
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        command = [sys.executable, "-m", "antiphon", "train", str(folder / "recipe.yaml")]
        metrics, lines, peak, began = folder / "run/metrics.jsonl", [], 0.0, time.monotonic()
        with start([*command, *arguments.overrides]) as run:
            while len(lines) < WARM_UP_STEPS + arguments.steps:
                if run.poll() is not None:
                    sys.exit(run.returncode)
                time.sleep(0.5)
                peak = max(peak, gpu_gib())
                lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            elapsed = time.monotonic() - began
            run.send_signal(signal.SIGINT)
        beside = {"trl_seconds": trl_seconds(arguments, folder)} if arguments.trl else {}
    steps = list(map(json.loads, lines))
    steady = steps[WARM_UP_STEPS:]
    result = {key: median(s[key] for s in steady) for key in steady[0] if key.endswith("seconds")}
    result |= {
        "slowest_seconds": max(step["seconds"] for step in steady),
        "start_and_warm_up_seconds": elapsed - sum(step["seconds"] for step in steady),
        "first_step_seconds": steps[0]["seconds"],
        "peak_gpu_gib": peak,
        **beside,
        **{key: steady[-1][key] for key in steady[-1] if key.startswith("logprob_gap")},
    }
    print(json.dumps({key: float(f"{value:.4g}") for key, value in result.items()}))


if __name__ == "__main__":
    main()
