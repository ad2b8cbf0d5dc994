"""Makes the `image` recipe's base model, classifier and prompts from digits.csv.gz.

That file is the test part of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, 1998, UCI Machine Learning Repository, CC BY 4.0), as scikit-learn distributes it. A row
is 8 x 8 grey levels from 0 to 16, and the digit.
"""

import json
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.families.flow.base import word_vectors

HERE = Path(__file__).parent
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WIDTH, STEPS, BATCH, WRONG_LABELS = 16, 1500, 64, 0.6


def train_base(images: Tensor, digits: Tensor) -> None:
    """Most labels are drawn at random, so it draws digits well, and often the wrong one."""
    model: Any = diffusers.SD3Transformer2DModel(
        sample_size=8,
        patch_size=4,
        in_channels=1,
        out_channels=1,
        num_layers=2,
        num_attention_heads=4,
        attention_head_dim=16,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        caption_projection_dim=64,
        pos_embed_max_size=2,
    )
    texts = torch.stack([word_vectors(word, WIDTH) for word in WORDS])
    adam = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 3e-3, total_steps=STEPS)
    for _ in range(STEPS):
        rows = torch.randint(len(images), (BATCH,))
        is_wrong = torch.rand(BATCH) < WRONG_LABELS
        text = texts[torch.where(is_wrong, torch.randint(10, (BATCH,)), digits[rows])]
        data, sigma = images[rows].view(-1, 1, 8, 8), torch.rand(BATCH)
        noise = torch.randn_like(data)
        x = data.lerp(noise, sigma.view(-1, 1, 1, 1))
        flow = model(x, text, text[:, 0], 1000 * sigma).sample
        adam.zero_grad()
        functional.mse_loss(flow, noise - data).backward()
        adam.step()
        schedule.step()
    model.half().save_pretrained(HERE / "model/transformer")
    scheduler: Any = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.save_pretrained(HERE / "model/scheduler")
    index = {
        "_word_vectors": True,
        "_class_name": "StableDiffusion3Pipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "transformer": ["diffusers", "SD3Transformer2DModel"],
    }
    (HERE / "model/model_index.json").write_text(json.dumps(index, indent=2) + "\n")


def train_classifier(images: Tensor, digits: Tensor) -> None:
    """Logistic regression. A digit's row has its 64 weights, then its bias."""
    inputs = functional.pad(images, (0, 1), value=1)
    weights = torch.zeros(10, 65, requires_grad=True)
    adam = torch.optim.Adam([weights], 0.05, weight_decay=1e-3)
    for _ in range(500):
        adam.zero_grad()
        functional.cross_entropy(inputs @ weights.T, digits).backward()
        adam.step()
    np.savetxt(HERE / "classifier.csv", weights.detach().numpy(), "%.3f", ",")


if __name__ == "__main__":
    torch.manual_seed(0)
    table = torch.tensor(np.loadtxt(HERE / "digits.csv.gz", np.int64, delimiter=","))
    train_base(table[:, :64] / 8 - 1, table[:, 64])
    train_classifier(table[:, :64] / 8 - 1, table[:, 64])
    lines = [json.dumps({"prompt": word, "digit": digit}) for digit, word in enumerate(WORDS)]
    (HERE / "prompts.jsonl").write_text("\n".join(lines) + "\n")
