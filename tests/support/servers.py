"""Starts and steers the server of tests/support/server.py."""

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import requests

from runtime.processes import Child

KEY = "canary-5f1c0de2b7a94e63"
ROOT = Path(__file__).parents[2]


def write_interpreter(folder, server="server"):
    """An environment's `python` in which every server is the tiny one."""
    file = folder / "python"
    command = f'exec "{sys.executable}" -m tests.support.{server} "$@"'
    file.write_text(f'#!/bin/sh\ncd "{ROOT}"\nOMP_NUM_THREADS=1 {command}\n')
    file.chmod(0o755)
    return file


def steer(url, **faults):
    """Replaces the faults, and returns what the server has seen since the last call."""
    return requests.post(f"{url}/test", json=faults, timeout=60).json()


class Server:
    def __init__(self, kind, folder):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = str(spare.getsockname()[1])
        self.kind, self.folder, self.url = kind, folder, f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "tests.support.server", "--model-path", str(folder)]
        command += ["--host", "127.0.0.1", "--port", port]
        command += ["sglang_omni.cli"] if kind == "sglang-omni" else []
        variables = {"SGLANG_OMNI_ADMIN_KEY": KEY, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        self.child = Child(command, os.environ | variables, secret=KEY)

    def restarted(self):
        while self.child.is_alive:
            with suppress(requests.ConnectionError):
                self.steer(restart=True)
                return self
            time.sleep(0.2)
        raise AssertionError(self.child.last_words())

    def steer(self, **faults):
        return steer(self.url, **faults)

    @property
    def engine(self):
        return {"kind": self.kind, "urls": [self.url]}
