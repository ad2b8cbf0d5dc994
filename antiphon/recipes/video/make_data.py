"""Makes the `video` recipe's prompts, and a tiny H3 that knows clips of one colour."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn import functional

from runtime.config.flow import FlowSettings
from runtime.families.flow import load_flow_family
from runtime.families.flow.loading import random_model

HERE = Path(__file__).parent
COLOURS = ["red", "green", "blue"]
STEPS, BATCH, WRONG_LABELS = 900, 8, 0.6


def train_decoder(vae: Any, /) -> None:
    """Makes a latent's first three channels the colour of its block of pixels."""
    adam = torch.optim.Adam(vae.requires_grad_().parameters(), 1e-2)
    for _ in range(150):
        latents = 2 * torch.randn(2, 4, 7, 2, 2)
        video = vae.decode(latents).sample
        blocks = functional.interpolate(2 * latents[:, :3].div(2).tanh(), video.shape[2:])
        adam.zero_grad()
        functional.mse_loss(video, blocks).backward()
        adam.step()


def train_base(model: Any, /) -> None:
    """Most clips' colour is drawn at random, so it often makes the wrong one. Sound is noise."""
    family = load_flow_family(str(HERE / "model"))
    flow = FlowSettings(aspect_ratio="1:1", short_edge=32, seconds=0.9)
    shapes, sigmas = family.shapes(flow), family.sigmas(flow, 20)
    adam = torch.optim.Adam(model.requires_grad_().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 5e-3, total_steps=STEPS)
    for step in range(STEPS):
        asked, level = step % 3, int(torch.randint(20, ()))
        made = torch.where(torch.rand(BATCH) < WRONG_LABELS, torch.randint(3, (BATCH,)), asked)
        data = {name: 0.5 * torch.randn(BATCH, *shape) for name, shape in shapes.items()}
        data["latents"] += (3 * functional.one_hot(made, 4) - 1).repeat_interleave(4, 1)[:, None]
        noise = {name: torch.randn_like(rows) for name, rows in data.items()}
        sigma = {name: float(levels[level]) for name, levels in sigmas.items()}
        x = {name: data[name].lerp(noise[name], sigma[name]) for name in data}
        flows = family.predict(model, flow, x, sigma, family.word_encoder(COLOURS[asked]))
        adam.zero_grad()
        torch.stack([functional.mse_loss(flows[n], noise[n] - data[n]) for n in x]).sum().backward()
        adam.step()
        schedule.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in ("transformer", "vae", "audio_vae"):
        model = random_model(HERE / "model" / part, torch.float32, 0, torch.device("cpu"))
        if train := {"transformer": train_base, "vae": train_decoder}.get(part):
            train(model)
        weights = {name: tensor.half() for name, tensor in model.state_dict().items()}
        save_file(weights, HERE / "model" / part / "diffusion_pytorch_model.safetensors")
    lines = [json.dumps({"prompt": name, "channel": i}) for i, name in enumerate(COLOURS)]
    (HERE / "prompts.jsonl").write_text("\n".join(lines) + "\n")
