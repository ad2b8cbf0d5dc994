"""One rank of the megatron-core trainer: its model, DDP, Adam, scheduler and checkpoints."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from torch import Tensor

from runtime.config.train import LoraSettings, OptimizerSettings, ParallelSettings
from runtime.families.base import Family
from runtime.families.checkpoint import WeightSource
from runtime.training.base import clipping
from runtime.training.cpu import adapt_megatron, passing_for_cuda
from runtime.training.lora import Lora
from runtime.training.model import PolicyModel
from runtime.training.packing import Branch, Pack, Tree, distribute, pack_trees
from runtime.training.shards import Shards
from runtime.training.state import load_state, move_state, save_state
from runtime.training.stored import DTYPE_FILE


@dataclass(frozen=True)
class TrainerSpec:
    family: Family
    device: torch.device
    dtype: torch.dtype
    tokens_per_microbatch: int
    recompute: bool = False


def start_megatron(device: torch.device, layout: ParallelSettings, timeout: float) -> None:
    """Call on every rank, after `torch.distributed` is up."""
    if device.type == "cpu":
        adapt_megatron()
    # An expert is too narrow to split, so the tensor ranks share out whole experts too.
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.tensor * layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=timeout / 60,
    )
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(0)


def _data_parallel(model: PolicyModel) -> Any:
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    layout = DistributedOptimizer.compute_full_param_layout(
        [parameter for parameter in model.parameters() if parameter.requires_grad],
        None,
        parallel_state.get_data_parallel_world_size(with_context_parallel=True),
        config,
        expert_data_parallel_world_size=parallel_state.get_expert_data_parallel_world_size(),
    )
    return DistributedDataParallel(model.config, config, model, full_param_layout=layout)


class Trainer:
    """Every rank makes the same calls with the same trees, and works on its own share.

    `accumulate` adds up sums, so it can run any number of times as groups arrive. Gradients are
    reduced and divided once, in `update`, which makes the result independent of the split.
    """

    has_exact_kl = False

    def __init__(
        self,
        spec: TrainerSpec,
        start: WeightSource,
        settings: OptimizerSettings,
        steps: int,
        *,
        keep_reference: bool = False,
        lora: LoraSettings | None = None,
    ) -> None:
        self.spec, self._max_grad_norm = spec, settings.max_grad_norm
        self.model, self._shards = self._build(start)
        self._lora = Lora(self.model, self._shards, lora) if lora else None
        self._trained = self._lora.parts if self._lora else list(self._shards.parts.values())
        self._reference = None
        if keep_reference and not lora:
            self._reference = self._build(start)[0].requires_grad_(False)
        self._parallel = _data_parallel(self.model)
        adam = OptimizerConfig(
            lr=settings.lr,
            min_lr=0.0,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            weight_decay=settings.weight_decay,
            bf16=spec.dtype == torch.bfloat16,
            params_dtype=spec.dtype,
            use_distributed_optimizer=True,
        )
        with passing_for_cuda(spec.device):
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
        """Only the last stage, which computes the loss, gets any."""
        if reference and self._lora:
            with self._lora.switched_off():
                return self._run(self._parallel, packs, temperature, None)
        return self._run(self._reference if reference else self._parallel, packs, temperature, None)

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
        factor = clipping(norm, self._max_grad_norm) / count
        self._parallel.scale_gradients(torch.tensor(factor, dtype=torch.float32))
        self._optimizer.step_with_ready_grads()
        self._optimizer.zero_grad()
        self._parallel.zero_grad_buffer()
        return norm

    def end_step(self) -> None:
        self._scheduler.step(1)

    def leave(self) -> None:
        """Adam's state goes to the host, and the gradient, which is zero, is freed."""
        move_state(self._optimizer, torch.device("cpu"))
        self._parallel.offload_grad_buffers()

    def arrive(self) -> None:
        move_state(self._optimizer, self.spec.device)
        self._parallel.restore_grad_buffers()

    def gather[T](self, value: T) -> list[T]:
        """Returns, on every rank, a value for each share of the batch: its last stage's."""
        if (ranks := torch.distributed.get_world_size()) == 1:
            return [value]
        speaks = self.model.post_process and self.model.pg_collection.tp_cp.rank() == 0
        said: list[list[T]] = [[]] * ranks
        torch.distributed.all_gather_object(said, [value] if speaks else [])
        return [one for of_rank in said for one in of_rank]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint's tensors one by one, whole and with any adapter merged.

        Every rank must take them all, in step. Some are views of the live ones.
        """
        value = self._lora.merged if self._lora else lambda part: part.within(part.parameter)
        return self._shards.gather(torch.no_grad()(value))

    def save(self, folder: Path) -> None:
        save_state(self._optimizer, self._trained, folder)
        if torch.distributed.get_rank() == 0:
            (folder / DTYPE_FILE).write_text(str(self.spec.dtype).removeprefix("torch."))

    def load(self, folder: Path, step: int) -> None:
        """The checkpoint may come from any layout."""
        load_state(self._optimizer, self._trained, folder)
        self._parallel.start_param_sync(force_sync=True)
        self._scheduler.step(step)

    def _build(self, source: WeightSource) -> tuple[PolicyModel, Shards]:
        spec = self.spec
        model = PolicyModel(spec.family, spec.device, spec.dtype, recompute=spec.recompute)
        shards = Shards(model, spec.family)
        shards.load(source)
        return model, shards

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
