"""megatron-core's GPTModel on whole rows: old log-probabilities, the gradient, and Adam.

Rows are sorted by length, so that a micro-batch holds little padding. Attention is torch's flash
kernel. It needs a GPU.
"""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import functional as F
from work import SETTINGS, Clock, backbone

SHAPE, CELLS, PROMPT = backbone()


class Flash(torch.nn.Module):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def forward(self, *given: Tensor, **_: Any) -> Tensor:
        by_head = [x.movedim(0, 2) for x in given[:3]]
        # cuDNN's kernel would be built anew for every length.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            attended = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return attended.movedim(2, 0).flatten(2)


def build() -> Any:
    config = TransformerConfig(
        num_layers=SHAPE["num_hidden_layers"],
        hidden_size=SHAPE["hidden_size"],
        ffn_hidden_size=SHAPE["intermediate_size"],
        num_attention_heads=SHAPE["num_attention_heads"],
        num_query_groups=SHAPE["num_key_value_heads"],
        kv_channels=SHAPE["head_dim"],
        qk_layernorm=True,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    layer = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
    layer.submodules.self_attention.submodules.core_attention = Flash
    tied = {"share_embeddings_and_output_weights": True, "position_embedding_type": "rope"}
    model = GPTModel(config, layer, SHAPE["vocab_size"], SHAPE["max_position_embeddings"], **tied)
    in_fp32 = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, in_fp32, model.to("cuda", torch.bfloat16))


def micro_batches(lengths: list[int]) -> Iterator[Tensor]:
    left = sorted(lengths, reverse=True)
    while left:
        width = PROMPT + left[0]
        rows = min(max(SETTINGS["train"]["tokens_per_microbatch"] // width, 1), len(left))
        yield torch.randint(SHAPE["vocab_size"] // CELLS, (rows, width, CELLS), device="cuda")
        left = left[rows:]


def logprobs(model: Any, rows: Tensor) -> Tensor:
    positions = torch.arange(rows.shape[1], device="cuda").expand(len(rows), -1)
    logits = model(rows[..., 0], positions, None)[:, PROMPT - 1 : -1].float()
    targets = rows[:, PROMPT:].flatten()
    return -F.cross_entropy(logits.reshape(len(targets), -1), targets, reduction="none")


def main() -> None:
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    model, clock = build(), Clock()
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    adam = get_megatron_optimizer(OptimizerConfig(lr=1e-6, **precision), [model])
    for lengths in clock.each_step():
        batches = list(micro_batches(lengths))
        with clock.stage("old_logprobs"), torch.no_grad():
            olds = [logprobs(model, rows) for rows in batches]
        with clock.stage("train"):
            for rows, old in zip(batches, olds, strict=True):
                ratios = (logprobs(model, rows) - old).exp()
                (ratios.clamp(0.8, 1.28) * torch.randn_like(old)).mean().backward()
            model.finish_grad_sync()
            adam.step()
            adam.zero_grad()
            model.zero_grad_buffer()
    clock.report()


if __name__ == "__main__":
    main()
