"""Prints the seconds of each of TRL's GRPO steps, on the work of a recipe from `workloads.py`.

It imports nothing of Antiphon's, so it can run in an environment of its own.
"""

import json
import random
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

ROWS_A_MICROBATCH = 16


def main(file: Path, steps: int) -> None:
    recipe, folder, on_gpu = json.loads(file.read_text()), file.parent, torch.cuda.is_available()
    rollout, ends = recipe["rollout"], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.monotonic())

    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder / "model"),
            dtype=torch.bfloat16 if on_gpu else torch.float32,
        )
    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        num_generations=rollout["group"],
        per_device_train_batch_size=ROWS_A_MICROBATCH,
        gradient_accumulation_steps=rollout["prompts"] * rollout["group"] // ROWS_A_MICROBATCH,
        max_completion_length=rollout["max_length"],
        # With no end token it runs to the full length, and needs no processor that forbids one.
        generation_kwargs={"eos_token_id": model.config.vocab_size},
        beta=0.0,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [random.random() for _ in completions],
        args=settings,
        train_dataset=Dataset.from_list(list(rows)),
        processing_class=AutoTokenizer.from_pretrained(
            folder / "model", pad_token="<pad>", eos_token="<eos>"
        ),
        callbacks=[Clock()],
    ).train()
    print(json.dumps([end - start for start, end in pairwise(ends)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
