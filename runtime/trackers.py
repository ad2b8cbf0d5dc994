"""Copies a run's metrics to TensorBoard and to Weights & Biases."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from runtime.config.run import Settings
from runtime.errors import SettingsError
from runtime.storage.run_folder import RunFolder

_Write = Callable[[int, dict[str, float]], None]


@contextmanager
def trackers(settings: Settings, folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Yields a function that passes on the lines that are new. Enter it after a rewind."""
    with ExitStack() as stack:
        writers: list[tuple[_Write, dict[str, int]]] = []
        if settings.log.tensorboard:
            writers.append((_tensorboard(folder, stack), {"train": 0, "eval": 0}))
        if settings.log.wandb:
            first = folder.last_checkpoint
            writers.append((_wandb(settings, folder, stack), {"train": first, "eval": first}))

        def update() -> None:
            for write, upcoming in writers:
                for kind, log in (("train", folder.metrics), ("eval", folder.evaluations)):
                    for line in log.since(upcoming[kind]):
                        upcoming[kind] = line["step"] + 1
                        figures = {f"{kind}/{k}": v for k, v in line.items() if k != "step"}
                        write(line["step"], figures)

        stack.callback(update)
        yield update


def _tensorboard(folder: RunFolder, stack: ExitStack) -> _Write:
    """Each start writes it all again, so it never shows a step that did not survive."""
    from tensorboardX import SummaryWriter

    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    writer = stack.enter_context(SummaryWriter(str(folder.path / "tensorboard"), flush_secs=10))

    def write(step: int, figures: dict[str, float]) -> None:
        for key, value in figures.items():
            writer.add_scalar(key, value, step)

    return write


def _wandb(settings: Settings, folder: RunFolder, stack: ExitStack) -> _Write:
    import wandb

    if wandb.run is None:
        stack.callback(wandb.teardown)  # Or its process would be ended along with the cluster's.
    first_start = folder.path / "ledger/start-0.json"
    identity = hashlib.sha256(f"{folder.path} {first_start.stat().st_mtime_ns}".encode())
    try:
        run: Any = wandb.init(
            project=settings.log.wandb,
            name=folder.path.name,
            id=identity.hexdigest()[:16],
            resume="allow",
            dir=folder.path,
            config=settings.model_dump(mode="json"),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        reason = str(error).strip().partition("\n")[0]
        raise SettingsError(f"log.wandb: {reason} Or set WANDB_MODE=offline.") from None
    stack.callback(run.finish)
    # W&B's own step cannot go back, as a resumed run's does.
    run.define_metric("*", step_metric="step")
    return lambda step, figures: run.log({"step": step, **figures})
