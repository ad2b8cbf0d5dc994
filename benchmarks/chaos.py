"""Kills a run's processes with SIGKILL, in every phase, and checks that nothing is lost.

python benchmarks/chaos.py --kills 100
python benchmarks/chaos.py --kills 20 deterministic=false rollout.max_staleness=2
python benchmarks/chaos.py --kills 9 --recipe image train.parallel.data=2
"""

import argparse
import hashlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice, product
from pathlib import Path

import psutil

import antiphon
from runtime.data import order
from runtime.storage import group_file
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Score, Trajectory

PHASES = {
    "generation": ["after ThreadedEngine._advance"],
    "staging": ["before Staging.stage", "after Staging.stage"],
    "sealing": ["before Ledger.seal", "after Ledger.seal"],
    "optimizer step": ["before GrpoStep._update", "after GrpoStep._update"],
    "checkpoint": [
        *("before RunFolder.commit_checkpoint", "before Desk.commit_folder"),
        "after Checkpoints.commit",
    ],
    "refit": ["after Receiver.begin", "after Receiver.load", "after Receiver.finish"],
}
# By what their command lines hold. After the last two, the same command is run again.
VICTIMS = {
    "policy": "ServeReplica:.*-policy-0",
    "gateway": "ServeReplica:.*-agent:",
    "reward": "ServeReplica:.*-reward-0",
    "serve controller": "^ray::ServeController",
    "trainer": "^ray::RayTrainWorker",
    "rollouts": "^ray::Rollouts",
    "weight sync": "^ray::WeightSync",
    "train controller": "^ray::TrainController",
    "driver": "-m antiphon train",
    "cluster": r"^\S+/(raylet|gcs_server) ",
}
REPLACED = "policy", "gateway", "reward", "serve controller"
OF_AGENTS = {"gateway", "staging"}
SMALL_STEPS = [
    *("deterministic=true", "steps=1000000", "train.schedule=constant", "checkpoint.every=2"),
    *("rollout.prompts=2", "rollout.group=4", "eval.every=50"),
]
# At a recipe's own rate such small steps collapse, and equal weights would prove little.
RECIPES = {
    "agent": ["sft.steps=150", "train.lr=3.0e-5"],
    "speech": ["sft.steps=250", "train.lr=3.0e-5", "data.eval=null"],
    "image": ["train.lr=3.0e-4"],
    "video": ["train.lr=3.0e-4"],
}
HANG_SECONDS = 240


def _of(recipe: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if recipe == "agent" or name not in OF_AGENTS]


def plan(
    kills: int, seed: int, victims: Sequence[str], phases: Sequence[str]
) -> Iterator[tuple[str, str, str]]:
    """Meets every victim in every phase before it repeats a pair."""
    draw = random.Random(seed)
    phases = draw.sample(phases, len(phases))
    pairs = product(range(len(phases)), enumerate(victims))
    for turn, (index, victim) in islice(cycle(pairs), kills):
        phase = phases[(turn + index) % len(phases)]
        yield victim, phase, draw.choice(PHASES[phase])


class Run:
    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self.folder, self._wires = RunFolder(folder / "run"), folder
        self.command = [sys.executable, "-m", "antiphon", "train", *arguments]
        self.seals: dict[tuple[Path, int, int], tuple[Trajectory, Score]] = {}
        """By file, place in it, and the start that sampled it."""
        self._started: set[psutil.Process] = set()
        self.start()

    def start(self) -> None:
        functions = " ".join(wire.split()[1] for wires in PHASES.values() for wire in wires)
        paths = [str(Path(__file__).with_name("tripwires")), *sys.path]
        variables = {"TRIPWIRE_FOLDER": str(self._wires), "TRIPWIRE_FUNCTIONS": functions}
        self.driver = psutil.Popen(
            [*self.command, f"output={self.folder.path}"],
            env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)},
        )

    @property
    def steps(self) -> int:
        return self.folder.metrics.steps_done

    @property
    def starts(self) -> list[Path]:
        return sorted(self.folder.path.glob("ledger/start-*"), key=lambda file: int(file.stem[6:]))

    def kill(self, victim: str, wire: str) -> None:
        """Returns once the run has recovered and trained two more steps."""
        (self._wires / wire).touch()
        self._wait_until((self._wires / "reached").exists)
        members, starts = self._members(), len(self.starts)
        for file in self.folder.path.glob("ledger/*/*.group"):
            with suppress(FileNotFoundError):
                for place, (sample, score) in enumerate(zip(*group_file.read(file), strict=True)):
                    self.seals[file, place, int(sample.versions[0, 0])] = sample, score
        doomed = [p for p in members if re.search(VICTIMS[victim], _command_line(p))]
        assert doomed, f"the run has no {victim}"
        # One rank is enough: the others then have to be ended by the run.
        for process in [max(doomed, key=lambda p: p.pid)] if victim == "trainer" else doomed:
            process.kill()
        (self._wires / "reached").unlink()
        if victim in ("driver", "cluster"):
            self.driver.wait(HANG_SECONDS)
            self.start()
        if victim not in REPLACED:
            self._wait_until(lambda: len(self.starts) > starts)
        self.wait_for_step(self.steps + 2)

    def wait_for_step(self, step: int) -> None:
        self._wait_until(lambda: self.steps >= step)

    def end(self) -> None:
        for process in self._members() | self._started:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _members(self) -> set[psutil.Process]:
        members = set()
        with suppress(psutil.NoSuchProcess):
            members = {self.driver, *self.driver.children(recursive=True)}
        self._started |= members
        return members

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            assert self.driver.poll() is None, "the run ended"
            assert time.monotonic() < deadline, "the run hangs"
            time.sleep(0.05)


