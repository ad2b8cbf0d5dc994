"""Times steady steps through `antiphon train`: generation, rewards, ledger, training and refit.

python benchmarks/step_time.py text --beside sglang_generate=sglang/bin/python
python benchmarks/step_time.py smol --beside trl_step=trl/bin/python
python benchmarks/step_time.py speech --backbone '{"num_hidden_layers": 18}' rollout.group=16

Each `--beside` then times a program of `baselines/` on the same work. Arguments for it may follow
its interpreter, inside the quotes.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean, median
from typing import Any

from workloads import WORKLOADS

from runtime.recipe import load_recipe

# Loopback, and the allocator's settings that our own workers have.
_FOR_BASELINES = {
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "SGLANG_HOST_IP": "127.0.0.1",
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_TOP_PAD_": str(2**26),
    "MALLOC_MMAP_MAX_": "0",
}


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


def time_run(folder: Path, overrides: list[str], timed: int) -> dict[str, Any]:
    """Also writes what the timed steps did, for the baselines."""
    settings = load_recipe(folder / "recipe.yaml", overrides)
    # While the first step compiles, later ones are sampled ahead. That lead has to be used up.
    warm_up = 2 + 2 * settings.rollout.max_staleness
    command = [sys.executable, "-m", "antiphon", "train", str(folder / "recipe.yaml"), *overrides]
    metrics, lines, peak, began = folder / "run/metrics.jsonl", [], 0.0, time.monotonic()
    with start(command) as run:
        while len(lines) < warm_up + timed:
            if run.poll() is not None:
                sys.exit(run.returncode)
            time.sleep(0.5)
            peak = max(peak, gpu_gib())
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        elapsed = time.monotonic() - began
        run.send_signal(signal.SIGINT)
    steps = list(map(json.loads, lines))
    steady = steps[warm_up:]
    samples = list(map(json.loads, (folder / "run/samples.jsonl").read_text().split("\n")[:-1]))
    lengths = [[s["length"] for s in samples if s["step"] == step["step"]] for step in steady]
    work = {"settings": settings.model_dump(mode="json"), "lengths": lengths}
    (folder / "work.json").write_text(json.dumps(work))
    result = {key: fmean(s[key] for s in steady) for key in steady[0] if key.endswith("seconds")}
    return result | {
        "slowest_seconds": max(step["seconds"] for step in steady),
        "start_and_warm_up_seconds": elapsed - sum(step["seconds"] for step in steady),
        "first_step_seconds": steps[0]["seconds"],
        "samples_per_second": steady[0]["samples"] / result["seconds"],
        "median_length": median(chain(*lengths)),
        "peak_gpu_gib": peak,
        **{key: max(s.get(key, 0) for s in steps) for key in steps[0] if "logprob_gap" in key},
    }


def time_baseline(folder: Path, given: str) -> dict[str, Any]:
    name, _, command = given.partition("=")
    python, *more = shlex.split(command) or [sys.executable]
    program = Path(__file__).with_name("baselines") / f"{name}.py"
    peak, environment = 0.0, os.environ | _FOR_BASELINES
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(
            [python, program, folder, *more], stdout=printed, env=environment
        ) as run:
            while run.poll() is None:
                time.sleep(0.5)
                peak = max(peak, gpu_gib())
        if run.returncode:
            sys.exit(run.returncode)
        printed.seek(0)
        return {"seconds": json.loads(printed.readlines()[-1]), "peak_gpu_gib": peak}


def show(name: str, result: dict[str, Any]) -> None:
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps({name: rounded}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after the warm-up")
    parser.add_argument("--backbone", type=json.loads, default={}, help="config keys to change")
    parser.add_argument("--prompt-tokens", type=int)
    parser.add_argument("--beside", action="append", default=[], metavar="BASELINE[=PYTHON]")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which then stays")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := arguments.keep or Path(name, "work")).mkdir()
        recipe = WORKLOADS[arguments.workload](folder, arguments.backbone, arguments.prompt_tokens)
        # The run is stopped in its stride, so that no step is a last one, with less to overlap.
        recipe |= {"output": str(folder / "run"), "steps": 10**6, "checkpoint": {"every": 10**6}}
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        show("antiphon", time_run(folder, arguments.overrides, arguments.steps))
        for given in arguments.beside:
            show(given.partition("=")[0], time_baseline(folder, given))


if __name__ == "__main__":
    main()
