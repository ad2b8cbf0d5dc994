"""sglang's own diffusion code. Import it only in a process of its own.

Its packages import a whole serving stack, so their `__init__` files are kept from running.
Run as a program, it saves what that code makes of some fixed cases.
"""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

ORACLES = Path(sys.prefix, "oracles")
sys.path.append(str(ORACLES))
_GEN = "sglang.multimodal_gen"
_H3 = f"{_GEN}.runtime.pipelines_core.stages.model_specific_stages.minimax_h3"


def stand_in(name, **names):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(names)


def load(name):
    parts = name.split(".")
    for end in range(1, len(parts)):
        if (package := ".".join(parts[:end])) not in sys.modules:
            stand_in(package, __path__=[str(ORACLES.joinpath(*parts[:end]))])
    return import_module(name)


stand_in(f"{_GEN}.configs.models.dits.minimax_h3", MINIMAX_H3_PACKED_SEQUENCE_ALIGNMENT=64)
controllers = load(f"{_GEN}.runtime.post_training.flow_rollout_controller")
h3_step = load(f"{_H3}.minimax_h3_rollout").minimax_h3_rollout_update_video_target
h3_time = load(f"{_H3}.time_request")
h3_layout = load(f"{_H3}.packed_sequence").minimax_h3_packed_sequence


def controller(kind, noise, sigmas, shape, generator, noisy=None):
    return controllers.FlowRolloutController(
        sde_type=kind,
        noise_level=noise,
        log_prob_no_const=kind == "ode",
        debug_mode=False,
        sde_step_indices=noisy,
        generator=generator,
        return_dit_trajectory=False,
        return_step_indices=None,
        shard_for_sp=lambda _, tensor: tensor,
        gather_for_sp=lambda _, tensor: tensor,
        sigmas=sigmas,
        latents_shape=shape,
    )


def steps():
    sigmas = torch.tensor(h3_time.minimax_h3_time_shift_sigmas(num_steps=6, shift_scale=3))
    x, flow = torch.randn(2, 1, 5, 12, generator=torch.Generator().manual_seed(1))
    for kind, step in [(kind, step) for kind in ("sde", "cps", "ode") for step in range(6)]:
        now, then = sigmas[step : step + 2]
        case = kind, x, flow, float(now), float(then), 0.7
        images = controller(kind, 0.7, sigmas, x.shape, torch.Generator().manual_seed(0))
        after = images.flow_sde_sampling(None, flow, x, now, then, step)
        yield "image", step, case, after, images.collect_rollout_log_probs()[0]
        if kind != "ode":
            after, total, count, _ = h3_step(
                x,
                -flow,
                sigma_curr=float(now),
                sigma_next=float(then),
                batch=SimpleNamespace(rollout_sde_type=kind, rollout_noise_level=0.7),
                generator=torch.Generator().manual_seed(0),
                loop_step_index=step,
                noise_buffer=None,
            )
            yield "h3", step, case, after, total / count


def main(file):
    frames = h3_time.minimax_h3_align_frame_count(4 * 24)
    layout = h3_layout(
        text_len=7,
        latent_t=h3_time.minimax_h3_video_latent_t(frames),
        latent_h=64 // 16,
        latent_w=128 // 16,
        audio_t=h3_time.minimax_h3_audio_latent_t(frames / 24),
        include_keyframe_cond=False,
    )
    results = {
        "steps": list(steps()),
        "layout": {key: value for key, value in layout.items() if torch.is_tensor(value)},
        "sigmas": [
            h3_time.minimax_h3_time_shift_sigmas(num_steps=10, shift_scale=k) for k in (12, 3)
        ],
    }
    torch.save(results, file)


if __name__ == "__main__":
    main(sys.argv[1])