def _command_line(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def fates(run: Run) -> Counter[str]:
    """What became of each rollout that was seen sealed at the moment of a kill."""
    rollout = run.folder.settings().rollout
    trained = {
        (line["step"], index // rollout.group % rollout.prompts, line["sample"]): line
        for index, line in enumerate(run.folder.samples.lines())
    }

    restored = [json.loads(file.read_text())["restored_step"] for file in run.starts]

    def fate(file: Path, place: int, start: int) -> str:
        sample, score = run.seals[file, place, start]
        if any(step < sample.versions[:, 1].max() for step in restored[start + 1 :]):
            return "superseded"
        slot, _, sibling = file.stem.partition("s")
        line = trained.get((int(file.parent.name[5:]), int(slot), int(sibling or place)))
        if line is None:
            return "waiting" if file.exists() else "lost"
        logged = line["incarnation"], line["reward"], line.get("messages")
        return "trained" if logged == (start, score.reward, sample.output.messages) else "lost"

    return Counter({"lost": 0, **Counter(fate(*seal) for seal in run.seals)})


def wrong_prompts(folder: RunFolder, steps: int) -> int:
    """How many samples were skipped or repeated."""
    settings = folder.settings()
    rollout, rows = settings.rollout, len(settings.data.train.read_text().splitlines())
    expected = Counter(
        (position // rollout.prompts, order.draw(settings.seed, rows, position).row, sample)
        for position, sample in product(range(steps * rollout.prompts), range(rollout.group))
    )
    found = Counter((s["step"], s["prompt_id"], s["sample"]) for s in folder.samples.lines())
    return (expected - found).total() + (found - expected).total()


def equals_an_undisturbed_run(run: Run, steps: int) -> bool:
    calm = run.folder.path.with_name("undisturbed")
    subprocess.run([*run.command, f"output={calm}", f"steps={steps}"], check=True)
    weights = []
    for folder in (run.folder.path, calm):
        antiphon.export(folder, exported := folder.with_suffix(".export"), "last")
        weights.append([_digest(file) for file in sorted(exported.glob("*.safetensors"))])
    return bool(weights[0]) and weights[0] == weights[1]


def chaos(
    folder: Path, recipe: str, kills: int, seed: int, victims: Sequence[str], *overrides: str
) -> dict[str, object]:
    """Raises `AssertionError` when the run hangs, or ends although it should go on."""
    run = Run(folder, [recipe, *SMALL_STEPS, *RECIPES[recipe], *overrides])
    planned = plan(kills, seed, victims, _of(recipe, PHASES))
    seconds = {victim: [] for victim in victims}
    try:
        run.wait_for_step(1)
        for number, (victim, phase, wire) in enumerate(planned, 1):
            print(f"kill {number}: the {victim}, in the {phase} ({wire})", file=sys.stderr)
            began = time.monotonic()
            run.kill(victim, wire)
            seconds[victim].append(time.monotonic() - began)
        run.driver.terminate()
        assert run.driver.wait(HANG_SECONDS) == 143
    finally:
        run.end()
    steps = run.folder.last_checkpoint
    assert steps == run.steps, "SIGTERM left no checkpoint"
    is_repeatable = run.folder.settings().deterministic
    return {
        "kills": sum(map(len, seconds.values())),
        "steps": steps,
        "steps_with_a_gradient": sum(line["grad_norm"] > 0 for line in run.folder.metrics.lines()),
        "sealed_rollouts": fates(run),
        "samples_skipped_or_repeated": wrong_prompts(run.folder, steps),
        "same_weights": equals_an_undisturbed_run(run, steps) if is_repeatable else None,
        "median_seconds": {k: round(sorted(v)[len(v) // 2]) for k, v in seconds.items() if v},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=RECIPES, default="agent")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--victim", action="append", choices=VICTIMS, help="by default all")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"working in {folder}", file=sys.stderr)
    recipe, kills, seed = arguments.recipe, arguments.kills, arguments.seed
    victims = arguments.victim or _of(recipe, VICTIMS)
    result = chaos(folder, recipe, kills, seed, victims, *arguments.overrides)
    print(json.dumps(result))
    lost = result["sealed_rollouts"]["lost"] or result["samples_skipped_or_repeated"]
    sys.exit(bool(lost or result["same_weights"] is False))


if __name__ == "__main__":
    main()
