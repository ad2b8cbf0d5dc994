"""A tiny sglang-diffusion server, which takes the real one's arguments.

Its schemas, tensor encoding, unpickler, noisy steps and H3 rename table are sglang's own.
The routes follow sglang's source, which cannot be imported without a GPU stack.
"""

import ast
import asyncio
import copy
import os
import re
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from aiohttp import web

from runtime.config.flow import FlowSettings
from runtime.families.flow import load_flow_family
from runtime.families.flow.loading import stored_model
from tests.support import diffusion_oracle as sglang

_ROUTES = "sglang.multimodal_gen.runtime.entrypoints.post_training"
schemas, encoding = sglang.load(f"{_ROUTES}.io_struct"), sglang.load(f"{_ROUTES}.utils")
serialization = sglang.load("sglang.srt.utils.serialization")
serializer = serialization.MultiprocessingSerializer
# Its loader reads a pickled tensor with the torch that it pins, 2.15, but not with ours.
serialization._safe_load_torch_storage = torch.storage._load_from_bytes
msgspec = sglang.load("msgspec")


def h3_renames():
    source = sglang.ORACLES / "sglang/multimodal_gen/configs/models/dits/minimax_h3.py"
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == "param_names_mapping":
            return ast.literal_eval(node.value.keywords[0].value.body)
    raise AssertionError


def fused_name(name, renames):
    """Returns the server's layer, and the place in it of a part of a fused one."""
    for pattern, target in renames.items():
        target, place = (target, None) if isinstance(target, str) else target[:2]
        if re.match(pattern, name):
            return re.sub(pattern, target, name), place
    return name, None


class GateFirst(torch.nn.Module):
    """The first half of H3's feed-forward layer, with its rows in sglang's order."""

    def __init__(self, swiglu):
        super().__init__()
        self.proj = swiglu.proj
        self.proj.weight.data = torch.cat(self.proj.weight.chunk(2)[::-1])

    def forward(self, x):
        gate, value = self.proj(x).chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * value


