"""Recomputes the streams that a server does not return: H3's audio.

They follow an ODE from seeded noise, beside the latents that it did return. So the weights that
sampled give them again, at one forward pass for each step up to the window's last.
"""

import dataclasses

import numpy as np
import torch

from runtime.families.flow.base import LATENTS
from runtime.families.flow.denoiser import Denoiser, section, texts_of
from runtime.training.base import Scored


@torch.no_grad()
def replay(denoiser: Denoiser, sample: Scored, device: torch.device) -> Scored:
    """`lead` has those streams' noise and the latents before the window; `lead_sigmas`, theirs."""
    context = sample.context
    if not (lead := section(context, "lead")):
        return sample
    latents = [*lead.pop(LATENTS), *context[f"before/{LATENTS}"], *sample.actions[:-1]]
    levels = {
        name: [*earlier[:-1].tolist(), *context[f"sigmas/{name}"].tolist()]
        for name, earlier in section(context, "lead_sigmas").items()
    }
    texts = texts_of(context, device)
    history = [{name: torch.tensor(noise, device=device) for name, noise in lead.items()}]
    for step, rows in enumerate(latents[:-1]):
        x = history[-1] | {LATENTS: torch.tensor(rows[None], device=device)}
        sigmas = {name: (s[step], s[step + 1]) for name, s in levels.items()}
        moves = denoiser.step(x, sigmas, texts, noisy=False)
        history.append({name: moves[name].mean for name in lead})
    window = history[-len(sample.actions) :]
    found = {f"before/{n}": np.concatenate([x[n].cpu().numpy() for x in window]) for n in lead}
    return dataclasses.replace(sample, context={**context, **found})
