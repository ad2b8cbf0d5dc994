"""One rank of the megatron-core trainer: its model, DDP, Adam, scheduler and checkpoints."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from torch import Tensor

from runtime.config.train import OptimizerSettings
from runtime.errors import TrainingError
from runtime.families.base import Family
from runtime.families.checkpoint import WeightSource
from runtime.training.cpu import adapt_megatron, passing_for_cuda
from runtime.training.model import PolicyModel
from runtime.training.packing import Branch, Pack, Tree, distribute, pack_trees


@dataclass(frozen=True)
class TrainerSpec:
    family: Family
    device: torch.device
    dtype: torch.dtype
    tokens_per_microbatch: int


def start_megatron(device: torch.device) -> None:
    """Call once on every rank, after `torch.distributed` is up."""
    if device.type == "cpu":
        adapt_megatron()
    parallel_state.initialize_model_parallel()
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(0)


class Trainer:
    """Every rank makes the same calls with the same trees, and works on its own share.

    `accumulate` adds up sums, so it can run any number of times as groups arrive. Gradients are
    reduced and divided once, in `update`, which makes the result independent of the split.
    """

    def __init__(
        self,
        spec: TrainerSpec,
        start: WeightSource,
        settings: OptimizerSettings,
        steps: int,
        *,
        keep_reference: bool = False,
    ) -> None:
        self.spec, self._max_grad_norm = spec, settings.max_grad_norm
        self.model = self._build(start)
        self._reference = self._build(start).requires_grad_(False) if keep_reference else None
        self._parallel = DistributedDataParallel(
            self.model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), self.model
        )
        adam = OptimizerConfig(
            lr=settings.lr,
            min_lr=0.0,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            weight_decay=settings.weight_decay,
            bf16=spec.dtype == torch.bfloat16,
            params_dtype=spec.dtype,
        )
        with passing_for_cuda():
            self._optimizer = get_megatron_optimizer(adam, [self._parallel])
        for group in self._optimizer.param_groups:
            group["fused"] = True
        self._scheduler = OptimizerParamScheduler(
            self._optimizer,
            init_lr=settings.lr / (settings.warmup_steps + 1),
            max_lr=settings.lr,
            min_lr=0.0,
            lr_warmup_steps=settings.warmup_steps,
            lr_decay_steps=max(steps, settings.warmup_steps + 1),
            lr_decay_style=settings.schedule,
            start_wd=settings.weight_decay,
            end_wd=settings.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )

    @property
    def lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def pack[B: Branch](self, trees: Sequence[Tree[B]]) -> list[Pack[B]]:
        """Returns this rank's micro-batches."""
        ranks = parallel_state.get_data_parallel_world_size()
        shares = distribute(trees, self.spec.tokens_per_microbatch, ranks)
        own = shares[parallel_state.get_data_parallel_rank()]
        return [pack_trees(batch, self.spec.family.cells) for batch in own]

    @torch.no_grad()
    def logprobs(
        self, packs: Sequence[Pack[Any]], temperature: float, *, reference: bool = False
    ) -> list[Tensor]:
        model = self._reference if reference else self._parallel
        return self._run(model, packs, temperature, None)

    def accumulate(
        self, packs: Sequence[Pack[Any]], temperature: float, loss: Callable[[int, Tensor], Tensor]
    ) -> None:
        """Adds the gradient of `loss(index, logprobs)`, a sum over that pack's steps."""
        self._run(self._parallel, packs, temperature, loss)

    def reduce(self) -> None:
        """Sums the gradients over the ranks."""
        finalize_model_grads([self._parallel])

    def update(self, count: float) -> float:
        """Applies the reduced gradient, divided by `count`. Returns its norm before clipping."""
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm()) / count
        if not math.isfinite(norm):
            raise TrainingError(
                f"the gradient's norm is {norm}, so it was not applied. Lower train.lr, or check "
                "the starting weights."
            )
        clipping = self._max_grad_norm / max(norm, self._max_grad_norm)
        self._parallel.scale_gradients(torch.tensor(clipping / count, dtype=torch.float32))
        self._optimizer.step_with_ready_grads()
        self._optimizer.zero_grad()
        self._parallel.zero_grad_buffer()
        return norm

    def end_step(self) -> None:
        self._scheduler.step(1)

    def gather[T](self, value: T) -> list[T]:
        """Returns the value of each data-parallel rank."""
        group = parallel_state.get_data_parallel_group()
        values = [value] * group.size()
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group)
        return values

    def weights(self, *, gradient: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint's tensors one by one. Some are views of the live ones."""
        for weight in self.spec.family.weights:
            yield weight.name, self.model.part_of(weight, gradient=gradient).reshape(weight.shape)

    def save(self, folder: Path) -> None:
        dist_checkpointing.save(self._sharded_state(is_loading=False), str(folder))

    def load(self, folder: Path, step: int) -> None:
        state = dist_checkpointing.load(self._sharded_state(is_loading=True), str(folder))
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._scheduler.step(step)

    def _sharded_state(self, *, is_loading: bool) -> dict[str, Any]:
        model = self.model.sharded_state_dict()
        optimizer = self._optimizer.sharded_state_dict(model, is_loading=is_loading)
        return {"model": model, "optimizer": optimizer}

    def _build(self, source: WeightSource) -> PolicyModel:
        model = PolicyModel(self.spec.family, self.spec.device, self.spec.dtype)
        for weight in self.spec.family.weights:
            part = model.part_of(weight)
            part.copy_(source(weight).view(part.shape))
        return model

    def _run(
        self,
        model: Any,
        packs: Sequence[Pack[Any]],
        temperature: float,
        loss: Callable[[int, Tensor], Tensor] | None,
    ) -> list[Tensor]:
        def forward(batches: Iterator[tuple[int, Pack[Any]]], model: Any) -> tuple[Tensor, Any]:
            index, pack = next(batches)
            # Megatron is told of no tokens: it must not divide, since `update` does.
            summed = None if loss is None else lambda logprobs: (loss(index, logprobs), 0, None)
            return model(pack, temperature), summed

        if not packs:
            return []
        outputs: list[Tensor] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=enumerate(packs),
            model=model,
            num_microbatches=len(packs),
            seq_length=self.spec.tokens_per_microbatch,
            micro_batch_size=1,
            forward_only=loss is None,
        )
        return outputs
