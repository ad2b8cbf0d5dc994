"""Takes random weights in Higgs 4B's real format through load, save, training and resume.

python benchmarks/real_size.py

It needs an H200, 60 GB of disk and over five minutes.
`--backbone '{"num_hidden_layers": 18}'` makes it smaller.
"""

import argparse
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from step_time import gpu_gib, start
from transformers import HiggsAudioV2TokenizerModel
from workloads import speech

from runtime.config.train import ParallelSettings
from runtime.families import load_family
from runtime.families.checkpoint import (
    parameter_count,
    random_weights,
    save_model,
    stored_weights,
    write_tensors,
)
from runtime.families.codec import higgs_config
from runtime.families.files import StoredTensors
from runtime.training.model import PolicyModel
from runtime.training.shards import Shards
from runtime.training.trainer import start_megatron

CODEC = "tied.embedding.modality_embeddings.0.model."
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BEGAN = time.monotonic()


def report(**facts: Any) -> None:
    print(json.dumps({"at": round(time.monotonic() - BEGAN), **facts}), flush=True)


def write_model(model: Path) -> None:
    family, draw = load_family(str(model)), random_weights(0, DEVICE)
    with DEVICE:
        codec = HiggsAudioV2TokenizerModel(higgs_config()).state_dict()
    tensors = chain(
        ((weight.name, draw(weight)) for weight in family.weights),
        ((CODEC + name, tensor) for name, tensor in codec.items()),
    )
    write_tensors(((name, tensor.bfloat16()) for name, tensor in tensors), model)
    report(tensors=len(family.weights), parameters=parameter_count(family), codec=len(codec))


def round_trip(model: Path, copy: Path) -> None:
    """From the files into Megatron's layout, and back."""
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    store = torch.distributed.HashStore()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    start_megatron(DEVICE, ParallelSettings(), timeout=60)
    family = load_family(str(model))
    shards = Shards(PolicyModel(family, DEVICE, torch.bfloat16), family)
    shards.load(stored_weights(family, model))
    save_model(family, shards.gather(lambda part: part.within(part.parameter)), copy)
    before, after = StoredTensors(model), StoredTensors(copy)
    same = (before.shapes, before.dtypes) == (after.shapes, after.dtypes) and all(
        torch.equal(before.read(name).view(torch.int16), after.read(name).view(torch.int16))
        for name in before.shapes
    )
    report(round_trip_bit_for_bit=same)
    shutil.rmtree(copy)
    torch.distributed.destroy_process_group()
    if not same:
        sys.exit(1)


def train(folder: Path, overrides: list[str], stop_after: int | None = None) -> None:
    command = [sys.executable, "-m", "antiphon", "train", str(folder / "recipe.yaml"), *overrides]
    metrics, peak = folder / "run/metrics.jsonl", 0.0

    def lines() -> list[str]:
        return metrics.read_text().split("\n")[:-1] if metrics.exists() else []

    seen = len(lines())
    with start(command) as run:
        while run.poll() is None and seen != stop_after:
            time.sleep(0.5)
            peak = max(peak, gpu_gib())
            for line in map(json.loads, lines()[seen:stop_after]):
                wanted = ("step", "seconds", "gap", "grad_norm")
                report(**{k: round(v, 4) for k, v in line.items() if any(w in k for w in wanted)})
                seen += 1
        run.send_signal(signal.SIGINT)
    if run.returncode and seen != stop_after:
        sys.exit(run.returncode)
    stored = sum(file.stat().st_size for file in folder.glob("run/checkpoints/*/*"))
    report(peak_gpu_gib=round(peak, 1), checkpoint_gb=round(stored / 1e9, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="before the checkpoint")
    parser.add_argument("--backbone", type=json.loads, default={}, help="config keys to change")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = speech(folder, arguments.backbone, None)
        recipe |= {"output": str(folder / "run"), "model": {"path": "model"}}
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        write_model(folder / "model")
        round_trip(folder / "model", folder / "copy")
        gc.collect()
        torch.cuda.empty_cache()
        train(folder, [f"steps={arguments.steps}", *arguments.overrides])
        # Stopped in its stride: a last step would write a second checkpoint beside the first.
        train(folder, ["steps=1000", *arguments.overrides], stop_after=arguments.steps + 1)


if __name__ == "__main__":
    main()
