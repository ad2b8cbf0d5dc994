"""A run's `output`: what is where, who may write to it, and what a resume must leave unchanged."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from runtime.config.run import Settings
from runtime.errors import RunFolderError
from runtime.paths import exists
from runtime.storage.checkpoints import Checkpoints
from runtime.storage.checksums import find_damage, write_manifest
from runtime.storage.durable import Desk, make_folder
from runtime.storage.lease import lease
from runtime.storage.ledger import Ledger, step_folders, step_name
from runtime.storage.logs import Log

_FORMAT = 1
# Not `.json`, or it would be copied on as a part of the model.
_WARM_START_MANIFEST = "checksums"
# These change how a run is carried out, not what it computes. Inputs may move, and are compared
# by content.
_FREE_TO_CHANGE = (
    *("about", "output", "steps", "device", "engine", "refit", "checkpoint", "eval.every"),
    *("placement", "serve", "restarts", "train.recompute"),
    *("flow.batch", "flow.encode_on_cpu", "flow.shard", "flow.compile"),
    *("rollout.timeout", "train.timeout", "train.parallel", "train.tokens_per_microbatch"),
    *("objective.max_gap", "objective.max_gap_p99", "objective.max_stale_gap"),
    *("model.path", "model.family", "data.train", "data.eval", "sft.data"),
    *("data.skip", "log", "accept_edited_code"),
    *(f"agent.{key}" for key in ("function", "url", "host", "port", "timeout", "concurrency")),
    *(
        f"{rewards}.{key}"
        for rewards in ("rewards", "eval.rewards")
        for key in ("timeout", "concurrency", "queue", "batch_size", "calls", "requests", "url")
    ),
    *("rewards.function", "rewards.model", "eval.rewards.function", "eval.rewards.model"),
)


class RunFolder:
    def __init__(self, output: Path, desk: Desk | None = None) -> None:
        self.path, self.desk = output, desk or Desk(output)
        self.ledger = Ledger(output, self.desk)
        self.checkpoints = Checkpoints(output / "checkpoints", self.desk)
        self.metrics, self.samples, self.evaluations, self.sft = (
            Log(output / f"{name}.jsonl", self.desk)
            for name in ("metrics", "samples", "eval", "sft")
        )
        self.warm_start = output / "warm-start"
        self._config, self._inputs = output / "config.yaml", output / "inputs.json"

    @contextmanager
    def claim(self, settings: Settings, inputs: Mapping[str, str]) -> Iterator["RunFolder"]:
        """Yields the folder as one driver's. `inputs` are the `fingerprint`s of what it reads."""
        with ExitStack() as stack:
            try:
                make_folder(self.path)
                names = {path.name for path in self.path.iterdir()}
                if names and ".lock" not in names and not exists(self._inputs):
                    raise RunFolderError(f"{self.path} is not empty, and is not a run folder")
                stack.enter_context(lease(self.path / ".lock"))
                own = self.hand_over()
            except OSError as error:
                raise RunFolderError(f"cannot write to {self.path}: {error.strerror}") from None
            stack.callback(own.desk.clear_away)
            config = settings.model_dump(mode="json")
            self._refuse_changes(config, inputs)
            self.check_warm_start()
            own.desk.write_file(self._config, yaml.safe_dump(config, sort_keys=False).encode())
            record = {"format": _FORMAT, "fingerprints": inputs, "stamp": self._stamp()}
            own.desk.write_file(self._inputs, json.dumps(record, indent=2).encode())
            yield own

    def hand_over(self) -> "RunFolder":
        """Returns the folder for a new start. Whatever is left of the last one cannot write."""
        return RunFolder(self.path, self.desk.hand_over())

    def settings(self) -> Settings:
        if not exists(self._config):
            raise RunFolderError(f"{self.path} is not a run folder: it has no config.yaml")
        if (stored := _read(self._config)).get("format") != _FORMAT:
            raise RunFolderError(f"{self.path} needs a newer version of Antiphon")
        try:
            return Settings.model_validate(stored)
        except ValueError as error:
            raise _damaged(self._config, error) from None

    @property
    def fingerprints(self) -> dict[str, str]:
        return dict(_read(self._inputs).get("fingerprints", {}))

    def refuse_strangers(self, acts: Collection[str]) -> None:
        """`acts` are the settings that would run code or reach a server."""
        if acts and _read(self._inputs).get("stamp") != self._stamp():
            raise RunFolderError(
                f"{self._config} was copied or edited, and would run code or contact a server "
                f"through {', '.join(acts)}. Read it, and pass --trust to go on."
            )

    def _stamp(self) -> str:
        """No archive or copy can set a file's change time."""
        return f"{self._config.stat().st_ctime_ns} ns"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints.path(step)

    def judged(self, step: int) -> Log:
        """The samples of that version's evaluation."""
        return Log(self.path / "eval" / step_name(step) / "samples.jsonl")

    @property
    def last_checkpoint(self) -> int:
        """The number of steps that the newest checkpoint holds; 0 if there is none."""
        return max(self.checkpoints.steps, default=0)

    @property
    def held_out_rewards(self) -> dict[int, float]:
        return {line["step"]: line["reward"] for line in self.evaluations.lines()}

    def commit_checkpoint(self, partial: Path, step: int, keep: int) -> None:
        self.checkpoints.commit(partial, step)
        self.checkpoints.prune(keep, self.held_out_rewards)
        self.ledger.forget_before(self.checkpoints.steps[-keep:][0])

    def commit_warm_start(self, partial: Path) -> None:
        write_manifest(partial / _WARM_START_MANIFEST, self.desk)
        self.desk.commit_folder(partial, self.warm_start)

    def check_warm_start(self) -> None:
        """It is read again as an adapter's base and as the KL reference, so damage would count."""
        manifest = self.warm_start / _WARM_START_MANIFEST
        if exists(self.warm_start) and (problem := find_damage(manifest)):
            raise RunFolderError(f"{problem}, and the run started from it. Restore it.")

    def adopt_warm_start(self, settings: Settings) -> Settings:
        """`antiphon sft` needs no `sft` section; a later run must still start from its model."""
        if settings.sft or not exists(self.warm_start):
            return settings
        return settings.model_copy(update={"sft": self.settings().sft})

    def rewind(self, step: int) -> None:
        """Cuts the logs back to a checkpoint: what came after it did not survive."""
        self.metrics.cut_from(step)
        self.samples.cut_from(step)
        self.evaluations.cut_from(step + 1)
        for at, folder in step_folders(self.path / "eval").items():
            if at > step:
                shutil.rmtree(folder)

    def shortened_logs(self, step: int) -> list[Path]:
        """Those that, rewound to this checkpoint, lack its last step."""
        logs = self.metrics, self.samples
        return [log.file for log in logs if log.steps_done != step]

    def _refuse_changes(self, config: dict[str, Any], inputs: Mapping[str, str]) -> None:
        """Only results bind: a run that failed at the start may be corrected freely."""
        has_trained = self.last_checkpoint or not self.ledger.is_empty
        if not has_trained and not exists(self.warm_start):
            self.evaluations.cut_from(0)
            return
        before = _flatten(self.settings().model_dump(mode="json"))
        now = _flatten(config)
        changes = {
            key: f"{key} was {before.get(key)}, and is now {now.get(key)}"
            for key in before | now
            if before.get(key) != now.get(key) and not _is_under(key, _FREE_TO_CHANGE)
        }
        fingerprints = self.fingerprints
        for key in fingerprints | dict(inputs):
            if fingerprints.get(key) == inputs.get(key):
                continue
            if not key.endswith((".function", ".family")):
                changes[key] = f"the content of {key} has changed"
            elif not config["accept_edited_code"]:
                changes[key] = f"{key} was edited (accept_edited_code=true goes on regardless)"
        if has_trained and config["sft"] and not exists(self.warm_start):
            changes["sft"] = f"{self.warm_start}, which the run started from, is gone"
        if not has_trained:
            changes = {k: v for k, v in changes.items() if _is_under(k, ("model", "sft", "seed"))}
            self.evaluations.cut_from(0)
        if changes:
            told, others = list(changes.values())[:2], ", ".join(list(changes)[2:])
            told += [f"{others} changed too"] if others else []
            raise RunFolderError(
                f"cannot resume {self.path}: {'; '.join(told)}. Undo that, or choose another "
                "`output`."
            )


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(file.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise _damaged(file, error) from None


def _damaged(file: Path, error: Exception) -> RunFolderError:
    return RunFolderError(f"{file} is damaged: {' '.join(str(error).split())}")


def _flatten(node: Any, key: str = "") -> dict[str, Any]:
    if not isinstance(node, dict | list):
        return {key.removeprefix("."): node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {k: v for name, child in items for k, v in _flatten(child, f"{key}.{name}").items()}


def _is_under(key: str, prefixes: tuple[str, ...]) -> bool:
    named = ".".join(part for part in key.split(".") if not part.isdecimal())
    return f"{named}.".startswith(tuple(f"{prefix}." for prefix in prefixes))
