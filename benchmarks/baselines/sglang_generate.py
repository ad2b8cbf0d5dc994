"""Generation by a real SGLang server with random weights. More arguments go to the server."""

import json
import random
import socket
import subprocess
import sys
import time
from contextlib import suppress

import requests
from work import FOLDER, SETTINGS, Clock, backbone

START_SECONDS = 600


def launch(port: int) -> subprocess.Popen[bytes]:
    (model := FOLDER / "sglang").mkdir(exist_ok=True)
    named = {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16", "eos_token_id": 1}
    (model / "config.json").write_text(json.dumps(backbone()[0] | named))
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
    command += ["--load-format", "dummy", "--skip-tokenizer-init", "--skip-server-warmup"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--grammar-backend", "none"]
    command += ["--mem-fraction-static", "0.5"]
    return subprocess.Popen([*command, *sys.argv[2:]], stdout=sys.stderr)


def wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            return requests.get(f"{url}/model_info", timeout=5).raise_for_status()
        time.sleep(0.5)
    sys.exit("SGLang did not start")


def time_steps(url: str) -> None:
    (config, _, prompt), rollout, clock = backbone(), SETTINGS["rollout"], Clock()
    for lengths in clock.each_step():
        words = range(config["vocab_size"])
        prompts = [random.choices(words, k=prompt) for _ in range(rollout["prompts"])]
        body = {
            "input_ids": [tokens for tokens in prompts for _ in range(rollout["group"])],
            "sampling_params": [{"max_new_tokens": n, "ignore_eos": True} for n in lengths],
            "return_logprob": True,
        }
        with clock.stage("generate"):
            samples = requests.post(f"{url}/generate", json=body, timeout=START_SECONDS).json()
        assert [len(s["meta_info"]["output_token_logprobs"]) for s in samples] == lengths
    clock.report()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1] % 20_000 + 20_000  # It derives another by adding 10,000.
    with launch(port) as server:
        try:
            wait_for(server, url := f"http://127.0.0.1:{port}")
            time_steps(url)
        finally:
            server.terminate()
