"""Measures what must stay small in a long run: growth, the cost of staging, and a resume.

python benchmarks/endurance.py growth
python benchmarks/endurance.py staging
python benchmarks/endurance.py resume
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from antiphon.recipes import find_recipe
from runtime.recipe import load_recipe
from runtime.report import write_report
from runtime.storage.ledger import Entry
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Group, Prompt, Score, Stop, Trajectory, Version, versions_of


def growth(folder: Path, steps: int) -> dict[str, object]:
    """Each process's own memory and open files, and the object store, as an agent trains."""
    small = "sft.steps=150", "rollout.prompts=1", "rollout.group=2", "data.eval=null"
    command = [sys.executable, "-m", "antiphon", "train", "agent", *small, "steps=1000000"]
    driver, run, seen = psutil.Popen([*command, f"output={folder}"]), RunFolder(folder), {}
    try:
        for step in range(steps // 5, steps + 1, steps // 5):
            while run.metrics.steps_done <= step:
                assert driver.poll() is None
                time.sleep(0.5)
            disk = sum(f.stat().st_size for f in folder.glob("ledger/*/*.group") if f.exists())
            seen[step] = _usage([driver, *driver.children(recursive=True)]) | {"ledger_bytes": disk}
    finally:
        driver.terminate()
        driver.wait()
    return {key: [usage.get(key) for usage in seen.values()] for key in seen[steps]}


def _usage(processes: list[psutil.Process]) -> dict[str, float]:
    usage: Counter[str] = Counter()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            line = process.cmdline()
            name = re.sub(r"\..*|:antiphon-.*(?=:)", "", Path(line[0] if line else "?").name)
            usage[f"{name}_mib"] += round(process.memory_full_info().uss / 2**20)
            usage["open_files"] += process.num_fds()
            usage["threads"] += process.num_threads()
            if name == "raylet":
                logs = next(a for a in line if a.startswith("--log_dir=")).partition("=")[2]
                state = Path(logs, "debug_state.txt").read_text()
                usage["stored_objects"] = int(re.findall(r"local plasma objects: (\d+)", state)[0])
    return usage


def _sample(steps: int, version: int = 0) -> Trajectory:
    actions, versions = np.ones((steps, 1), np.int32), versions_of(Version(0, version), steps)
    return Trajectory(actions, actions > 0, np.zeros(steps, "f4"), versions, Stop.FINISHED)


def staging(folder: Path) -> dict[str, float]:
    """The time in which the replica of the `agent` recipe hashes and stages calls, as it trains."""
    paths = [str(Path(__file__).with_name("stopwatch")), *sys.path]
    watch = {"STOPWATCH_FUNCTION": "Policy._stage", "STOPWATCH_FILE": str(folder / "laps")}
    command = [sys.executable, "-m", "antiphon", "train", "agent", "steps=15", "data.eval=null"]
    variables = os.environ | watch | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([*command, f"output={folder / 'run'}"], env=variables, check=True)
    run, laps = RunFolder(folder / "run"), np.loadtxt(folder / "laps")
    calls = sum(m["role"] == "assistant" for s in run.samples.lines() for m in s["messages"])
    seconds = sum(line["seconds"] for line in run.metrics.lines())
    totals = {"seconds": seconds, "calls": calls, "files": len(laps)}
    totals |= {"staging_seconds": laps[:, 0].sum(), "staging_cpu_seconds": laps[:, 1].sum()}
    return {key: total / run.metrics.steps_done for key, total in totals.items()}


def resume(folder: Path, rollouts: int) -> dict[str, float]:
    """All that a start does with the run folder, after steps of 100 rollouts each."""
    settings = load_recipe(find_recipe("text"), [f"output={folder}"])
    steps, prompt = rollouts // 100, Prompt(0, {}, np.ones(1, np.int32))
    with RunFolder(folder).claim(settings, {}) as run:
        for step in range(steps + 1):
            for slot in range(10):
                group = Group(step, slot, prompt, (_sample(64, step),) * 10, (Score(1),) * 10)
                run.ledger.seal(Entry(step, slot), group)
            run.samples.append({"step": step, "text": "word " * 64} for _ in range(100))
            run.metrics.append([{"step": step, "reward": 1}])
            if step and step % 5 == 0:
                run.commit_checkpoint(run.desk.begin_folder(), step, keep=2)
    tracemalloc.start()
    began = time.monotonic()
    with RunFolder(folder).claim(settings, {}) as run:
        list(run.checkpoints.set_aside_damaged())
        run.rewind(steps)
        run.ledger.begin_incarnation(steps)
        assert all(run.ledger.find(Entry(steps, slot), prompt) for slot in range(10))
    seconds, peak = time.monotonic() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    began = time.monotonic()
    write_report(RunFolder(folder))
    return {"seconds": seconds, "peak_kib": peak / 1024, "report_seconds": time.monotonic() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("growth", "staging", "resume"))
    parser.add_argument("--steps", type=int, default=1000, help="for growth")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure = {
            "growth": lambda: growth(folder, arguments.steps),
            "staging": lambda: staging(folder),
            "resume": lambda: {n: resume(folder / str(n), n) for n in (1000, 100_000)},
        }
        print(json.dumps(measure[arguments.what]()))


if __name__ == "__main__":
    main()
