"""Follows the run folder's logs, with progress bars and the report."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from tqdm import tqdm

from runtime.config.run import Settings
from runtime.report import write_report
from runtime.storage.logs import Line, Log
from runtime.storage.run_folder import RunFolder

_POLL_SECONDS, _REPORT_SECONDS = 1, 30


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def follow(
    ended: Future[None],
    settings: Settings,
    folder: RunFolder,
    warms_up: bool,
    notices: Callable[[], list[str]] | None = None,
) -> None:
    """Returns when the job has ended, or raises its error. Only a GRPO job has `notices`."""
    if warms_up and settings.sft:
        for done in _bar("warm start", folder.sft, settings.sft.steps, "loss", ended):
            if done == settings.sft.steps:
                break
    if notices:
        said: set[str] = set()
        report_due = 0.0
        for _ in _bar("training", folder.metrics, settings.steps, "reward", ended):
            if time.monotonic() > report_due or ended.done():
                write_report(folder)
                report_due = time.monotonic() + _REPORT_SECONDS
            evaluation = folder.evaluations.last()
            for message in (*notices(), *([_describe(evaluation)] if evaluation else [])):
                if message not in said:
                    said.add(message)
                    say(message)
    ended.result()


def _describe(evaluation: Line) -> str:
    def figure(key: str) -> str:
        low, high = (evaluation.get(f"{key}_change_{end}") for end in ("low", "high"))
        change = "" if low is None else f" ({low:+.3f} to {high:+.3f} from the start)"
        return f"{key} {evaluation[key]:.3f}{change}"

    figures = [figure(key) for key in ("reward", "error_rate") if key in evaluation]
    if failures := evaluation["reward_failures"]:
        figures.append(f"leaving out {failures} of {evaluation['samples']} samples with no score")
    return f"held out, after {evaluation['step']} steps: {', '.join(figures)}"


def _bar(title: str, log: Log, total: int, figure: str, ended: Future[None]) -> Iterator[int]:
    """Yields the number of steps done at each look, until the job has ended."""
    done, line_due, is_over = log.steps_done, 0.0, False
    with tqdm(desc=title, total=total, initial=done, unit="step", disable=None) as bar:
        while not is_over:
            is_over = bool(wait([ended], _POLL_SECONDS).done)
            if (now := log.steps_done) > done and (line := log.last()):
                bar.set_postfix_str(status := f"{figure} {line[figure]:.3f}", refresh=False)
                bar.update(now - done)
                done = now
                # Without a terminal there is no bar; a log gets a line now and then.
                if bar.disable and (time.monotonic() > line_due or done == total):
                    say(f"{title}: {done}/{total}, {status}")
                    line_due = time.monotonic() + _REPORT_SECONDS
            yield done
