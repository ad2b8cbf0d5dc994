"""TRL's GRPO step, generating with transformers.

With the argument `float32` it keeps fp32 weights and Adam state, as ours does, under autocast.
"""

import json
import random
import sys
from itertools import pairwise

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from work import DEVICE, DTYPE, FOLDER, LENGTHS, SETTINGS, Clock, now

MOST_ROWS_A_MICROBATCH = 16


def main() -> None:
    rollout, ends, on_gpu = SETTINGS["rollout"], [0.0], DEVICE == "cuda"

    if {length for step in LENGTHS for length in step} != {rollout["max_length"]}:
        sys.exit("TRL cannot be given a length for each sample")

    class Ends(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(now())

    with torch.device(DEVICE):
        config = AutoConfig.from_pretrained(FOLDER / "model")
        dtype = sys.argv[2] if sys.argv[2:] else DTYPE
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    samples = rollout["prompts"] * rollout["group"]
    microbatch = max(n for n in range(1, MOST_ROWS_A_MICROBATCH + 1) if samples % n == 0)
    settings = GRPOConfig(
        output_dir=str(FOLDER / "trl"),
        max_steps=len(LENGTHS),
        num_generations=rollout["group"],
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=samples // microbatch,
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
    rows = map(json.loads, (FOLDER / "train.jsonl").read_text().splitlines())
    GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [random.random() for _ in completions],
        args=settings,
        train_dataset=Dataset.from_list(list(rows)),
        processing_class=AutoTokenizer.from_pretrained(
            FOLDER / "model", pad_token="<pad>", eos_token="<eos>"
        ),
        callbacks=[Ends()],
    ).train()
    clock = Clock()
    clock.steps = [{"step": end - start} for start, end in pairwise(ends)]
    clock.report()


if __name__ == "__main__":
    main()
