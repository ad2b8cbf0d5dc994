"""A progress bar that follows the run folder's logs."""

import sys
from concurrent.futures import Future, wait

from tqdm import tqdm

from runtime.config.run import Settings
from runtime.storage.logs import Line, Log
from runtime.storage.run_folder import RunFolder

_POLL_SECONDS = 0.2


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def describe_evaluation(line: Line) -> str:
    figures = [f"{key} {line[key]:.3f}" for key in ("reward", "error_rate") if key in line]
    return f"held out, after {line['step']} steps: {', '.join(figures)}"


def follow(ended: Future[None], settings: Settings, *, warms_up: bool, trains: bool) -> None:
    """Returns when the job has ended, and raises its error if it failed."""
    folder = RunFolder(settings.output)
    if warms_up and settings.sft:
        _bar("warm start", folder.sft, settings.sft.steps, "loss", ended, None)
    if trains:
        _bar("training", folder.metrics, settings.steps, "reward", ended, folder.evaluations)
    ended.result()


def _bar(
    title: str, log: Log, total: int, figure: str, ended: Future[None], evaluations: Log | None
) -> None:
    def steps_done(line: Line | None) -> int:
        return int(line["step"]) + 1 if line else 0

    shown = None
    # A log file gets a line now and then, not one for each refresh.
    refresh = 0.1 if sys.stderr.isatty() else 20
    with tqdm(
        desc=title, total=total, initial=steps_done(log.last()), unit="step", mininterval=refresh
    ) as bar:
        while True:
            is_over = bool(wait([ended], _POLL_SECONDS).done)
            if (line := log.last()) and steps_done(line) > bar.n:
                bar.set_postfix({figure: f"{line[figure]:.3f}"}, refresh=False)
                bar.update(steps_done(line) - bar.n)
            if evaluations and (evaluation := evaluations.last()) and evaluation != shown:
                say(describe_evaluation(shown := evaluation))
            if is_over or (evaluations is None and bar.n == total):
                return
