"""Trains a small random model against a real SGLang server on a GPU, with two drivers in turn.

    python benchmarks/sglang_check.py /path/to/sglang-venv/bin/python [server arguments]

It fails unless every step is refitted over NCCL, training moves the policy far, the server's
log-probabilities follow the trainer's, and one server process serves both drivers.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from workloads import text

from runtime.processes import Child

SMALL = {
    "architectures": ["Qwen3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QUICK_START = """
    --attention-backend triton --sampling-backend pytorch --grammar-backend none
    --disable-cuda-graph --skip-server-warmup --max-total-tokens 20000 --mem-fraction-static 0.7
"""
STEPS, LARGEST_GAP, SMALLEST_MOVE = 6, 0.05, 0.5


def write_recipe(folder: Path) -> Path:
    recipe = text(folder, SMALL, 16) | {
        "steps": STEPS,
        "rollout": {"prompts": 4, "group": 8, "max_length": 32},
        "train": {"lr": 0.01},
        "refit": {"bucket_mb": 8},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def start_server(python: str, model: Path, arguments: list[str]) -> tuple[Child, str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    command = [python, "-m", "sglang.launch_server", "--model-path", str(model), "--port", port]
    command += ["--host", "127.0.0.1", "--load-format", "dummy", *QUICK_START.split(), *arguments]
    variables = {
        "SGLANG_HOST_IP": "127.0.0.1",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_CUMEM_ENABLE": "0",
        # Lets the server share the trainer's GPU.
        "NCCL_HOSTID": secrets.token_hex(8),
    }
    server, url = Child(command, os.environ | variables), f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + 600
    while server.is_alive and time.monotonic() < deadline:
        try:
            with urlopen(f"{url}/health", timeout=60):
                return server, url
        except (URLError, TimeoutError):
            time.sleep(1)
    sys.exit(f"SGLang did not start: {server.last_words()}")


def train(recipe: Path, output: Path, *overrides: str) -> None:
    command = [sys.executable, "-m", "antiphon", "train", str(recipe), f"output={output}"]
    subprocess.run([*command, *overrides], check=True)
    steps = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
    shown = ("weight_version", "entropy", "logprob_gap", "logprob_gap_max", "refit_seconds")
    print(output.name, json.dumps({key: [round(s[key], 4) for s in steps] for key in shown}))
    assert [step["weight_version"] for step in steps] == list(range(STEPS))
    assert max(step["logprob_gap"] for step in steps) < LARGEST_GAP
    assert steps[0]["entropy"] - min(step["entropy"] for step in steps) > SMALLEST_MOVE


def main() -> None:
    python, *arguments = sys.argv[1:]
    ask = "import torch; print(*torch.cuda.nccl.version(), sep='.')"
    nccl = subprocess.check_output([python, "-c", ask], text=True).strip()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = write_recipe(folder)
        server, url = start_server(python, folder / "model", arguments)
        engine = {"kind": "sglang", "urls": [url], "nccl_version": nccl, "nccl_cumem": 0}
        for seed, driver in enumerate(("first", "second")):
            overrides = f"engine={json.dumps(engine)}", "refit.transport=nccl", f"seed={seed}"
            train(recipe, folder / driver, *overrides)
            assert server.is_alive
        print(f"passed: both drivers used process {server.pid}, with NCCL {nccl}")
        server.kill()


if __name__ == "__main__":
    main()
