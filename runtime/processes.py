"""A child process that cannot outlive this one, however this one ends."""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

# The watcher reads a pipe that only we hold open, and then kills the child's whole group. It is
# nobody's direct child, so a clean-up that kills our children does not disarm it.
_WATCHER = "exec 3<&0; (read _ <&3; kill -s KILL 0) >&- 2>&- &"
_KEPT_LINES = 5


class Child:
    """Its output goes to our stderr, with `secret` blanked out."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        files: Sequence[int] = (),
        secret: str | None = None,
    ) -> None:
        self._watcher = subprocess.Popen(
            _WATCHER, shell=True, stdin=subprocess.PIPE, process_group=0
        )
        self._watcher.wait()
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=files,
            process_group=self._watcher.pid,
            text=True,
            errors="replace",
        )
        self.pid = self._process.pid
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._reader = threading.Thread(target=self._forward, args=(secret,), daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        assert self._watcher.stdin
        if not self._watcher.stdin.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._watcher.pid, signal.SIGKILL)
            self._watcher.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)

    def last_words(self) -> str:
        """Ends the child, and returns the end of its output."""
        self.kill()
        self._reader.join(2)
        return " | ".join(self._lines)[-1000:] or "it printed nothing"

    def _forward(self, secret: str | None) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                shown = line.replace(secret, "***") if secret else line
                if shown.strip():
                    self._lines.append(shown.strip())
                print(shown, end="", file=sys.stderr, flush=True)
