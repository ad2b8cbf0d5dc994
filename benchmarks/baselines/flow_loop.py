"""Flow-GRPO on SD3 as a plain loop over diffusers and peft, a group to a batch.

A group starts from one noise, and only its window is noisy and trained. No text encoder runs.
"""

import math
import random
from typing import Any

import diffusers
import peft
import torch
import transformers
from torch import Tensor
from work import DEVICE, DTYPE, SETTINGS, Clock, config_of

FLOW, ROLLOUT, TRAIN = (SETTINGS[section] for section in ("flow", "rollout", "train"))
ADAPTED = [
    "to_q",
    "to_k",
    "to_v",
    "to_out.0",
    "add_q_proj",
    "add_k_proj",
    "add_v_proj",
    "to_add_out",
]
EVEN = torch.linspace(1, 0, FLOW["steps"] + 1)
SIGMAS = (3 * EVEN / (1 + 2 * EVEN)).tolist()


class Policy:
    def __init__(self) -> None:
        with torch.device(DEVICE):
            model = diffusers.SD3Transformer2DModel.from_config(config_of("transformer"))
            self.vae = diffusers.AutoencoderKL.from_config(config_of("vae")).to(DTYPE).eval()
        self.model, lora = model.to(DEVICE, DTYPE).requires_grad_(False), TRAIN["lora"]
        targets = [f"attn.{name}" for name in ADAPTED]
        model.add_adapter(peft.LoraConfig(r=lora["rank"], target_modules=targets))
        words = len(FLOW["negative_prompt"].split())
        self._texts = torch.randn(2, words, model.config.joint_attention_dim).to(DEVICE, DTYPE)
        self._pooled = torch.randn(2, model.config.pooled_projection_dim).to(DEVICE, DTYPE)

    def step(self, x: Tensor, step: int, *, noisy: bool) -> tuple[Tensor, float]:
        """The next latents' mean and deviation."""
        now, then = SIGMAS[step : step + 2]
        towards, away = self.model(
            hidden_states=x.to(DTYPE).repeat(2, 1, 1, 1),
            encoder_hidden_states=self._texts.repeat_interleave(len(x), 0),
            pooled_projections=self._pooled.repeat_interleave(len(x), 0),
            timestep=x.new_full((2 * len(x),), 1000 * now),
        ).sample.chunk(2)
        flow = torch.lerp(away.float(), towards.float(), FLOW["guidance"])
        rate = FLOW["noise"] ** 2 * now / (1 - now) if noisy else 0
        drift = flow + rate / (2 * now) * (x + (1 - now) * flow)
        return x + (then - now) * drift, math.sqrt(rate * (now - then))


def logprob(after: Tensor, mean: Tensor, std: float) -> Tensor:
    return -(after - mean).square().mean(dim=(1, 2, 3)) / (2 * std**2)


@torch.no_grad()
def sample(policy: Policy, first: int) -> tuple[Tensor, list[tuple[Any, ...]]]:
    size = policy.model.config.in_channels, FLOW["height"] // 8, FLOW["width"] // 8
    x, window = torch.randn(size, device=DEVICE).expand(ROLLOUT["group"], *size), []
    for step in range(FLOW["steps"]):
        mean, std = policy.step(x, step, noisy=first <= step < first + FLOW["noisy_steps"])
        before, x = x, mean + std * torch.randn_like(mean)
        window += [(step, before, x, logprob(x, mean, std))] if std else []
    colours = policy.vae.decode(x.to(DTYPE)).sample.float() / 2 + 0.5
    return (colours.clamp(0, 1) * 255).byte(), window


def main() -> None:
    policy, clock, name = Policy(), Clock(), SETTINGS["rewards"][0]["model"]
    clip = transformers.CLIPModel.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    prepare = transformers.CLIPImageProcessor.from_pretrained(name)
    adam = torch.optim.AdamW([p for p in policy.model.parameters() if p.requires_grad], 1e-4)
    rows = max(TRAIN["tokens_per_microbatch"] // (FLOW["height"] * FLOW["width"] // 256), 1)
    starts = range(FLOW["window"][0], FLOW["window"][1] - FLOW["noisy_steps"] + 1)
    for _ in clock.each_step():
        with clock.stage("generate"):
            groups = [sample(policy, random.choice(starts)) for _ in range(ROLLOUT["prompts"])]
        with clock.stage("reward"), torch.no_grad():
            for images, _ in groups:
                pixels = prepare(list(images), return_tensors="pt").pixel_values.to(DEVICE)
                clip(torch.ones(1, 77, dtype=torch.long, device=DEVICE), pixels)
        with clock.stage("train"):
            for step, *columns in (taken for _, window in groups for taken in window):
                for before, after, old in zip(*(c.split(rows) for c in columns), strict=True):
                    ratios = (logprob(after, *policy.step(before, step, noisy=True)) - old).exp()
                    (ratios * torch.randn_like(ratios)).mean().backward()
            adam.step()
            adam.zero_grad()
    clock.report()


if __name__ == "__main__":
    main()
