"""Estimates the fullest GPU's memory from a recipe and a model's shape. It loads nothing."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runtime.config.engine import SERVER_SHARE, cache_share
from runtime.config.run import Settings
from runtime.config.train import LoraSettings, TrainSettings
from runtime.devices import compute_dtype
from runtime.engines.embedded.decoder import cache_bytes_per_token
from runtime.errors import SettingsError
from runtime.families.backbone import Backbone
from runtime.families.base import Family
from runtime.families.checkpoint import parameter_count
from runtime.families.lora import adapters
from runtime.training.head import LOGITS_PER_CHUNK
from runtime.training.layout import check_layout

GIB = 2**30
# Each process's CUDA context and kernels, a reward's model, and the allocator's rounding.
_PROCESS, _REWARD_MODEL, _SLACK = 1 * GIB, 3 * GIB, 0.07


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]
    """In GiB."""
    advice: list[str]
    """Empty if it fits."""

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def describe(self) -> dict[str, Any]:
        parts = {name: round(gib, 1) for name, gib in self.parts.items() if gib}
        fit = {"fits": not self.advice, "advice": self.advice}
        return {"gib_per_gpu": round(self.total, 1), "parts": parts, **fit}


def estimate_memory(
    settings: Settings, family: Family, longest_prompt: int, gpu_gib: float
) -> Estimate:
    """For the fuller GPU: a trainer rank's, with all that is put beside it, or an engine's own."""

    def parts(of: Settings) -> dict[str, float]:
        held = _trainer(of, family, longest_prompt) | _neighbours(
            of, family, longest_prompt, gpu_gib
        )
        if of.placement.take_turns:
            turns = ("gradients", "adam", "activations", "head"), ("engine", "kv_cache")
            held |= dict.fromkeys(min(turns, key=lambda turn: sum(map(held.__getitem__, turn))), 0)
            held["cuda"] += _PROCESS
        if _is_apart(of) and not of.engine.is_attached:
            own = _engine(of, family, longest_prompt, gpu_gib)
            held = max(held, own, key=lambda gpu: sum(gpu.values()))
        held["allocator"] = _SLACK * sum(held.values())
        return {name: size / GIB for name, size in held.items()}

    now, advice = parts(settings), []
    total = sum(now.values())
    for change, changed in _savings(settings, family.backbone) if total > gpu_gib else ():
        if (after := sum(parts(changed).values())) < 0.98 * total:
            verdict = "fits" if after <= gpu_gib else "not enough alone"
            advice.append((after, f"{change}: {after:.0f} GiB, {verdict}"))
    lines = [line for _, line in sorted(advice)]
    weights = _engine(settings, family, longest_prompt, gpu_gib)["engine"] / GIB
    if (share := _server_share(settings)) and weights > share * gpu_gib:
        lines.append(
            f"engine.gpus=1, or a larger --mem-fraction-static in engine.args: the server needs "
            f"{weights:.0f} GiB, and beside the trainer it gets {share:.0%} of the GPU"
        )
    return Estimate(now, lines or (["use larger GPUs"] if total > gpu_gib else []))


def _trainer(settings: Settings, family: Family, longest_prompt: int) -> dict[str, float]:
    train, layout, shape = settings.train, settings.train.parallel, family.backbone
    width = compute_dtype(settings.model, "cuda").itemsize
    dense, experts = _held_parameters(family, train)
    adapted = factors = 0.0
    if train.lora:
        pairs = adapters(family.weights, train.lora.rank).values()
        factors = sum(math.prod(f.shape) for pair in pairs for f in pair) / layout.pipeline
        adapted = sum(a.shape[1] * b.shape[0] for a, b in pairs) / layout.tensor
    copies = layout.context * layout.data
    # A warm start trains every weight, also before LoRA.
    if train.lora and not settings.sft:
        gradients, adam = 4 * factors, 8 * factors / (copies * layout.expert)
    else:
        gradients = 4 * (dense + experts)
        adam = (8 if width == 4 else 12) * (dense / layout.expert + experts) / copies
    longest = longest_prompt + settings.rollout.max_length
    tokens = max(train.tokens_per_microbatch, longest) / (layout.tensor * layout.context)
    # The first stage holds a micro-batch for every stage, which adds up to all the layers.
    activations = tokens * _saved_per_token(shape) * shape.layers + adapted
    if train.recompute:
        activations = activations / shape.layers + tokens * 4 * shape.hidden * shape.layers
    actions = family.cells * family.choices
    head = width * actions * shape.hidden * (2 if layout.tensor == 1 else 3)
    return {
        "weights": width * (dense + experts) + 4 * factors,
        "reference": width * (dense + experts) * (settings.objective.kl > 0 and not train.lora),
        "gradients": gradients,
        "adam": adam,
        "activations": width * activations,
        "head": head + (4 + width) * min(tokens * actions, LOGITS_PER_CHUNK["cuda"]),
        "refit": max(
            min(settings.refit.bucket_mb * 2**20, width * parameter_count(family)),
            2 * width * max(math.prod(weight.shape) for weight in family.weights),
        ),
        "cuda": _PROCESS,
    }


def _held_parameters(family: Family, train: TrainSettings) -> tuple[float, float]:
    """How many a rank of the fullest stage holds: outside the experts, and in them."""
    counts: Counter[str] = Counter()
    for weight in family.weights:
        kind = weight.role if weight.role.endswith(("embedding", "head")) else "layers"
        counts["experts" if weight.expert is not None else kind] += math.prod(weight.shape)
    layout, first = train.parallel, counts["prompt_embedding"] + counts["action_embedding"]
    ends = first + counts["head"] if layout.pipeline == 1 else first
    return (
        (counts["layers"] / layout.pipeline + ends) / layout.tensor,
        counts["experts"] / (layout.pipeline * layout.tensor * layout.expert),
    )


def _saved_per_token(shape: Backbone) -> int:
    """The numbers that one layer keeps for its gradient. Its two fp32 inputs count double."""
    attention = 4 * shape.hidden + 4 * (shape.heads + shape.kv_heads) * shape.head_dim
    if not shape.experts:
        return attention + 2 * shape.hidden + 3 * shape.ffn
    return (
        attention + 3 * shape.hidden + shape.experts_per_token * (2 * shape.hidden + 4 * shape.ffn)
    )


def _neighbours(
    settings: Settings, family: Family, longest_prompt: int, gpu_gib: float
) -> dict[str, float]:
    ranks = settings.train.parallel.ranks
    replicas = 0 if _is_apart(settings) else math.ceil(settings.engine.replicas / ranks)
    one = _engine(settings, family, longest_prompt, gpu_gib)
    scorers = math.ceil(sum(reward.uses_model for reward in settings.all_rewards) / ranks)
    rewards = scorers * (_REWARD_MODEL + _PROCESS)
    return {part: replicas * size for part, size in one.items()} | {"rewards": rewards}


def _engine(
    settings: Settings, family: Family, longest_prompt: int, gpu_gib: float
) -> dict[str, float]:
    """What one replica holds on each of its GPUs."""
    engine, dtype = settings.engine, compute_dtype(settings.model, "cuda")
    gpus = max(engine.gpus, 1) if engine.python else 1
    weights, memory = dtype.itemsize * parameter_count(family) / gpus, gpu_gib * GIB
    per_token = cache_bytes_per_token(family.backbone, dtype) / gpus
    _, wanted = settings.engine_size(longest_prompt)
    share = cache_share(beside_trainer=not (settings.placement.take_turns or _is_apart(settings)))
    cache = per_token * (engine.cache_tokens or min(wanted, memory * share / per_token))
    if taken := _server_share(settings):
        cache = max(taken * memory - weights, 0)
    return {"engine": weights + _PROCESS, "kv_cache": cache}


def _server_share(settings: Settings) -> float | None:
    """What a launched server takes of a GPU that it shares with the trainer."""
    if _is_apart(settings) or not settings.engine.python:
        return None
    told = re.findall(r"--mem-fraction-static[ =](\d*\.?\d+)", " ".join(settings.engine.args))
    return float(told[-1]) if told else SERVER_SHARE


def _is_apart(settings: Settings) -> bool:
    engine = settings.engine
    return bool(engine.gpus or engine.is_attached or settings.placement.separate_nodes)


def _savings(settings: Settings, shape: Backbone) -> Iterator[tuple[str, Settings]]:
    """Single changes that may save memory."""
    train, engine = settings.train, settings.engine

    def with_train(**changes: Any) -> Settings:
        return settings.model_copy(update={"train": train.model_copy(update=changes)})

    yield "train.recompute=true", with_train(recompute=True)
    tokens = max(train.tokens_per_microbatch // 4, 1)
    yield f"train.tokens_per_microbatch={tokens}", with_train(tokens_per_microbatch=tokens)
    yield f"train.lora={LoraSettings().rank}", with_train(lora=train.lora or LoraSettings())
    if not settings.placement.take_turns:
        apart = engine.model_copy(update={"gpus": engine.gpus or 1})
        yield "engine.gpus=1 (more GPUs)", settings.model_copy(update={"engine": apart})
    if engine.kind == "embedded" and not (settings.rollout.max_staleness or _is_apart(settings)):
        turns = settings.placement.model_copy(update={"take_turns": True})
        yield "placement.take_turns=true", settings.model_copy(update={"placement": turns})
    for axis in ("data", "expert", "tensor", "pipeline"):
        size = 2 * getattr(train.parallel, axis)
        layout = train.parallel.model_copy(update={axis: size})
        with suppress(SettingsError):
            check_layout(shape, layout)
            yield f"train.parallel.{axis}={size} (twice the GPUs)", with_train(parallel=layout)
