"""Reads sglang-diffusion's replies, and keeps of each only its window and its compressed media."""

from typing import Any

import msgpack
import numpy as np
import torch
from safetensors.torch import load

from runtime.config.flow import FlowSettings
from runtime.errors import TrajectoryError
from runtime.families.flow.base import LATENTS, FlowFamily
from runtime.trajectory import Floats, Stop, Trajectory, Version, versions_of


def unpack(body: bytes) -> dict[str, Any]:
    """Returns a reply's one sample, with its tensors in fp32."""

    def tensor(node: dict[str, Any]) -> Any:
        return load(node["data"])["t"].float() if node.get("__tensor__") else node

    (sample,) = msgpack.unpackb(body, object_hook=tensor)
    return dict(sample)


def evaluation_of(reply: dict[str, Any], family: FlowFamily, version: Version) -> Trajectory:
    """The server returns no latents of a plain sample, so its one untrained step is blank."""
    blank = np.zeros((1, 1, 1), np.float32), np.zeros((1, 1), np.bool_), np.zeros(1, np.float32)
    output = family.served_output(reply["generated_output"])
    return Trajectory(*blank, versions_of(version, 1), Stop.FINISHED, output)


def trajectory_of(
    reply: dict[str, Any],
    family: FlowFamily,
    flow: FlowSettings,
    window: range,
    seed: int,
    version: Version,
) -> Trajectory:
    latents, levels = reply["dit_trajectory"]["latents"], reply["dit_trajectory"]["sigmas"]
    shape = family.shapes(flow)[LATENTS]
    # H3 ignores which steps were asked for, and returns them all.
    if latents.shape not in ((len(window) + 1, *shape), (flow.steps + 1, *shape)):
        raise TrajectoryError(f"it has latents {list(latents.shape)}, and each should be {shape}")
    start = window.start if len(latents) > flow.steps else 0
    stop = start + len(window)
    sigmas = family.sigmas(flow, flow.steps) | {LATENTS: levels}
    context = {f"sigmas/{name}": s[window.start : window.stop + 1] for name, s in sigmas.items()}
    context[f"before/{LATENTS}"] = latents[start : start + 1]
    if unreturned := family.unreturned_noise(flow, seed):
        context |= {f"lead_sigmas/{name}": s[: window.start + 1] for name, s in sigmas.items()}
        context |= {f"lead/{name}": noise[None] for name, noise in unreturned.items()}
        context[f"lead/{LATENTS}"] = latents[:start]
    sides = {"prompt": "pos_cond_kwargs"} | (
        {"negative": "neg_cond_kwargs"} if flow.guidance != 1 else {}
    )
    for title, key in sides.items():
        text = family.served_text(reply["denoising_env"][key])
        context |= {f"{title}/{name}": tensor for name, tensor in text.items()}
    return Trajectory(
        _own(latents[start + 1 : stop + 1]),
        np.ones((len(window), 1), np.bool_),
        _own(reply["rollout_log_probs"][window.start : window.stop]),
        versions_of(version, len(window)),
        Stop.FINISHED,
        family.served_output(reply["generated_output"]),
        {key: _own(tensor) for key, tensor in context.items()},
    )


def _own(tensor: torch.Tensor) -> Floats:
    """A copy, since a view would keep the whole reply in memory."""
    return tensor.contiguous().numpy().copy()