class Server:
    def __init__(self, folder):
        self.family, self.kind = load_flow_family(str(folder)), folder.name
        self.load = lambda part: stored_model(folder / part, torch.float32)
        self.encode = self.family.text_encoder(torch.device("cpu"), torch.float32)
        self.base, self.faults = self.load("transformer"), {}
        self.renames = h3_renames() if self.kind == "h3" else {}
        for name, module in list(self.base.named_modules()):
            if self.kind == "h3" and name.endswith(".ff"):
                module.net[0] = GateFirst(module.net[0])
        self.model = self.base

    async def update(self, request):
        if request.headers.get("Authorization") != f"Bearer {os.environ['SGLANG_ADMIN_API_KEY']}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if self.faults.get("blocks"):
            await asyncio.Event().wait()
        body = schemas.UpdateWeightFromTensorReqInput(**await request.json())
        assert (body.weight_update_mode, body.target_modules) == ("lora_merge", ["transformer"])
        sent = dict(serializer.deserialize(body.serialized_named_tensors[0]))
        self.model = copy.deepcopy(self.base)
        weights = {fused_name(n, self.renames): w for n, w in self.model.named_parameters()}
        counts = [0, 0]
        for layer in [name.split(".lora_A")[0] for name in sent if ".lora_A" in name]:
            weight = weights.get(fused_name(f"{layer}.weight", self.renames))
            counts[is_unknown := weight is None or layer == self.faults.get("lacks")] += 1
            if not is_unknown:
                a, b = sent[f"{layer}.lora_A.weight"], sent[f"{layer}.lora_B.weight"]
                weight += (body.lora_alpha or len(a)) / len(a) * b.cpu().float() @ a.cpu().float()
        message = (
            "Updated {} LoRA layers in transformer from IPC tensors (skipped {} unknown layers)."
        )
        return web.json_response({"success": True, "message": message.format(*counts)})

    async def generate(self, request):
        if self.faults.pop("restarts", None):
            self.model = self.base
            request.transport.abort()
            return web.Response()
        if self.faults.get("unhealthy") or self.faults.get("fails"):
            self.faults["fails"] = max(self.faults.get("fails", 0) - 1, 0)
            return web.json_response({"detail": "Generation failed"}, status=500)
        body = await request.json()
        assert body.keys() <= schemas.RolloutRequest.model_fields.keys()
        asked = schemas.RolloutRequest(**body)
        assert not asked.rollout_debug_mode
        with torch.no_grad():
            flow, x, fields = self.denoise_h3(asked) if self.kind == "h3" else self.denoise(asked)
            pixels = self.decode(flow, x)
        fields = (fields if asked.rollout else {}) | {"generated_output": pixels}
        reply = schemas.RolloutResponse(
            request_id="0",
            prompt=asked.prompt,
            seed=asked.seed,
            **encoding._maybe_serialize(fields),
        )
        content = msgspec.msgpack.encode([reply.model_dump()])
        return web.Response(body=content, content_type="application/msgpack")

    async def steer(self, request):
        self.faults = await request.json()
        if self.faults.get("has_restarted"):
            self.model = self.base
        return web.json_response({})

    async def list_loras(self, _):
        active = {} if self.model is self.base else {"transformer": [{"mode": "unmerged"}]}
        return web.json_response({"loaded_adapters": [], "active": active})

    async def health(self, _):
        return web.json_response({}, status=503 if self.faults.get("unhealthy") else 200)

    def denoise(self, asked):
        flow = FlowSettings(height=asked.height, width=asked.width)
        scale = (asked.true_cfg_scale or 4) if self.kind == "qwen" else (asked.guidance_scale or 7)
        stream = torch.Generator().manual_seed(asked.seed)
        x = [torch.randn(1, *self.family.shapes(flow)["latents"], generator=stream)]
        sigmas = self.family.sigmas(flow, asked.num_inference_steps)["latents"]
        noisy = asked.rollout_sde_step_indices if asked.rollout else []
        steps = sglang.controller(
            asked.rollout_sde_type, asked.rollout_noise_level, sigmas, x[0].shape, stream, noisy
        )
        texts = self.encode(asked.prompt), self.encode(asked.negative_prompt)
        for step, now in enumerate(sigmas[:-1]):
            state = self.model, flow, {"latents": x[-1]}, {"latents": float(now)}
            u = self.family.guide(
                *(self.family.predict(*state, t)["latents"] for t in texts), scale
            )
            x.append(steps.flow_sde_sampling(None, u, x[-1], now, sigmas[step + 1], step))
        kept = torch.cat([x[i] for i in asked.rollout_return_step_indices if i < len(x)])
        sides = dict(
            zip(("pos_cond_kwargs", "neg_cond_kwargs"), map(self.condition, texts), strict=True)
        )
        fields = {"dit_trajectory": {"latents": kept, "sigmas": sigmas}, "denoising_env": sides}
        return (
            flow,
            {"latents": x[-1]},
            fields | {"rollout_log_probs": steps.collect_rollout_log_probs()[0]},
        )

    def condition(self, text):
        tokens = text["tokens"]
        if self.kind == "qwen":
            return {"encoder_hidden_states": [tokens], "txt_seq_lens": [len(tokens)]}
        return {"encoder_hidden_states": tokens, "pooled_projections": text["pooled"]}

    def denoise_h3(self, asked):
        extra = asked.extra_sampling_params
        assert (extra["task"], extra["conditions"], asked.guidance_scale) == ("t2va", [], None)
        target = dict(extra["target"])
        flow = FlowSettings(seconds=target.pop("duration_seconds"), **target)
        video, audio = (
            torch.randn(1, *shape, generator=torch.Generator().manual_seed(asked.seed))
            for shape in self.family.shapes(flow).values()
        )
        levels, audio_levels = (
            sglang.h3_time.minimax_h3_time_shift_sigmas(
                num_steps=asked.num_inference_steps, shift_scale=extra[key]
            )
            for key in ("flow_shift", "audio_flow_shift")
        )
        text, stream = self.encode(asked.prompt), torch.Generator().manual_seed(asked.seed + 1)
        latents, logprobs = [video], torch.zeros(len(levels) - 1)
        for step, now in enumerate(levels[:-1]):
            x, sigma = (
                {"latents": video, "audio": audio},
                {"latents": now, "audio": audio_levels[step]},
            )
            u = self.family.predict(self.model, flow, x, sigma, text)
            audio = audio + (audio_levels[step + 1] - audio_levels[step]) * u["audio"]
            if asked.rollout and step in asked.rollout_sde_step_indices:
                video, total, count, _ = sglang.h3_step(
                    video,
                    -u["latents"],
                    sigma_curr=now,
                    sigma_next=levels[step + 1],
                    batch=SimpleNamespace(**asked.model_dump()),
                    generator=stream,
                    loop_step_index=step,
                    noise_buffer=None,
                )
                logprobs[step] = total / count
            else:
                video = video + (levels[step + 1] - now) * u["latents"]
            latents.append(video)
        fields = {
            "dit_trajectory": {"latents": torch.cat(latents), "sigmas": torch.tensor(levels)},
            "denoising_env": {"pos_cond_kwargs": {"encoder_hidden_states": text["tokens"]}},
            "rollout_log_probs": logprobs,
        }
        return flow, {"latents": video, "audio": audio}, fields

    def decode(self, flow, x):
        self.decoder = getattr(self, "decoder", None) or self.family.decoder(self.load, flow)
        made = self.decoder(x)[0]
        frames = made.video.frames() if made.video else made.image.pixels()[None]
        return torch.tensor(frames).movedim(-1, 0) / 255


if __name__ == "__main__":
    given = {a: b for a, b in pairwise(sys.argv) if a.startswith("--")}
    source = sglang.ORACLES / "sglang/multimodal_gen/runtime/server_args/server_args.py"
    assert all(f'"{flag}",' in source.read_text() for flag in given)
    server, app = Server(Path(given["--model-path"])), web.Application(client_max_size=2**30)
    app.router.add_get("/health", server.health)
    app.router.add_get("/v1/list_loras", server.list_loras)
    app.router.add_post("/rollout/generate", server.generate)
    app.router.add_post("/update_weights_from_tensor", server.update)
    app.router.add_post("/test", server.steer)
    web.run_app(app, host="127.0.0.1", port=int(given["--port"]), print=None)
