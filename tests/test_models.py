import json
import socket
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from runtime.errors import ModelError
from runtime.models import load_whole, model_folder
from runtime.storage.logs import Log
from tests.support.models import write_text


@pytest.mark.parametrize("attention", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(attention, tmp_path, monkeypatch):
    config = write_text(tmp_path) / "config.json"
    asking = json.loads(config.read_text()) | {"attn_implementation": attention}
    config.write_text(json.dumps(asking))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it asked the hub"))
    model = load_whole(AutoModelForCausalLM, tmp_path)
    assert (model.config._attn_implementation, model.use_kernels) == ("sdpa", False)


def test_a_failing_proxy_is_reported_with_the_models_name(monkeypatch):
    import httpx2

    def refuse(*_, **__):
        raise httpx2.ProxyError("407 Proxy Authentication Required")

    monkeypatch.setattr(httpx2.Client, "send", refuse)
    with pytest.raises(ModelError, match=r"'some/model'.*407"):
        model_folder("some/model")


def test_what_cannot_be_reached_is_not_taken_for_absent(tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    with pytest.raises(OSError, match="symbolic links"):
        Log(loop).cut_from(0)
    command = [sys.executable, "-m", "antiphon", "check", "text", f"model.path={loop}"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert said == f"error: {loop}: Too many levels of symbolic links\n"
